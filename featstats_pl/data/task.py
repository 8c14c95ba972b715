"""The unit of work that is dealt out to ranks and workers."""

from dataclasses import dataclass
from functools import cached_property

from featstats_pl.base.arrays import Int64
from featstats_pl.base.digests import digest
from featstats_pl.sources.shard import Shard


@dataclass(frozen=True, eq=False)
class Task:
    """A shard, or some of its items."""

    shard: Shard
    positions: Int64 | None = None
    stretch_bytes: float | None = None  # if it is one of `Shard.stretches`

    @cached_property
    def key(self) -> str:
        return self.shard.key if self.positions is None else f"{self.shard.key}.{digest(self.positions.tolist())}"

    @property
    def count(self) -> int | None:
        return self.shard.count if self.positions is None else len(self.positions)

    @property
    def weight(self) -> float:
        return self.stretch_bytes or self.shard.weight * (
            (self.count or 0) / self.shard.count if self.shard.count else 1
        )
