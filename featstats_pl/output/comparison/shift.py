"""How far some statistics lie from others: means and variances in the others' deviations, or shares of tokens."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array, Float64
from featstats_pl.base.errors import counted, first_few
from featstats_pl.output.formats.writers import VARIANCE_FLOOR
from featstats_pl.output.reference import FOREIGN
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.covariance import Covariance

SMALL_SHIFT, LARGE_SHIFT = 0.1, 0.5  # rules of thumb, in deviations
_CONSTANT = 1e-7  # of the mean: a deviation that float32 features cannot show
_ROUNDING = 1e-6  # of a file's numbers: float32, or the 7 digits of Kaldi's text


def _is_constant(result: StoredResult) -> Array:
    return result.std <= _CONSTANT * abs(result.mean)


def _may_be_constant(result: StoredResult) -> Array:
    """Other toolkits' files floor the variance, or lose it in a sum of squares."""
    if result.command != FOREIGN:
        return _is_constant(result)
    return result.var <= 2 * VARIANCE_FLOOR + _ROUNDING * result.mean**2


def _root(covariance: Float64) -> Float64:
    values, vectors = np.linalg.eigh(covariance)
    root: Float64 = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    return root


def _frechet_distance(result: StoredResult, other: StoredResult) -> float | None:
    """Between two Gaussians, as FID and FAD give it: squared, and in the features' own units."""
    if not (result.tally.get(Covariance) and other.tally.get(Covariance)):
        return None
    ours, theirs = result.covariance, other.covariance
    if not np.isfinite(ours + theirs).all():
        return np.nan
    # The trace of the root of their product. This form stays real and accurate where a covariance is singular.
    shared = np.linalg.norm(_root(ours) @ _root(theirs), "nuc")
    distance = np.square(result.mean - other.mean).sum() + np.trace(ours) + np.trace(theirs) - 2 * shared
    return float(np.maximum(distance, 0))


@dataclass(frozen=True)
class Shift:
    means: Float64  # [D], the differences of the means, in the other's deviations
    ratios: Float64  # [D], of the deviations
    constant_bins: list[int]  # of the other
    frechet_distance: float | None

    @classmethod
    def between(cls, result: StoredResult, other: StoredResult) -> "Shift":
        """Where the other is constant, the floor that its files get stands in for the deviation."""
        constant = _is_constant(other)
        floor = other.std[~constant].min(initial=VARIANCE_FLOOR**0.5)
        unit = np.where(constant, floor, other.std)
        with np.errstate(all="ignore"):  # what is not finite is refused afterwards
            both_constant = (constant & _may_be_constant(result)) | (_is_constant(result) & _may_be_constant(other))
            distance = result.mean - other.mean
            only_rounding = both_constant & (abs(distance) <= _ROUNDING * abs(other.mean))
            means = np.where(only_rounding, 0, distance / unit)
            ratios = np.where(both_constant, 1, result.std / unit)
            return cls(means, ratios, np.flatnonzero(constant).tolist(), _frechet_distance(result, other))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([*self.means, *self.ratios, self.frechet_distance or 0]).all())

    @property
    def advice(self) -> str:
        with np.errstate(divide="ignore"):
            size = max(abs(self.means).max(), abs(np.log(self.ratios)).max())
        if size < SMALL_SHIFT:
            return "That is small: you can keep the old statistics."
        if size < LARGE_SHIFT:
            return "That is moderate: a model fine-tuned with the old statistics has a little to adapt to."
        return "That is large: check for a change of level or bandwidth, and try fine-tuning with both."

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for name, sizes in {"shift": abs(self.means), "spread_shift": abs(self.ratios - 1)}.items():
            record[f"max_{name}"] = float(sizes.max())
            record[f"max_{name}_bin"] = int(sizes.argmax())
            record[f"median_{name}"] = float(np.median(sizes))
        return record | {"frechet_distance": self.frechet_distance, "constant_bins": self.constant_bins}

    def sentences(self) -> list[str]:
        said = []
        for name, shifts in {"means": self.means, "spreads": self.ratios - 1}.items():
            worst = int(abs(shifts).argmax())
            said.append(
                f"The {name} shift by {np.median(abs(shifts)):.3g} deviations in the median bin, "
                f"and by {shifts[worst]:+.3g} in the worst (bin {worst})."
            )
        if self.frechet_distance is not None:
            said.append(f"The Fréchet distance is {self.frechet_distance:.4g}.")
        if self.constant_bins:
            said.append(f"Bins {first_few(self.constant_bins)} have no deviation to measure in, so a floor stands in.")
        return said


@dataclass(frozen=True)
class TokenShift:
    token_distance: float  # total variation: the share of the tokens that would have to change, from 0 to 1
    new_tokens: int  # ids that the other never has
    missing_tokens: int  # ids that only the other has

    @classmethod
    def between(cls, ours: Counter[int], theirs: Counter[int]) -> "TokenShift":
        our_total, their_total = ours.total(), theirs.total()
        moved = sum(abs(ours[token] * their_total - theirs[token] * our_total) for token in {*ours, *theirs})
        distance = moved / (2 * our_total * their_total)
        return cls(distance, len(ours.keys() - theirs.keys()), len(theirs.keys() - ours.keys()))

    def record(self) -> dict[str, Any]:
        return asdict(self)

    def sentences(self) -> list[str]:
        return [
            f"{self.token_distance:.2%} of the tokens would have to change for the shares to be equal.",
            f"It adds {counted(self.new_tokens, 'id')} and lacks {self.missing_tokens:,}.",
        ]
