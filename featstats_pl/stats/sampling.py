"""Sampling until the mean and deviation are known well enough.

A unit is what is really drawn: a clip, a recording with all its segments, or an archive. Units are drawn without
replacement within strata. The statistics are ratios of totals over units, and their errors come from the spread between
units (Taylor linearisation), so correlation inside a unit is paid for in full.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from featstats_pl.base.arrays import Float64, Int64
from featstats_pl.stats.moments import Moments

FIRST_CLIPS, FIRST_ARCHIVES = 256, 24  # units in a stratum's first round
FEWEST_USEFUL_UNITS = 16  # that gave frames; below this the spread says too little
_FEWEST_FIRST_ROUNDS, _FEWEST_SHARE = 16, 0.04
_MOST_GROWTH, _LEAST_GROWTH, _MOST_IN_A_ROUND = 4.0, 1.1, 20_000


@dataclass(frozen=True)
class UnevenUnit:
    """As `Moments`, but each bin has a count of its own, which may be zero. All are [D]."""

    count: Float64
    mean: Float64
    m2: Float64


@dataclass(frozen=True)
class Estimate:
    mean: Float64  # [D]
    var: Float64
    mean_error: Float64  # in deviations
    std_error: Float64  # as a share of the deviation

    @property
    def worst_error(self) -> float:
        return float(max(self.mean_error.max(), self.std_error.max()))


@dataclass(eq=False)
class Stratum:
    size: int  # in units
    first_round: int
    weight: float = 1.0  # how much its frames count in a mixture
    drawn: int = 0
    useful: int = 0
    # Over units, of x = (frames, sum of values, sum of squares): the sums of x [3, D] and of its products [3, 3, D].
    sums: Float64 = field(default_factory=lambda: np.zeros((3, 1)))
    products: Float64 = field(default_factory=lambda: np.zeros((3, 3, 1)))

    @property
    def fewest(self) -> int:
        """To draw before stopping. The spread says nothing of rare, extreme units until some of them are met."""
        return min(_FEWEST_FIRST_ROUNDS * self.first_round, int(_FEWEST_SHARE * self.size))

    def variance_of_total(self, coefficients: Float64) -> Float64:
        """Of the estimated total of coefficients [3, D] · x."""
        total = (coefficients * self.sums).sum(axis=0)
        squares = (coefficients[:, None] * coefficients[None] * self.products).sum(axis=(0, 1))
        spread: Float64 = np.maximum(squares - total**2 / self.drawn, 0) / max(self.drawn - 1, 1)
        return self.weight**2 * spread * self.size * (self.size - self.drawn) / self.drawn


def _student_quantile(tail: float, degrees: int) -> float:
    """Within 1% from 15 degrees of freedom on, in the tails used here."""
    normal = -NormalDist().inv_cdf(tail)
    return math.sqrt(degrees * math.expm1(normal**2 * (degrees - 1.5) / (degrees - 1) ** 2))


class Sampler:
    """Call `draw`, then `record` what the drawn units gave, until `draw` gives nothing."""

    def __init__(self, strata: list[Stratum], *, tolerance: float, seed: int, confidence: float = 0.95) -> None:
        self.strata, self.tolerance, self.confidence = strata, tolerance, confidence
        generator = np.random.default_rng(seed)
        self._orders = [generator.permutation(stratum.size) for stratum in strata]
        self._origin: Float64 | None = None

    @property
    def exhausted(self) -> bool:
        return all(stratum.drawn == stratum.size for stratum in self.strata)

    def draw(self) -> list[Int64] | None:
        """The next round: for each stratum, the numbers of its units."""
        estimate, wide = self.estimate(), all(stratum.drawn >= stratum.fewest for stratum in self.strata)
        if self.exhausted or (wide and estimate and estimate.worst_error <= self.tolerance):
            return None
        shortfall = max(1, estimate.worst_error / self.tolerance) ** 2 if estimate else math.inf
        rounds = []
        for stratum, order in zip(self.strata, self._orders, strict=True):
            done, wish = stratum.drawn, float(stratum.first_round)
            if done:
                enough = stratum.size / (1 + (stratum.size / done - 1) / (shortfall * _LEAST_GROWTH))
                wish = min(max(enough, done * _LEAST_GROWTH), done * _MOST_GROWTH, done + _MOST_IN_A_ROUND)
                wish = max(wish, stratum.fewest) if estimate else wish
            stratum.drawn = min(stratum.size, math.ceil(wish))
            rounds.append(order[done : stratum.drawn])
        return rounds

    def record(self, stratum: Stratum, units: Sequence[Moments | UnevenUnit]) -> None:
        """Units that gave no frame are left out here; they count as zeros."""
        if not units:
            return
        means = np.array([unit.mean for unit in units])
        frames = np.broadcast_to(
            np.array([unit.count for unit in units], np.float64).reshape(len(units), -1), means.shape
        )
        if self._origin is None:  # a value that occurs, so that a constant bin has no variance
            self._origin = np.take_along_axis(means, frames.argmax(axis=0)[None], axis=0)[0]
        offsets = means - self._origin
        x = np.stack([frames, frames * offsets, np.array([unit.m2 for unit in units]) + frames * offsets**2])
        stratum.sums = stratum.sums + x.sum(axis=1)
        stratum.products = stratum.products + np.einsum("iud,jud->ijd", x, x)
        stratum.useful += len(units)

    def estimate(self) -> Estimate | None:
        """With error bars that hold for all bins together. None while too little is known."""
        unfinished = [stratum for stratum in self.strata if stratum.drawn < stratum.size]
        useful = [stratum.useful for stratum in unfinished if stratum.useful]
        if self._origin is None or (unfinished and min(useful, default=0) < FEWEST_USEFUL_UNITS):
            return None
        frames, total, squares = sum(
            stratum.sums * (stratum.weight * stratum.size / stratum.drawn) for stratum in self.strata
        )  # type: ignore[misc]
        offset = total / frames
        var = np.maximum(squares / frames - offset**2, 0)
        ones, scale = np.ones_like(var), np.where(var > 0, var, 1)
        # Bonferroni: two tails, of a mean and a deviation, in each bin.
        quantile = _student_quantile((1 - self.confidence) / (4 * len(var)), min(useful, default=1000) - 1)
        mean_error, var_error = (
            quantile * np.sqrt(sum((one.variance_of_total(np.stack(terms) / frames) for one in unfinished), 0 * ones))
            for terms in ([-offset, ones, 0 * ones], [offset**2 - var, -2 * offset, ones])
        )
        std_error = 1 / np.sqrt(np.maximum(1 - var_error / scale, 1e-6)) - 1
        return Estimate(self._origin + offset, var, mean_error / np.sqrt(scale), std_error)
