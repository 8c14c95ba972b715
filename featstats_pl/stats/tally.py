"""Everything that is known about some utterances: a shard, a rank's share or a corpus."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from featstats_pl.errors import FeatstatsError
from featstats_pl.stats.marks import FILTERED, Marks
from featstats_pl.stats.moments import Moments, merge_into, merged
from featstats_pl.stats.profile import Profile


class Skip(NamedTuple):
    id: str
    place: str
    reason: str
    kind: Literal["empty", "damaged", "unreadable"]
    whole_shard: bool = False
    missing_path: str | None = None


@dataclass(eq=False)
class Tally:
    utterances: int = 0
    frames: int = 0
    seconds: float = 0.0  # of audio; 0 for stored features without durations
    moments: Moments | None = None
    witness: str = ""  # the place of one utterance, to name when widths differ
    groups: dict[str, Moments] = field(default_factory=dict)
    sources: dict[str, Moments] = field(default_factory=dict)
    tokens: Counter[int] = field(default_factory=Counter)
    skips: list[Skip] = field(default_factory=list)
    marks: Marks = field(default_factory=Marks)
    profile: Profile | None = None

    @property
    def filtered(self) -> int:
        return sum(self.marks.under(FILTERED).values())

    @property
    def items(self) -> int:
        """How many utterances are accounted for."""
        return self.utterances + self.filtered + sum(not skip.whole_shard for skip in self.skips)

    def merge(self, other: "Tally") -> None:
        if self.moments and other.moments:
            check_widths((len(self.moments.mean), self.witness), (len(other.moments.mean), other.witness))
        if other.utterances:  # a profile of only some utterances would mislead
            both = self.profile and other.profile and self.profile.merged(other.profile)
            self.profile = both if self.utterances else other.profile
        self.utterances += other.utterances
        self.frames += other.frames
        self.seconds += other.seconds
        self.moments = merged(self.moments, other.moments)
        self.witness = min(filter(None, (self.witness, other.witness)), default="")
        merge_into(self.groups, other.groups)
        merge_into(self.sources, other.sources)
        self.tokens.update(other.tokens)
        self.skips += other.skips
        self.marks.merge(other.marks)

    def record(self) -> dict[str, Any]:
        """For JSON. Arrays and `Moments` are left for the writer to turn into lists."""
        return {
            "utterances": self.utterances,
            "frames": self.frames,
            "skipped": len(self.skips),
            "filtered": self.filtered,
            "seconds": self.seconds,
            "mean": self.moments and self.moments.mean,
            "var": self.moments and self.moments.var,
            "witness": self.witness,
            "marks": self.marks.record(),
            "sources": self.sources,
            "profile": self.profile and self.profile.record(),
            "tokens": {str(token): count for token, count in sorted(self.tokens.items())},
            "skips": [skip._asdict() for skip in sorted(self.skips, key=lambda skip: skip[:3])],
            "groups": dict(sorted(self.groups.items())),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Tally":
        groups, sources = (
            {name: Moments.from_record(one) for name, one in record[key].items()} for key in ("groups", "sources")
        )
        return cls(
            record["utterances"],
            record["frames"],
            record["seconds"],
            None if record["mean"] is None else Moments.from_record(record),
            record["witness"],
            groups,
            sources,
            Counter({int(token): count for token, count in record["tokens"].items()}),
            [Skip(**skip) for skip in record["skips"]],
            Marks.from_record(record["marks"]),
            record["profile"] and Profile.from_record(record["profile"]),
        )


def check_widths(first: tuple[int, str], second: tuple[int, str]) -> None:
    """Each is (width, place). Never skipped: which of the two is the odd one out is not for us to guess."""
    if first[0] != second[0]:
        raise FeatstatsError(
            f"Features differ in width: {second[1]} has {second[0]} values in a frame, but {first[1]} has {first[0]}. "
            "The last axis must be the features, and be the same everywhere."
        )
