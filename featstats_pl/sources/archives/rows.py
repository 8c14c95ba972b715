"""A file that holds its utterances: its rows become entries as it is read, and those become items."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from featstats_pl.sources.entry import Entry, Request
from featstats_pl.sources.shard import FileShard, Item, NeededLabels
from featstats_pl.sources.stores.opening import OpenStore, Reading


class HeldRow(NamedTuple):
    entry: Entry  # its payload must be read before the next row is taken
    position: int
    where: str  # in the file
    progress: float
    following: Entry | None = None


@dataclass(eq=False, kw_only=True)
class RowShard(FileShard):
    stored: bool = False  # arrays, not audio

    @abstractmethod
    def rows(self, request: Request, positions: Collection[int] | None = None) -> Iterator[HeldRow]: ...

    def items(self, wanted: NeededLabels, positions: Collection[int] | None = None) -> Iterator[Item]:
        with OpenStore(Reading(self.source_config)) as store:
            for row in self.rows(Request(self.source_config, wanted, self.stored), positions):
                place = f"{self.name}, {row.where}"
                item = store.item(row.entry, row.following, wanted, row.position, place, row.progress)
                item.lies_outside = not row.entry.held
                if not self.stored:
                    item.duration = None  # the audio is at hand, and the filters go by its own
                yield item
