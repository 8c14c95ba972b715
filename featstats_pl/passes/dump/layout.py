"""A dump's shards: their names, and which entries each holds."""

import json
import os
from collections import Counter
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Int64
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import ConfigError, FeatstatsError, first_few
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.data.task import Task
from featstats_pl.io.staging import PRIVATE, replace_file
from featstats_pl.output.folder.ownership import Ownership
from featstats_pl.output.result import FORMAT_VERSION
from featstats_pl.passes.dump.formats import DUMP_FORMATS
from featstats_pl.passes.job import Job
from featstats_pl.sources.listing.shards import ListedShard
from featstats_pl.sources.shard import Shard

_SHARD_SUFFIXES = {row.suffixes[0] for row in DUMP_FORMATS.values()}
# In times the even share: a shard that has grown beyond the first is cut afresh with its neighbours, to the second.
_LARGEST_SHARD, _EVENED_SHARD = 3, 2
_SMALLEST_SHARD = 1 / 16  # below it, all are cut afresh


def shard_stems(job: Job) -> dict[int, str]:
    """Those that the job writes, by their numbers."""
    numbers = [job.part[0]] if job.part else range(job.dump_shards)
    return {number: f"{job.config.dump.prefix}{number}_{job.dump_shards}" for number in numbers}


def shard_paths(job: Job, outputs: tuple[str, ...]) -> list[Path]:
    suffixes = DUMP_FORMATS[job.config.dump.format].suffixes
    names = [stem + suffix for stem in shard_stems(job).values() for suffix in suffixes]
    return [Path(job.config.output.dir, output, name) for output in outputs for name in names]


def refuse_strays(job: Job, outputs: tuple[str, ...]) -> None:
    """Any other file with the format's suffix, and our own shards in another format, which would go out of date."""
    shards, dump, top = job.dump_shards, job.config.dump, Path(job.config.output.dir)
    suffix = DUMP_FORMATS[dump.format].suffixes[0]
    replaced = {f"{dump.prefix}{number}_{shards}{suffix}" for number in range(shards)}
    owner = Ownership(top)
    for output in outputs:
        folder = top / output
        names = [path.name for path in folder.glob("*") if path.suffix in _SHARD_SUFFIXES and path.name not in replaced]
        strays = [name for name in names if name.endswith(suffix) or not owner.strangers([os.path.join(output, name)])]
        if strays:
            raise FeatstatsError(
                f"{folder} holds {first_few(sorted(strays))}, which a dump of {shards} shards as {dump.format} "
                "would not replace. Readers take all that is there, so remove them or use another output.dir."
            )


class DumpLayout:
    """Where each utterance stands in manifest order, and which output shard that is."""

    def __init__(self, counts: dict[Shard, int], outputs: int) -> None:
        self._counts, sizes = counts, Counter[int]()
        for shard, count in self._counts.items():
            sizes[shard.container] += count
        self._container_start, total = {}, 0
        for container, size in sizes.items():
            self._container_start[container], total = total, total + size
        if outputs > total:
            raise ConfigError(f"A dump of {outputs} shards needs as many entries, but there are {total}.")
        self.starts = [round(total / outputs * number) for number in range(outputs + 1)]  # fairseq's rule

    def places(self, shard: Shard) -> Int64:
        """[items]: each position's place in the whole order."""
        return self._container_start[shard.container] + shard.order(self._counts[shard])

    def positions(self, task: Task) -> Int64:
        return np.arange(self._counts[task.shard]) if task.positions is None else task.positions

    @property
    def shards(self) -> list[Shard]:
        return list(self._counts)


class Boundaries:
    """Shards whose entries have ids go on starting at the same entries, so that added data changes few of them.

    The parts of a job each find the same starts, before or after another has saved them.
    """

    def __init__(self, layout: DumpLayout, job: Job) -> None:
        self._layout = layout
        self._file = Path(job.config.output.dir, PRIVATE, "boundaries.json")

    def starts(self) -> list[int]:
        """The even ones, unless there are earlier ones that still serve."""
        even = self._layout.starts
        try:
            marks = json.loads(self._file.read_text())["first_entries"]
        except (OSError, ValueError, KeyError):
            return even
        by_key = {shard.key: shard for shard in self._layout.shards}
        starts, any_found = [0], False
        for mark in marks:
            if shard := by_key.get(mark["shard"]):
                places = self._layout.places(shard)[mark["position"] :][:1].tolist()
            else:
                places = self._places_by_id.get(mark["id"], [])
            any_found |= bool(places)
            as_large_as_before = starts[-1] + mark["after"]
            starts.append(min((place for place in places if place > starts[-1]), default=as_large_as_before))
        sizes = np.diff([*starts, even[-1]])
        if not any_found or len(sizes) != len(even) - 1 or sizes.min() < _SMALLEST_SHARD * sizes.mean():
            return even
        return [0, *_evened(sizes).cumsum().tolist()]

    @cached_property
    def _places_by_id(self) -> dict[str, list[int]]:
        """Of the entries that were first. Their shards of input change with their neighbours."""
        wanted = {mark["id"] for mark in json.loads(self._file.read_text())["first_entries"]}
        found: dict[str, list[int]] = {}
        for shard in self._layout.shards:
            for name, place in zip(_id_digests(shard), self._layout.places(shard).tolist(), strict=False):
                if name in wanted:
                    found.setdefault(name, []).append(place)
        return found

    def save(self) -> None:
        starts = self._layout.starts
        sizes = {start: start - before for before, start in pairwise(starts[:-1])}
        marks: dict[int, dict[str, Any]] = {}
        for shard in self._layout.shards:
            places = self._layout.places(shard)
            for position in np.flatnonzero(np.isin(places, starts[1:-1])).tolist():
                name = next(iter(_id_digests(shard, [position])), None)
                place = int(places[position])
                marks[place] = {"shard": shard.key, "position": position, "id": name, "after": sizes[place]}
        record = {"format_version": FORMAT_VERSION, "first_entries": [marks[place] for place in sorted(marks)]}
        replace_file(self._file, json.dumps(record).encode())


def _evened(sizes: Int64) -> Int64:
    """Shares out each shard that is too large among as few of its neighbours as will do."""
    share = sizes.mean()
    while sizes.max() > _LARGEST_SHARD * share:
        first = int(sizes.argmax())
        stop = first + 1
        while sizes[first:stop].mean() > _EVENED_SHARD * share:
            first, stop = max(0, first - 1), min(len(sizes), stop + 1)
        sizes[first:stop] = np.diff(np.arange(stop - first + 1) * sizes[first:stop].sum() // (stop - first))
    return sizes


def _id_digests(shard: Shard, positions: list[int] | None = None) -> list[str]:
    """Empty for an archive, which would have to be read."""
    entries = shard.entries(positions) if isinstance(shard, ListedShard) else []
    return [digest(redact(entry.id)) for entry in entries]
