"""Entries to shards.

A shard ends where an entry's name hashes to zero, not after a fixed count. Adding or removing entries then changes
only the shards that hold them, and saved progress for the others stays valid.
"""

import hashlib
import marshal
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from itertools import accumulate, islice
from operator import attrgetter

import numpy as np

from featstats_pl.arrays import Array, Int64
from featstats_pl.digests import digest, hash64
from featstats_pl.redact import redact
from featstats_pl.sources.entry import Entry
from featstats_pl.sources.shard import Item, Shard, Wanted
from featstats_pl.sources.spool import Spool
from featstats_pl.sources.stores import OpenStore

FEWEST_ENTRIES, MOST_ENTRIES = 4, 256  # in a shard, on average
MOST_BYTES = 128 << 20
BYTES_PER_SECOND = 32_000
USUAL_BYTES = 10 * BYTES_PER_SECOND
SKETCH_SIZE = 512
_BATCH = 256  # entries; a column at a time is faster than an entry at a time

_lasting_fields = attrgetter(*(field.name for field in fields(Entry) if field.name not in ("line", "modified")))
_MARSHAL_VERSION = 2  # later ones write equal values in different ways
_OFFSET, _SIZE, _ORDER, _LINE, _STARTS_CLUSTER = range(5)


@dataclass(eq=False, kw_only=True)
class ListedShard(Shard):
    spool: Spool
    index_offset: int
    manifest: str

    def _index(self) -> Int64:
        assert self.count is not None
        return np.frombuffer(self.spool.read(self.index_offset, self.count * 5 * 8), np.int64).reshape(-1, 5)

    def order(self, count: int) -> Int64:
        return self._index()[:, _ORDER]

    def cluster_starts(self) -> Int64:
        return np.flatnonzero(self._index()[:, _STARTS_CLUSTER])

    def items(self, wanted: Wanted, positions: Collection[int] | None = None) -> Iterator[Item]:
        index = self._index()
        chosen = list(range(len(index))) if positions is None else sorted(positions)
        rows = index[chosen].tolist()
        entries = [Entry(*marshal.loads(self.spool.read(row[_OFFSET], row[_SIZE]))) for row in rows]
        with OpenStore() as store:
            for done, (position, row, entry) in enumerate(zip(chosen, rows, entries, strict=True), 1):
                text, path = entry.text, redact(entry.path)
                yield Item(
                    position,
                    redact(entry.id),
                    f"{path} ({self.manifest}:{row[_LINE]})" if row[_LINE] else path,
                    partial(store.read, entry, entries[done] if done < len(entries) else None),
                    done / len(entries),
                    text if isinstance(text, str) else None,
                    len(text) if isinstance(text, str) else text,
                    entry.group,
                    entry.duration,
                    entry.samples,
                )


