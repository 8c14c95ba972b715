"""A row of measures for each utterance. Rows never pile up in memory: the pass takes them away as they come."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array, Float64
from featstats_pl.stats.statistic import Options, Statistic, SummedBatch

if TYPE_CHECKING:
    from featstats_pl.config.schema import Config

# Of one utterance: the mean of all its values; its upper bins less its lower ones; its mean deviation over time.
TRAITS = ("level", "tilt", "variation")
SILENT_SHARE = 0.05  # of an utterance's frames
CLIPPED_SHARE = 0.001  # of an utterance's samples
# Telephone audio ends at 4 kHz. In wideband speech the louder frames fall far less than this across that edge.
BELOW_EDGE_HZ, ABOVE_EDGE_HZ, NARROWBAND_DROP_DB = (2400, 3400), (4600, 7000), 35.0

# Rows are stored in this layout, so a change needs a new format version. NaN stands for what does not apply.
ROW = np.dtype(
    [
        *((name, "<i8") for name in ("position", "order", "frames", "flat_frames", "sample_rate")),
        *((name, "<f8") for name in ("seconds", *TRAITS, "clipping", "bandwidth")),
        ("narrowband", "?"),
    ]
)


class Rows(NamedTuple):
    ids: list[str]
    groups: list[str | None]
    values: Array  # ROW [N]


def _bandwidths(loud: Float64, axis: dict[str, Any], rows: Array) -> None:
    """`loud` [N, D] is the level of each bin in the louder frames."""
    hz = np.array(axis["hz"])
    below, above = ((hz >= low) & (hz <= high) for low, high in (BELOW_EDGE_HZ, ABOVE_EDGE_HZ))
    if below.any():
        floor = loud.compress(below, axis=1).mean(axis=1) - NARROWBAND_DROP_DB / axis["decibels"]
        rows["bandwidth"] = np.where(loud >= floor[:, None], hz, 0).max(axis=1)
        if above.any():
            rows["narrowband"] = loud.compress(above, axis=1).mean(axis=1) < floor


def measures(batch: SummedBatch, axis: dict[str, Any] | None) -> Array:
    """ROW [N], without their order."""
    if batch.measures:
        return batch.measures[0]
    means, deviations, width = batch.rows[:, 0], np.sqrt(batch.variances), batch.rows.shape[2]
    rows, facts = np.zeros(len(means), ROW), [utterance.facts for utterance in batch.utterances]
    rows["position"], rows["frames"] = [utterance.position for utterance in batch.utterances], batch.frames
    rows["seconds"] = [utterance.seconds or np.nan for utterance in batch.utterances]
    rows["flat_frames"] = [sums.flat_frames * (width > 1) for sums in batch.sums]
    rows["sample_rate"] = [one.sample_rate for one in facts]
    rows["clipping"] = [one.clipped / one.samples if one.samples else np.nan for one in facts]
    rows["level"], rows["variation"], rows["bandwidth"] = means.mean(axis=1), deviations.mean(axis=1), np.nan
    rows["tilt"] = means[:, width // 2 :].mean(axis=1) - means[:, : max(1, width // 2)].mean(axis=1)
    if axis:
        _bandwidths(np.minimum(means + 1.5 * deviations, batch.rows[:, 3]), axis, rows)
    batch.measures.append(rows)
    return rows


def is_silent(rows: Array) -> Array:
    silent: Array = rows["flat_frames"] >= SILENT_SHARE * rows["frames"]
    return silent


@dataclass(eq=False)
class UtteranceRows(Statistic):
    """For `output.table`, and for the lists behind the findings."""

    waiting: list[Rows] = field(default_factory=list)

    @classmethod
    def is_chosen(cls, config: "Config") -> bool:
        return config.output.table or (config.output.report and config.stats.of_values)

    def update(self, batch: SummedBatch, options: Options) -> None:
        ids, groups = [one.id for one in batch.utterances], [one.group for one in batch.utterances]
        self.waiting.append(Rows(ids, groups, measures(batch, options.axis)))

    def take(self) -> list[Rows]:
        taken, self.waiting = self.waiting, []
        return taken

    def merge(self, other: "UtteranceRows") -> None:
        self.waiting += other.waiting

    def record(self) -> dict[str, Any]:
        return {}  # they have a file of their own

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> None:
        return None
