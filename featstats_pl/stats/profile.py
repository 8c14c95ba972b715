"""What the report needs beyond mean and variance. Its size does not grow with the corpus."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from featstats_pl.stats import marks
from featstats_pl.stats.histogram import CELLS, Histogram, grid
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.statistic import Options, Statistic, SummedBatch
from featstats_pl.stats.utterances import TRAITS, is_silent, measures

if TYPE_CHECKING:
    from featstats_pl.config.schema import Config

EXTREMES = 5
STEPS_PER_OCTAVE = 4

Extreme = tuple[float, str]  # (the trait's value, the utterance's id)


def _outermost(candidates: list[Extreme]) -> list[Extreme]:
    ordered = sorted(candidates)
    return ordered if len(ordered) <= 2 * EXTREMES else ordered[:EXTREMES] + ordered[-EXTREMES:]


def _histogram(batch: SummedBatch) -> Histogram:
    from featstats_pl.kernels.sums import count_cells, for_kernels  # opening a result needs no Numba

    low, high = batch.bounds
    (width, first), counts = grid(low, high), np.zeros((len(low), CELLS), np.int64)
    for stride in {one.stride for one in batch.sums}:
        sampled = [frames for one in batch.sums if one.stride == stride for frames in one.sampled]
        count_cells(for_kernels(np.concatenate(sampled)), stride, 1 / width, first, counts)
    return Histogram(low, high, counts)


@dataclass(eq=False)
class Profile(Statistic):
    """Its parts are there once it has been updated, merged or loaded."""

    histogram: Histogram = field(init=False)
    traits: Moments = field(init=False)  # over utterances
    lengths: Counter[int] = field(default_factory=Counter)  # utterances by floor(STEPS_PER_OCTAVE * log2(frames))
    flat_frames: int = 0  # with one value in every bin: the log floor
    extremes: list[list[Extreme]] = field(default_factory=lambda: [[] for _ in TRAITS])
    when_absent: ClassVar[dict[str, Any]] = {"profile": None}

    @classmethod
    def is_chosen(cls, config: "Config") -> bool:
        return (config.output.report or config.output.table) and config.stats.of_values

    def update(self, batch: SummedBatch, options: Options) -> None:
        ids, rows = [utterance.id for utterance in batch.utterances], measures(batch, options.axis)
        traits = np.stack([rows[trait] for trait in TRAITS], axis=1)
        more = Profile(
            Counter(np.floor(STEPS_PER_OCTAVE * np.log2(batch.frames)).astype(int).tolist()),
            int(rows["flat_frames"].sum()),
            [_outermost(list(zip(values, ids, strict=True))) for values in traits.T.tolist()],
        )
        more.histogram = _histogram(batch)
        more.traits = Moments.summed(np.ones(len(ids), np.int64), traits, np.zeros_like(traits))
        self.merge(more)
        for label, chosen in ((marks.SILENT, is_silent(rows)), (marks.NARROWBAND, rows["narrowband"])):
            batch.marks.add(label, [ids[row] for row in np.flatnonzero(chosen)])

    def merge(self, other: "Profile") -> None:
        self.histogram = self.histogram.merged(other.histogram) if self.lengths else other.histogram
        self.traits = other.traits.merged(self.traits if self.lengths else None)
        self.lengths.update(other.lengths)
        self.flat_frames += other.flat_frames
        self.extremes = [_outermost(ours + theirs) for ours, theirs in zip(self.extremes, other.extremes, strict=True)]

    def record(self) -> dict[str, Any]:
        own = {
            "histogram": self.histogram.record(),
            "lengths": sorted(self.lengths.items()),
            "flat_frames": self.flat_frames,
            "traits": self.traits.record(),
            "extremes": dict(zip(TRAITS, self.extremes, strict=True)),
        }
        return {"profile": own}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Profile | None":
        if not (own := record.get("profile")):
            return None
        extremes = [[(value, name) for value, name in own["extremes"][trait]] for trait in TRAITS]
        profile = cls(Counter(dict(own["lengths"])), own["flat_frames"], extremes)
        profile.histogram, profile.traits = Histogram.from_record(own["histogram"]), Moments.from_record(own["traits"])
        return profile