class Listing:
    """One manifest or folder. Holds a few numbers for each entry while it is read, and nothing after."""

    def __init__(self, name: str, entries: Iterable[Entry], spool: Spool, wanted: Wanted) -> None:
        self.name, self.spool, self.has_groups = name, spool, False
        offsets, lines, modified, ids, recordings = (array("q") for _ in range(5))
        locations, cut_hashes, weights, starts = array("Q"), array("I"), array("f"), array("f")
        entries = iter(entries)
        while batch := list(islice(entries, _BATCH)):
            for one in batch:
                if not wanted.text and isinstance(one.text, str):
                    one.text = len(one.text) if wanted.text_length else None
                self.has_groups |= one.group is not None
            packed = [marshal.dumps(values, _MARSHAL_VERSION) for values in map(_lasting_fields, batch)]
            offsets.fromlist(list(accumulate(map(len, packed[:-1]), initial=spool.append(b"".join(packed)))))
            lines.fromlist([one.line for one in batch])
            modified.fromlist([one.modified for one in batch])
            ids.fromlist([hash(one.id) for one in batch])
            locations.fromlist(
                [hash64(f"{one.path} {one.key or ''} {one.start or 0} {one.channels or [0]}") for one in batch]
            )
            cut_hashes.fromlist([zlib.crc32(one.id.rpartition("/")[2].encode(errors="replace")) for one in batch])
            weights.fromlist([one.size or (one.duration or 0) * BYTES_PER_SECOND or USUAL_BYTES for one in batch])
            recordings.fromlist([0 if one.start is None else hash(one.path) or 1 for one in batch])
            starts.fromlist([one.start or 0 for one in batch])
        offsets.append(spool.size)
        spool.flush()
        self.id_hashes, self._offsets = np.frombuffer(ids, np.int64), np.frombuffer(offsets, np.int64)
        self.sketch = smallest(np.frombuffer(locations, np.uint64))
        del locations
        order, starts_cluster = _by_recording(np.frombuffer(recordings, np.int64), np.frombuffer(starts, np.float32))
        del recordings, starts
        sizes, line_of = np.frombuffer(weights, np.float32)[order], np.frombuffer(lines, np.int64)
        self.shards: list[Shard] = []
        for first, stop in _boundaries(np.frombuffer(cut_hashes, np.uint32)[order], sizes, starts_cluster):
            members = order[first:stop]
            begins = self._offsets[members]
            index = np.stack(
                [begins, self._offsets[members + 1] - begins, members, line_of[members], starts_cluster[first:stop]], 1
            )
            self.shards.append(
                ListedShard(
                    name=name,
                    content=self._content(index),
                    stamp=digest(zlib.crc32(np.frombuffer(modified, np.int64)[members].data)),
                    weight=float(sizes[first:stop].sum()),
                    count=stop - first,
                    spool=spool,
                    index_offset=spool.append(index.tobytes()),
                    manifest=name,
                )
            )
        spool.flush()

    def _content(self, index: Int64) -> str:
        hasher = hashlib.blake2b(digest_size=10)
        apart = np.flatnonzero(np.diff(index[:, _ORDER]) != 1) + 1
        for run in np.split(index, apart):
            hasher.update(self.spool.read(run[0, _OFFSET], run[:, _SIZE].sum()))
        return hasher.hexdigest()

    def id_at(self, number: int) -> str:
        start, stop = self._offsets[number : number + 2]
        return Entry(*marshal.loads(self.spool.read(start, stop - start))).id


def smallest(hashes: Array) -> Array:
    """Two corpora that share a fair part of their utterances share some of these."""
    kept = np.partition(hashes, SKETCH_SIZE)[:SKETCH_SIZE] if len(hashes) > SKETCH_SIZE else hashes
    return np.unique(kept)


def _by_recording(recordings: Int64, starts: Array) -> tuple[Int64, Array]:
    """An order in which each recording's segments follow one another by time, and where each such run starts."""
    leader = np.arange(len(recordings))
    segments = np.flatnonzero(recordings)
    if not len(segments):
        return leader, np.ones(len(leader), bool)
    segments = segments[np.argsort(recordings[segments], kind="stable")]
    first = np.flatnonzero(np.diff(recordings[segments], prepend=0))
    leader[segments] = np.repeat(segments[first], np.diff(first, append=len(segments)))
    del segments, first
    order = np.lexsort((starts, leader))
    return order, np.diff(leader[order], prepend=-1) != 0


def _boundaries(cut_hashes: Array, sizes: Array, starts_cluster: Array) -> Iterator[tuple[int, int]]:
    total = len(sizes)
    average = min(MOST_ENTRIES, max(FEWEST_ENTRIES, 1 << (total // 128).bit_length()))
    allowed = np.append(np.flatnonzero(starts_cluster), total)
    by_hash = np.append(np.flatnonzero(cut_hashes % average == 0), total)
    bytes_before = np.cumsum(sizes, dtype=np.float64) - sizes
    first = 0
    while first < total:
        by_size = np.searchsorted(bytes_before, bytes_before[first] + MOST_BYTES)
        wish = min(by_hash[np.searchsorted(by_hash, first + 1)], by_size, first + 4 * average)
        stop = int(allowed[np.searchsorted(allowed, wish)])
        yield first, stop
        first = stop
