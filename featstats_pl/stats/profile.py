"""What the report needs beyond mean and variance. Its size does not grow with the corpus."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from featstats_pl.stats.histogram import Histogram
from featstats_pl.stats.moments import Moments

# Of one utterance: the mean of all its values; its upper bins less its lower ones; its mean deviation over time.
TRAITS = ("level", "tilt", "variation")
EXTREMES = 5
STEPS_PER_OCTAVE = 4

Extreme = tuple[float, str]  # (the trait's value, the utterance's id)


def outermost(candidates: list[Extreme]) -> list[Extreme]:
    ordered = sorted(candidates)
    return ordered if len(ordered) <= 2 * EXTREMES else ordered[:EXTREMES] + ordered[-EXTREMES:]


@dataclass(frozen=True, eq=False)
class Profile:
    histogram: Histogram
    lengths: Counter[int]  # utterances by floor(STEPS_PER_OCTAVE * log2(frames))
    flat_frames: int  # with one value in every bin: the log floor
    traits: Moments  # over utterances
    extremes: list[list[Extreme]]  # for each trait

    def merged(self, other: "Profile") -> "Profile":
        return Profile(
            self.histogram.merged(other.histogram),
            self.lengths + other.lengths,
            self.flat_frames + other.flat_frames,
            Moments.of_parts([self.traits, other.traits]),
            [outermost(ours + theirs) for ours, theirs in zip(self.extremes, other.extremes, strict=True)],
        )

    def record(self) -> dict[str, Any]:
        return {
            "histogram": self.histogram.record(),
            "lengths": sorted(self.lengths.items()),
            "flat_frames": self.flat_frames,
            "traits": self.traits.record(),
            "extremes": dict(zip(TRAITS, self.extremes, strict=True)),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Profile":
        return cls(
            Histogram.from_record(record["histogram"]),
            Counter(dict(record["lengths"])),
            record["flat_frames"],
            Moments.from_record(record["traits"]),
            [[(value, name) for value, name in record["extremes"][trait]] for trait in TRAITS],
        )
