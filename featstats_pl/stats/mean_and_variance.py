"""The main statistic, over everything and for each group."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from featstats_pl.stats.moments import Moments
from featstats_pl.stats.statistic import Options, Statistic, SummedBatch, Weighable

if TYPE_CHECKING:
    from featstats_pl.config.schema import Config


@dataclass(eq=False)
class MeanAndVariance(Weighable):
    moments: Moments | None = None
    when_absent: ClassVar[dict[str, Any]] = {"mean": None, "var": None}

    @classmethod
    def is_chosen(cls, config: "Config") -> bool:
        return config.stats.of_values

    def update(self, batch: SummedBatch, options: Options) -> None:
        self.merge(MeanAndVariance(Moments.pooled(batch.frames, batch.rows[:, 0], batch.rows[:, 1])))

    def merge(self, other: "MeanAndVariance") -> None:
        if other.moments:
            self.moments = Moments.of_parts([self.moments, other.moments]) if self.moments else other.moments

    @classmethod
    def weighted(cls, parts: list[tuple["MeanAndVariance", float]], frames: int) -> "MeanAndVariance":
        rows = [(one.count * times, one.mean, one.m2 * times) for part, times in parts if (one := part.moments)]
        pooled = Moments.pooled(*map(np.array, zip(*rows, strict=True)))
        return cls(Moments(frames, pooled.mean, pooled.var * frames))

    def record(self) -> dict[str, Any]:
        return {"mean": self.moments.mean, "var": self.moments.var} if self.moments else self.when_absent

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
        frames, rows = batch.frames, batch.rows
        self.merge(Groups({name: Moments.pooled(frames[at], rows[at, 0], rows[at, 1]) for name, at in members.items()}))

    def merge(self, other: "Groups") -> None:
        for name, moments in other.by_name.items():
            self.by_name[name] = Moments.of_parts([self.by_name[name], moments]) if name in self.by_name else moments

    def record(self) -> dict[str, Any]:
        return {"groups": dict(sorted(self.by_name.items()))}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Groups":
        return cls({name: Moments.from_record(one) for name, one in record.get("groups", {}).items()})
