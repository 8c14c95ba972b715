"""Entries to shards.

A shard ends where an entry's name hashes to zero, not after a fixed count. Adding or removing entries then changes
only the shards that hold them, and saved progress for the others stays valid.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.io.fetch import is_command
from featstats_pl.io.spool import Spool
from featstats_pl.io.stamps import stamp_of
from featstats_pl.io.stretches import is_local_file, is_seekable_archive
from featstats_pl.sources.entry import Entry
from featstats_pl.sources.listing.packing import PackedEntries, unpack
from featstats_pl.sources.shard import Item, NeededLabels, Shard
from featstats_pl.sources.stores.opening import STORES, OpenStore, Reading
from featstats_pl.sources.stores.sidecars import load_transcript

FEWEST_ENTRIES, MOST_ENTRIES = 4, 256  # in a shard, on average
MOST_BYTES = 128 << 20

_INDEX_COLUMNS = 5
_OFFSET, _SIZE, _ORDER, _STARTS_CLUSTER, _DURATION_BITS = range(_INDEX_COLUMNS)


@dataclass(eq=False, kw_only=True)
class ListedShard(Shard):
    spool: Spool
    index_offset: int
    reading: Reading

    def _index(self) -> Int64:
        assert self.count is not None
        data = self.spool.read(self.index_offset, self.count * _INDEX_COLUMNS * 8)
        return np.frombuffer(data, np.int64).reshape(-1, _INDEX_COLUMNS)

    def order(self, count: int) -> Int64:
        return self._index()[:, _ORDER]

    def durations(self) -> Array:
        return self._index()[:, _DURATION_BITS].astype(np.int32).view(np.float32)

    def cluster_starts(self) -> Int64:
        return np.flatnonzero(self._index()[:, _STARTS_CLUSTER])

    def seekable(self, starts: Int64) -> Array:
        return np.array([_is_seekable(entry) for entry in self.entries(starts.tolist())], bool)

    def entries(self, positions: Collection[int] | None = None) -> list[Entry]:
        """In the order of their positions."""
        index = self._index() if positions is None else self._index().take(sorted(positions), axis=0)
        return [unpack(self.spool.read(row[_OFFSET], row[_SIZE]), self.reading.source) for row in index.tolist()]

    def places(self, positions: Collection[int] | None = None) -> Iterator[str]:
        """Every file that those items are read from."""
        for entry in self.entries(positions):
            yield from STORES[entry.store].places(entry, self.reading.source)
            if entry.transcript:
                yield entry.transcript[0]

    def stamp(self, positions: Collection[int] | None = None) -> str | None:
        return stamp_of(self.places(positions))

    def runs_commands(self) -> bool:
        return any(map(is_command, self.places()))

    def items(self, wanted: NeededLabels, positions: Collection[int] | None = None) -> Iterator[Item]:
        entries = self.entries(positions)
        chosen = range(len(entries)) if positions is None else sorted(positions)
        with OpenStore(self.reading) as store:
            for done, (position, entry) in enumerate(zip(chosen, entries, strict=True), 1):
                if entry.transcript:  # read even if it is not wanted, so that every run judges the item alike
                    load_transcript(entry)
                    entry.text = entry.text if wanted.text else None
                path = redact(entry.path)
                if isinstance(entry.member, str):
                    path += f", member {entry.member}"
                place = f"{path} ({self.name}:{entry.line})" if entry.line else path
                following = entries[done] if done < len(entries) else None
                yield store.item(entry, following, wanted, position, place, done / len(entries))


def _is_seekable(entry: Entry) -> bool:
    """In MP3 and the like, a seek gives other samples than reading from the start does."""
    if isinstance(entry.member, str):
        return entry.start is None and is_seekable_archive(entry.path)
    is_plain = entry.store == "audio" and not entry.other_channels and not entry.member
    return is_plain and entry.path.lower().endswith((".wav", ".flac")) and is_local_file(entry.path)


class _ListedNumbers:
    """Arrays that grow by batches. Each is handed over once, so that its memory is freed as soon as it is used."""

    def __init__(self) -> None:
        self._data: dict[str, bytearray] = defaultdict(bytearray)
        self._types: dict[str, np.dtype[np.generic]] = {}

    def extend(self, columns: dict[str, Array]) -> None:
        for name, values in columns.items():
            self._data[name] += values.data
            self._types[name] = values.dtype

    def take(self, name: str) -> Array:
        return np.frombuffer(self._data.pop(name, b""), self._types.get(name, np.uint64))


class Listing:
    """One manifest or folder. Holds a few numbers for each entry while the plan is made, and nothing after."""

    def __init__(self, name: str, batches: Iterable[PackedEntries], spool: Spool, reading: Reading) -> None:
        self.name = name
        self.has_groups = False
        self._spool = spool
        self._reading = reading
        columns, first_offset = _ListedNumbers(), spool.size
        for batch in batches:
            spool.append(batch.records)
            columns.extend(batch.columns)
            self.has_groups |= batch.has_groups
        spool.flush()
        self._offsets = np.append(0, np.cumsum(columns.take("size"), dtype=np.int64)) + first_offset
        self.locations = columns.take("location")  # uint64 [entries]
        self.inodes = columns.take("inode")  # the same by inode, for the entries that have one
        outlines = columns.take("outline")
        self.order = _digest(outlines)  # shards keep a recording's segments together, and so do not show this
        self.shards = list(self._cut(columns, outlines))
        spool.flush()

    def _cut(self, columns: _ListedNumbers, outlines: Array) -> Iterator[Shard]:
        order, starts_cluster = _by_recording(columns.take("recording"), columns.take("start"))
        weights = columns.take("weight")[order]
        durations = columns.take("duration").view(np.int32)
        ids = columns.take("id")
        for first, stop in _boundaries(columns.take("name")[order], weights, starts_cluster):
            members = order[first:stop]
            offsets = self._offsets[members]
            sizes = self._offsets[members + 1] - offsets
            index = np.stack([offsets, sizes, members, starts_cluster[first:stop], durations[members]], 1)
            yield ListedShard(
                name=self.name,
                outline=_digest(outlines[members]),
                key=_digest(ids[members]),
                weight=float(weights[first:stop].sum()),
                count=stop - first,
                spool=self._spool,
                index_offset=self._spool.append(index.tobytes()),
                reading=self._reading,
            )

    def entry_at(self, number: int) -> Entry:
        start, stop = self._offsets[number : number + 2]
        return unpack(self._spool.read(start, stop - start), self._reading.source)


def _digest(hashes: Array) -> str:
    return xxhash.xxh3_64_hexdigest(hashes.data)


def _by_recording(recordings: Int64, starts: Array) -> tuple[Int64, Array]:
    """An order in which each recording's segments follow one another by time, and where each such run starts."""
    leader = np.arange(len(recordings))
    segments = np.flatnonzero(recordings)
    if np.diff(np.sort(recordings[segments])).all():  # no two share a recording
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
