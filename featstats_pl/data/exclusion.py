"""`data.exclude`: lists of utterances to leave out.

A line is an id. Where that is not unique it is CONTAINER:ID, with the archive or manifest, or even CONTAINER:ID#N, with
the utterance's number there. A path in a line matches however it is spelled.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from featstats_pl.base.digests import digest
from featstats_pl.base.errors import FeatstatsError, counted, first_few
from featstats_pl.io.text import lines, printable
from featstats_pl.sources.shard import Item, Shard
from featstats_pl.stats.guards import matched_lines

log = logging.getLogger(__name__)


class Naming(NamedTuple):
    line: str
    number: int  # of the utterance in its container


def _last_part(name: str) -> str:
    return name.rpartition("/")[2]


def _meanings(line: str, list_file: str) -> Iterator[str]:
    """A path starts at the working directory, or else where the run that wrote the list may have been."""
    yield os.path.realpath(line)
    file = line.partition(":")[0]
    if not os.path.lexists(file):
        folders = Path(list_file).absolute().parents
        holder = next((folder for folder in folders if os.path.lexists(folder / file)), None)
        yield from [os.path.realpath(holder / line)] if holder else ()


class Exclusion:
    def __init__(self, files: Sequence[str] = ()) -> None:
        self.lists = {file: frozenset(line for _, line in lines(file)) for file in files}
        self.lines = frozenset().union(*self.lists.values())
        self._by_last_part: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for file, listed in self.lists.items():
            for line in sorted(listed):
                self._by_last_part[_last_part(line)].append((line, file))
        self._by_path: dict[str, dict[str, str]] = {}  # filled as needed, since resolving a path asks the disk
        self.record = {"ids": len(self.lines), "digest": digest(sorted(self.lines))} if self.lines else None

    def __bool__(self) -> bool:
        return bool(self.lines)

    def _line_for(self, name: str) -> str | None:
        if name in self.lines:
            return name
        last_part = _last_part(name)
        if last_part not in self._by_last_part:
            return None
        if last_part not in self._by_path:
            candidates = self._by_last_part[last_part]
            self._by_path[last_part] = {path: line for line, file in candidates for path in _meanings(line, file)}
        return self._by_path[last_part].get(os.path.realpath(name))

    def line_naming(self, item: Item, shard: Shard) -> Naming | None:
        """The most specific line."""
        name = printable(item.id).strip()
        qualified = f"{shard.name}:{name}"
        number = _order_of(shard)[item.position] if shard.count else item.position
        line = self._line_for(f"{qualified}#{number}") or self._line_for(qualified) or self._line_for(name)
        return Naming(line, number) if line else None

    def check(self, matches: Sequence[str], *, warns: bool = True) -> None:
        """Each is an `exclusion_match`, and all of the data has been gone through."""
        unmatched = self.lines - matched_lines(matches)
        for file, listed in self.lists.items():
            if listed and listed <= unmatched:
                raise FeatstatsError(
                    f"data.exclude: no line of {file} names an utterance of data.sources, such as {min(listed)}. "
                    "Use the ids that findings/ or utterances.jsonl give, or take this list out of data.exclude."
                )
        if unmatched and warns:
            names = first_few(sorted(unmatched))
            log.warning("data.exclude: %s matched nothing: %s.", counted(len(unmatched), "id"), names)


@lru_cache(maxsize=8)
def _order_of(shard: Shard) -> list[int]:
    order: list[int] = shard.order(shard.count or 0).tolist()
    return order
