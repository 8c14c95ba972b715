"""WebDataset shards. One member of audio or an array is one utterance; its labels may lie anywhere in the shard."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.base.errors import BadItem, ConfigError, Unreadable
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.io.archive import Archive, load_at, open_archive
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import open_place
from featstats_pl.io.stretches import CHANGED, cut, is_local_file, is_seekable_archive, is_worth_cutting, local_version
from featstats_pl.io.tar import Member
from featstats_pl.io.text import printable
from featstats_pl.sources.archives.index import NOWHERE, ArchiveIndex, index_of
from featstats_pl.sources.archives.labels import DUMP_MARK, Labels, combined, read_labels
from featstats_pl.sources.archives.rows import HeldRow, RowShard
from featstats_pl.sources.archives.samples import (
    SIDECAR_SUFFIXES,
    Contents,
    payload_suffixes,
    split_suffix,
    utterance_key,
)
from featstats_pl.sources.entry import Entry, Request
from featstats_pl.sources.paths import is_companion
from featstats_pl.sources.rows.mapping import RowMapping
from featstats_pl.sources.rows.roles import Dialect
from featstats_pl.sources.shard import TEXT_FIELDS, NeededLabels

ARCHIVE = Dialect({"audio": (), "id": (), "text": TEXT_FIELDS})

# Audio from a stream waits in memory for its labels. Past this, one more pass over the shard collects them all.
MOST_WAITING_BYTES = 64 << 20


class _Payload(NamedTuple):
    position: int
    name: str
    load: Callable[[], Blob]
    progress: float
    number: int = 0  # among the members
    bytes_held: int = 0


def _dead_link() -> Blob:
    raise BadItem("it links to a member that is not in the shard")


def _members(archive: Archive) -> Iterator[Member]:
    return (member for member in archive.members if not is_companion(member.name))


class _Seen:
    """The members that a pass over the shard has come to, and what its sidecars say."""

    def __init__(self, mapping: RowMapping, random_access: bool) -> None:
        self.contents = Contents(mapping.request)
        self.mapping = mapping
        self.random_access = random_access
        self.complete = False
        self._sidecars: dict[int, Labels | Callable[[], Labels]] = {}

    def add(self, member: Member) -> None:
        number = self.contents.add(member)
        if not member.link and split_suffix(member.name)[1] in SIDECAR_SUFFIXES:
            read = partial(read_labels, member.name, member.size, member.load, self.mapping)
            self._sidecars[number] = read if self.random_access else read()

    def labels(self, number: int) -> Labels:
        members = self.contents.sidecars(number) if self.complete else self.contents.own_sidecars(number)
        found = []
        for member in filter(self._sidecars.__contains__, members):
            sidecar = self._sidecars[member]
            self._sidecars[member] = sidecar = sidecar if isinstance(sidecar, Labels) else sidecar()
            found.append(sidecar)
        return combined(found, self.mapping)

    def final_labels(self, number: int) -> Labels | None:
        """None while a member that is still to come may matter."""
        if self.complete:
            return self.labels(number)
        if self.random_access:  # waiting holds no memory here, so a .json waits for a .txt that would come before it
            own = self.contents.own_sidecars(number)
            if not own or split_suffix(self.contents.names[own[0]])[1] != ".txt":
                return None
        return labels if (labels := self.labels(number)).is_settled(self.mapping) else None

    def confirm(self, number: int, early: Labels) -> None:
        """Once all is seen: raises if an utterance that was already given should have been read otherwise."""
        final = self.labels(number)
        if final.problem:
            raise BadItem(f"{final.problem}, and lies too far after its audio for that alone to be left out")
        if final.row != early.row and final.choice(self.mapping) != early.choice(self.mapping):
            raise ConfigError(
                f"{self.mapping.path}: a .json far after {printable(self.contents.names[number])} chooses part of it. "
                "Name its times or its mask in the source's columns, or pack each sample's members together."
            )


def _row(member: _Payload, labels: Labels, mapping: RowMapping) -> HeldRow:
    request = mapping.request
    name = utterance_key(member.name, request.source.payload_column, payload_suffixes(request)) or ""
    entry = Entry(name, mapping.path, problem=labels.problem, held=member.load, line=member.position + 1)
    if request.stored:
        entry.store = "array"
        entry.key = request.source.key
    if request.stored and labels.row.get(DUMP_MARK):
        entry.store = "dumped"
        entry.id = str(labels.row.get("id", name))
    mapping.described(entry, labels.row, mapping.roles(tuple(labels.row), member.position == 0 and not labels.problem))
    entry.text = labels.text if request.wanted.any_text else None
    return HeldRow(entry, member.position, f"member {redact(member.name)}", member.progress)


@dataclass(eq=False, kw_only=True)
class ArchiveShard(RowShard):
    _index: ArchiveIndex | None = field(default=None, init=False, repr=False)

    def seekable(self, starts: Int64) -> Array:
        return np.array([is_seekable_archive(self.place)])

    def stretches(self) -> list[tuple[range, float]]:
        if self._index is None and is_worth_cutting(self.place, self.weight):
            self._index = _recent_index(self)
        return cut(np.ones(len(self._index.utterances), np.int64), self._index.sizes()) if self._index else []

    def rows(self, request: Request, positions: Collection[int] | None = None) -> Iterator[HeldRow]:
        mapping = RowMapping(self.name, request, ARCHIVE)
        if positions is not None and (index := self._index or _recent_index(self)):
            return self._seek(index, mapping, sorted({one for one in positions if one < len(index.utterances)}))
        return self._walk(mapping, None if positions is None else set(positions))

    def _seek(self, index: ArchiveIndex, mapping: RowMapping, positions: list[int]) -> Iterator[HeldRow]:
        with open_place(self.place) as file:

            def loader(member: int) -> Callable[[], Blob]:
                return _dead_link if member == NOWHERE else partial(load_at, file, index.location(member))

            def labels_in(member: int) -> Labels:
                return read_labels(index.name(member), index.location(member).size, loader(member), mapping)

            if local_version(file.fileno()) != index.version:
                raise Unreadable(CHANGED)
            for done, position in enumerate(positions, 1):
                member, target = index.utterances[position].tolist()
                audio = _Payload(position, index.name(member), loader(target), done / len(positions))
                yield _row(audio, combined(map(labels_in, index.sidecars_of(position)), mapping), mapping)

    def _walk(self, mapping: RowMapping, chosen: set[int] | None) -> Iterator[HeldRow]:
        wanted = mapping.request.wanted
        needs_labels = wanted.any_text or wanted.field or wanted.fields or self.stored or self.source_config.columns
        waiting: deque[_Payload] = deque()
        linked: list[_Payload] = []
        passed_early: list[tuple[int, Labels]] = []  # as sound, before all sidecars were seen
        position = held = 0
        with open_archive(self.place) as archive:
            seen = _Seen(mapping, archive.random_access)
            for number, member in enumerate(_members(archive)):
                if not seen.complete:
                    seen.add(member)
                if number not in seen.contents.utterances:
                    continue
                if chosen is None or position in chosen:
                    audio = self._hold(position, number, member, archive)
                    (linked if member.link else waiting).append(audio)
                    held += audio.bytes_held
                position += 1
                # The newest waits a turn, so that both of its sidecars are seen whichever comes first.
                while len(waiting) > (not seen.complete):
                    labels = seen.final_labels(waiting[0].number)
                    if labels is None and held - waiting[-1].bytes_held <= MOST_WAITING_BYTES:
                        break
                    if labels is None and needs_labels:
                        seen = self._all_seen(mapping, archive)
                    labels = labels or seen.labels(waiting[0].number)  # no second pass only to look for damage
                    if not (seen.complete or labels.problem):
                        passed_early.append((waiting[0].number, labels))
                    held -= waiting[0].bytes_held
                    yield _row(waiting.popleft(), labels, mapping)
            seen.complete = True
            seen.contents.check(self.name)
            for number, labels in passed_early:
                seen.confirm(number, labels)
            while waiting:
                yield _row(waiting[0], seen.labels(waiting.popleft().number), mapping)
            for audio in self._followed(linked, seen.contents, archive):
                yield _row(audio, seen.labels(audio.number), mapping)

    def _hold(self, position: int, number: int, member: Member, archive: Archive) -> _Payload:
        progress = min(1.0, archive.offset() / self.weight)
        if archive.random_access:
            return _Payload(position, member.name, member.load, progress, number)
        blob = member.load()
        return _Payload(position, member.name, lambda: blob, progress, number, member.size)

    @contextmanager
    def _opened_again(self, first: Archive) -> Iterator[Archive]:
        with open_archive(self.place) as archive:
            if archive.version != first.version:
                raise Unreadable(CHANGED)
            yield archive

    def _all_seen(self, mapping: RowMapping, first: Archive) -> _Seen:
        seen = _Seen(mapping, random_access=False)
        with self._opened_again(first) as archive:
            for member in _members(archive):
                seen.add(member)
        seen.complete = True
        return seen

    def _followed(self, linked: list[_Payload], contents: Contents, first: Archive) -> Iterator[_Payload]:
        """Tar stores a repeated file as a link. A stream has passed its target by then, so this is a second pass."""
        by_target: dict[int | None, list[_Payload]] = {}
        for audio in linked:
            by_target.setdefault(contents.target(audio.number), []).append(audio._replace(progress=1.0))
        yield from (audio._replace(load=_dead_link) for audio in by_target.pop(None, []))
        if by_target:
            with self._opened_again(first) as archive:
                for number, member in enumerate(_members(archive)):
                    if number in by_target:
                        load = self._hold(0, number, member, archive).load
                        yield from (audio._replace(load=load) for audio in by_target[number])


@lru_cache(maxsize=128)  # training comes to every shard, and their indexes together could fill a worker
def _recent_index(shard: ArchiveShard) -> ArchiveIndex | None:
    """None if it has to be read from its start, which also names any damage."""
    with suppress(BadItem):
        if is_local_file(shard.place):
            return index_of(shard.place, Request(shard.source_config, NeededLabels(), shard.stored), shard.name)
    return None
