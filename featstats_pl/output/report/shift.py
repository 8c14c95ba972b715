"""Two results side by side: what this data looks like under the other's statistics."""

from dataclasses import dataclass

import numpy as np

from featstats_pl.base.arrays import Float64
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.output.formats.writers import VARIANCE_FLOOR
from featstats_pl.output.identity import frontend_differences
from featstats_pl.output.reference import FOREIGN
from featstats_pl.output.result import StoredResult

SMALL_SHIFT, LARGE_SHIFT = 0.1, 0.5  # rules of thumb, in deviations


@dataclass(frozen=True)
class Shift:
    other: StoredResult
    name: str
    means: Float64  # [D], in the other's deviations
    ratios: Float64  # [D], of the deviations
    frontend_changes: list[str]

    @classmethod
    def between(cls, result: StoredResult, other: StoredResult, name: str) -> "Shift":
        if len(result.mean) != len(other.mean):
            raise FeatstatsError(f"Cannot compare {len(result.mean)} bins with the {len(other.mean)} in {name}.")
        ours, theirs = (np.sqrt(np.maximum(one.var, VARIANCE_FLOOR)) for one in (result, other))
        known = FOREIGN not in (result.command, other.command)
        changes = frontend_differences(result, other, ("this result", name)) if known else []
        return cls(other, name, (result.mean - other.mean) / theirs, ours / theirs, changes)

    def in_words(self) -> str:
        worst = int(abs(self.means).argmax())
        size = max(abs(self.means[worst]), abs(np.log(self.ratios)).max())
        if self.frontend_changes:
            advice = (
                f"The front ends differ ({'; '.join(self.frontend_changes[:3])}), so the old statistics do not apply."
            )
        elif size < SMALL_SHIFT:
            advice = "That is small: you can keep the old statistics."
        elif size < LARGE_SHIFT:
            advice = "That is moderate: a model fine-tuned with the old statistics has a little to adapt to."
        else:
            advice = "That is large: check for a change of level or bandwidth, and try fine-tuning with both."
        return (
            f"Against {self.name}, the means shift by {abs(self.means).mean():.2f} deviations on average and by "
            f"{self.means[worst]:+.2f} at most (bin {worst}). The deviations are {self.ratios.min():.2f} to "
            f"{self.ratios.max():.2f} times as large. {advice}"
        )
