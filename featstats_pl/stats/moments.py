"""Mean and variance. One merge formula serves utterances, shards, ranks, resuming, mixtures and `merge`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array, Float64


@dataclass(slots=True, eq=False)
class Moments:
    """`frames`, and `mean`, `var` and `std` as float64 [D]. Never changed once made, so they can be shared."""

    count: int  # of frames, above zero
    mean: Float64
    m2: Float64  # the sum of squared distances from the mean

    @property
    def frames(self) -> int:
        return self.count

    def over_all_bins(self) -> "Moments":
        """Of one bin that stands for every value."""
        return Moments.pooled(np.ones(len(self.mean), np.int64), self.mean[:, None], self.var[:, None])

    @property
    def var(self) -> Float64:
        """The population variance."""
        return self.m2 / self.count

    @property
    def std(self) -> Float64:
        return np.sqrt(self.var)

    @classmethod
    def pooled(cls, counts: Array, means: Float64, m2s: Float64) -> "Moments":
        """Merge rows: counts [N], means and m2s [N, D]. Equal means stay exact, so a constant has zero variance."""
        total, weights = counts.sum().item(), counts[:, None].astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):  # a result that overflows is refused when it is judged
            mean = means[0] + (weights * (means - means[0])).sum(axis=0) / total
            return cls(total, mean, m2s.sum(axis=0) + (weights * (means - mean) ** 2).sum(axis=0))

    @classmethod
    def of_parts(cls, parts: list["Moments"]) -> "Moments":
        if len(parts) == 1:
            return parts[0]
        return cls.pooled(*(np.array([getattr(part, name) for part in parts]) for name in ("count", "mean", "m2")))

    def record(self) -> dict[str, Any]:
        return {"frames": self.count, "mean": self.mean, "var": self.var}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Moments":
        count, mean, var = record["frames"], *(np.asarray(record[name], np.float64) for name in ("mean", "var"))
        if type(count) is not int or count < 1 or mean.ndim != 1 or mean.shape != var.shape:
            raise ValueError("frames, mean and var do not fit together")
        if not (np.isfinite(mean + var).all() and (var >= 0).all()):
            raise ValueError("a mean or variance is not a valid number")
        return cls(count, mean, var * count)
