"""The main statistic, over everything and for each group."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from featstats_pl.stats.moments import Moments
from featstats_pl.stats.statistic import Options, Statistic, SummedBatch, Weighable

if TYPE_CHECKING:
    from featstats_pl.config.schema import Config


@dataclass(eq=False)
class MeanAndVariance(Weighable):
    moments: Moments | None = None
    when_absent: ClassVar[dict[str, Any]] = {"mean": None, "var": None, "sums": None}

    @classmethod
    def is_chosen(cls, config: "Config") -> bool:
        return config.stats.of_values

    def update(self, batch: SummedBatch, options: Options) -> None:
        self.merge(MeanAndVariance(Moments.summed(batch.frames, batch.rows[:, 0], batch.variances)))

    def merge(self, other: "MeanAndVariance") -> None:
        if other.moments:
            self.moments = other.moments.merged(self.moments)

    @classmethod
    def weighted(cls, parts: list[tuple["MeanAndVariance", float]], frames: int) -> "MeanAndVariance":
        return cls(Moments.weighted([(part.moments, times) for part, times in parts if part.moments], frames))

    def record(self) -> dict[str, Any]:
        own = self.moments.record(readable=True) if self.moments else {}
        return {key: own.get(key) for key in self.when_absent}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "MeanAndVariance | None":
        return None if record["mean"] is None else cls(Moments.from_record(record))


@dataclass(eq=False)
class Groups(Statistic):
    """Moments for each value of `stats.group_by`."""

    by_name: dict[str, Moments] = field(default_factory=dict)
    when_absent: ClassVar[dict[str, Any]] = {"groups": {}}

    @classmethod
    def is_chosen(cls, config: "Config") -> bool:
        return config.stats.group_by is not None

    def update(self, batch: SummedBatch, options: Options) -> None:
        members: dict[str, list[int]] = {}
        for row, utterance in enumerate(batch.utterances):
            if utterance.group is not None:
                members.setdefault(utterance.group, []).append(row)
        frames, means, variances = batch.frames, batch.rows[:, 0], batch.variances
        for name, rows in members.items():
            if len(rows) == 1:  # common in shuffled data. Its floats are exact, and smaller than sums
                moments = Moments.of(int(frames[rows[0]]), (means[rows[0]].copy(), variances[rows[0]].copy()))
            else:
                moments = Moments.summed(frames[rows], means[rows], variances[rows])
            self.by_name[name] = moments.merged(self.by_name.get(name))

    def merge(self, other: "Groups") -> None:
        for name, moments in other.by_name.items():
            self.by_name[name] = moments.merged(self.by_name.get(name))

    def settle(self) -> None:
        self.by_name = {name: self.by_name.pop(name).without_sums() for name in sorted(self.by_name)}

    def record(self) -> dict[str, Any]:
        return {"groups": dict(sorted(self.by_name.items()))}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Groups":
        return cls({name: Moments.from_record(one) for name, one in record.get("groups", {}).items()})
