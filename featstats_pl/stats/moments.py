"""Mean and variance.

Each utterance's are taken in float64. From there on their sums are exact, over tasks, ranks, saved progress and parts,
and are rounded once, when they are read. So no bit depends on how the work was split.
"""

from typing import Any

import numpy as np
from typing_extensions import Self

from featstats_pl.base.arrays import Array, Float64, Int64
from featstats_pl.stats.exact import ExactSums, quotients

Sums = tuple[ExactSums, ExactSums]  # of the values, and of their products


class Moments:
    """`frames`, and `mean`, `var` and `std` as float64 [D]. Never changed once made, so they can be shared.

    They hold floats, exact sums or both. Without sums, the floats are taken to be exact.
    """

    __slots__ = ("_floats", "_sums", "count")

    def __init__(self, count: int, mean: Float64, m2: Float64) -> None:
        self.count = count  # of frames, above zero
        self._floats: tuple[Float64, Float64] | None = mean, m2 / count
        self._sums: Sums | None = None

    @classmethod
    def of(cls, count: int, floats: tuple[Float64, Float64] | None = None, sums: Sums | None = None) -> Self:
        """`floats` are the mean and the variance."""
        moments = cls.__new__(cls)
        moments.count, moments._floats, moments._sums = count, floats, sums
        return moments

    @classmethod
    def summed(cls, counts: Array, means: Float64, variances: Float64) -> Self:
        """Of rows, exactly: counts [N], means and variances [N, D]."""
        left, right = cls.pairs(means.shape[1])
        of_values = ExactSums.of_products(counts, means, np.ones_like(means), np.zeros_like(means))
        of_products = ExactSums.of_products(counts, means.take(left, 1), means.take(right, 1), variances)
        return cls.of(int(counts.sum()), sums=(of_values, of_products))

    @classmethod
    def pooled(cls, counts: Array, means: Float64, m2s: Float64) -> Self:
        """Of rows in a fixed order, in float64, so counts [N] may be weights. A constant keeps its zero variance."""
        total, weights = counts.sum().item(), counts[:, None].astype(np.float64)
        left, right = cls.pairs(means.shape[1])
        with np.errstate(over="ignore", invalid="ignore"):  # a result that overflows is refused when it is judged
            mean = means[0] + (weights * (means - means[0])).sum(axis=0) / total
            shifts = means - mean
            between = weights * (shifts.take(left, 1) * shifts.take(right, 1))
            return cls(total, mean, m2s.sum(axis=0) + between.sum(axis=0))

    @classmethod
    def weighted(cls, parts: list[tuple[Self, float]], frames: int) -> Self:
        """Of parts whose frames each count so many times, scaled to `frames`."""
        rows = [(part.count * times, part.mean, part.m2 * times) for part, times in parts]
        pooled = cls.pooled(*map(np.array, zip(*rows, strict=True)))
        return cls.of(frames, (pooled.mean, pooled.var))

    @staticmethod
    def pairs(width: int) -> tuple[Int64, Int64]:
        """The two bins of each product in `var`."""
        bins = np.arange(width)
        return bins, bins

    @property
    def frames(self) -> int:
        return self.count

    def over_all_bins(self) -> "Moments":
        """Of one bin that stands for every value."""
        return Moments.pooled(np.ones(len(self.mean), np.int64), self.mean[:, None], self.var[:, None])

    @property
    def width(self) -> int:
        return self._sums[0].size if self._sums else len(self.mean)

    @property
    def mean(self) -> Float64:
        return self._rounded()[0]

    @property
    def var(self) -> Float64:
        """The population variance."""
        return self._rounded()[1]

    @property
    def std(self) -> Float64:
        return np.sqrt(self.var)

    @property
    def m2(self) -> Float64:
        """The sum of squared distances from the mean."""
        return self.var * self.count

    @property
    def sums(self) -> Sums:
        return self._sums or self.summed(np.array([self.count]), self.mean[None], self.var[None]).sums

    def _rounded(self) -> tuple[Float64, Float64]:
        if self._floats is None:
            count, (of_values, of_products) = self.count, self.sums
            exponent = min(of_products.exponent, 2 * of_values.exponent)
            scale, shift = count << (of_products.exponent - exponent), 2 * of_values.exponent - exponent
            totals, (left, right) = of_values.integers(), self.pairs(self.width)
            terms = zip(of_products.integers(), left.tolist(), right.tolist(), strict=True)
            spreads = [scale * product - (totals[one] * totals[other] << shift) for product, one, other in terms]
            var = quotients(spreads, exponent, count * count)
            var[(left == right) & (var <= 0)] = 0  # where squares underflow
            self._floats = quotients(totals, of_values.exponent, count), var
        return self._floats

    def merged(self, other: Self | None) -> Self:
        if other is None:
            return self
        ours, theirs = self.sums, other.sums
        return self.of(self.count + other.count, sums=(ours[0] + theirs[0], ours[1] + theirs[1]))

    def without_sums(self) -> Self:
        """Under half the size, but no longer exact in a merge."""
        return self.of(self.count, self._rounded())

    def record(self, *, readable: bool = False) -> dict[str, Any]:
        """Beside exact sums, `mean` and `var` are left out unless it must be `readable`: rounding takes time."""
        floats = {"mean": self.mean, "var": self.var} if readable or not self._sums else {}
        sums = {"sums": [one.record() for one in self._sums]} if self._sums else {}
        return {"frames": self.count, **floats, **sums}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        count, floats, sums = record["frames"], None, None
        shapes = set()
        if record.get("sums"):
            of_values, of_products = map(ExactSums.from_record, record["sums"])
            sums = of_values, of_products
            shapes.add(((of_values.size,), (of_products.size,)))
        if "mean" in record or not sums:
            floats = mean, var = np.asarray(record["mean"], np.float64), np.asarray(record["var"], np.float64)
            shapes.add((mean.shape, var.shape))
        of_mean, of_var = shapes.pop()
        if type(count) is not int or count < 1 or shapes or len(of_mean) != 1:
            raise ValueError("frames, mean and var do not fit together")
        left, right = cls.pairs(of_mean[0])
        if of_var != left.shape:
            raise ValueError("frames, mean and var do not fit together")
        if floats and not (np.isfinite(mean).all() and np.isfinite(var).all() and (var[left == right] >= 0).all()):
            raise ValueError("a mean or variance is not a valid number")
        return cls.of(count, floats, sums)
