"""Everything that is known about some utterances: a shard, a rank's share or a corpus."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.stats.exact import ExactTotal
from featstats_pl.stats.marks import FILTERED, RESAMPLED, Marks
from featstats_pl.stats.mean_and_variance import Groups, MeanAndVariance
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.statistic import Statistic, Weighable
from featstats_pl.stats.table import STATISTICS
from featstats_pl.stats.utterance import Skip

Kind = TypeVar("Kind", bound=Statistic)
_NOTHING = ExactTotal()


@dataclass(eq=False)
class Tally:
    utterances: int = 0
    frames: int = 0  # with named outputs, of all of them
    seconds: float = _NOTHING  # of audio; 0 for stored features without durations
    example_place: str = ""  # of one utterance, to name when widths differ
    skips: list[Skip] = field(default_factory=list)
    marks: Marks = field(default_factory=Marks)
    statistics: dict[type[Statistic], Statistic] = field(default_factory=dict)
    sources: dict[str, "Tally"] = field(default_factory=dict)  # each with its counts and `Weighable` statistics
    outputs: dict[str, "Tally"] = field(default_factory=dict)  # the statistics of a front end with named outputs
    # What training's plan holds, which sets a mixture's shares. It has the items that fail only in decoding too.
    planned_utterances: int = 0
    planned_length: float = _NOTHING  # as `reader.known_length` gives it
    contents: dict[str, str] = field(default_factory=dict)  # the digests of the tasks that it is of, by their keys

    def get(self, kind: type[Kind]) -> Kind | None:
        return cast("Kind | None", self.statistics.get(kind))

    @property
    def moments(self) -> Moments | None:
        return (found := self.get(MeanAndVariance)) and found.moments  # type: ignore[return-value]

    @moments.setter
    def moments(self, moments: Moments | None) -> None:
        self.statistics[MeanAndVariance] = MeanAndVariance(moments)

    @property
    def groups(self) -> dict[str, Moments]:
        return (self.get(Groups) or Groups()).by_name

    @property
    def by_output(self) -> dict[str, "Tally"]:
        """The tallies that hold statistics. Without named outputs that is this one, under an empty name."""
        return self.outputs or {"": self}

    @property
    def filtered(self) -> int:
        return sum(self.marks.under(FILTERED).values())

    @property
    def items(self) -> int:
        """How many utterances are accounted for."""
        return self.utterances + self.filtered + sum(not skip.whole_shard for skip in self.skips)

    def merge(self, other: "Tally", source: str | None = None) -> None:
        """With a `source`, `other` also counts for that. Saved tallies have none: names change as a pattern grows."""
        if self.moments and other.moments:
            check_widths((self.moments.width, self.example_place), (other.moments.width, other.example_place))
        if other.frames:  # a statistic of only some utterances would mislead
            kinds = [kind for kind in other.statistics if kind in self.statistics or not self.frames]
            self.statistics = {kind: self.statistics[kind] if self.frames else kind() for kind in kinds}
            for kind in kinds:
                self.statistics[kind].merge(other.statistics[kind])
        self.utterances += other.utterances
        self.frames += other.frames
        self.seconds += other.seconds
        self.example_place = min(filter(None, (self.example_place, other.example_place)), default="")
        self.planned_utterances += other.planned_utterances
        self.planned_length += other.planned_length
        self.contents |= other.contents
        self.skips += [skip._replace(source=source) for skip in other.skips] if source else other.skips
        self.marks.merge(other.marks)
        has_any = other.frames or other.planned_utterances
        for name, part in ({source: other._for_source()} if source and has_any else other.sources).items():
            self.sources.setdefault(name, Tally()).merge(part)
        for name, part in other.outputs.items():
            self.outputs.setdefault(name, Tally()).merge(part, source)

    def _for_source(self) -> "Tally":
        part = Tally(self.utterances, self.frames, self.seconds)
        part.planned_utterances = self.planned_utterances
        part.planned_length = self.planned_length
        part.statistics = {kind: one for kind, one in self.statistics.items() if isinstance(one, Weighable)}
        part.marks.add(RESAMPLED, [], self.marks.count(RESAMPLED))
        return part

    def settle(self) -> None:
        """Once it is whole. Nothing that is made from it may depend on the order in which the work was done."""
        self.skips.sort(key=_skip_order)
        self.sources = dict(sorted(self.sources.items()))
        for statistic in self.statistics.values():
            statistic.settle()
        for part in (*self.sources.values(), *self.outputs.values()):
            part.settle()

    def weigh(self, times_seen: Mapping[str, float]) -> None:
        """Give the `Weighable` statistics of a mixture whose sources' frames each count so many times."""
        for tally in self.by_output.values():
            for kind in tally.statistics:
                if issubclass(kind, Weighable):
                    counted = {name: part for name, part in tally.sources.items() if part.frames}
                    parts = [(part.statistics[kind], times_seen[name]) for name, part in counted.items()]
                    tally.statistics[kind] = kind.weighted(parts, tally.frames)  # type: ignore[arg-type]

    def of_output(self, name: str) -> "Tally":
        """As if the front end had no other."""
        marks, own = Marks(), self.outputs[name]
        marks.merge(self.marks)
        marks.merge(own.marks)
        return replace(own, skips=self.skips + own.skips, marks=marks)

    def record(self) -> dict[str, Any]:
        """For JSON. Arrays and `Moments` are left for the writer to turn into lists."""
        record = {
            "utterances": self.utterances,
            "frames": self.frames,
            "skipped": len(self.skips),
            "filtered": self.filtered,
            "seconds": float(self.seconds),
        }
        for kind in STATISTICS:
            record |= self.statistics[kind].record() if kind in self.statistics else kind.when_absent
        return record | {
            "planned_utterances": self.planned_utterances,
            "planned_length": float(self.planned_length),
            "rounded_off": [getattr(total, "rounded_off", 0.0) for total in (self.seconds, self.planned_length)],
            "witness": self.example_place,
            "marks": self.marks.record(),
            "skips": [skip._asdict() for skip in sorted(self.skips, key=_skip_order)],
            "sources": {name: part._short_record() for name, part in sorted(self.sources.items())},
            "outputs": {name: part.record() for name, part in self.outputs.items()},
        }

    def _short_record(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self.record().items()
            if key in ("mean", "frames") or hasattr(value, "shape") or value
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Tally":
        """A source's record holds only what it has."""
        of_seconds, of_length = map(float, record.get("rounded_off", (0, 0)))
        return cls(
            record.get("utterances", 0),
            record["frames"],
            ExactTotal(record.get("seconds", 0.0), of_seconds),
            record.get("witness", ""),
            [Skip(**skip) for skip in record.get("skips", ())],
            Marks.from_record(record.get("marks", {})),
            {kind: found for kind in STATISTICS if (found := kind.from_record(record))},
            sources={name: cls.from_record(one) for name, one in record.get("sources", {}).items()},
            outputs={name: cls.from_record(one) for name, one in record.get("outputs", {}).items()},
            planned_utterances=record.get("planned_utterances", 0),
            planned_length=ExactTotal(record.get("planned_length", 0.0), of_length),
        )


def _skip_order(skip: Skip) -> tuple[str, ...]:
    return skip.id, skip.place, skip.reason, skip.source


def check_widths(first: tuple[int, str], second: tuple[int, str]) -> None:
    """Each is (width, place). Never skipped: which of the two is the odd one out is not for us to guess."""
    if first[0] != second[0]:
        raise FeatstatsError(
            f"Features differ in width: {second[1]} has {second[0]} values in a frame, but {first[1]} has {first[0]}. "
            "If the features are not on the last axis, set the source's feature_axis."
        )
