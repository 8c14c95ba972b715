"""WebDataset shards. One audio member is one utterance; its transcript may lie anywhere in the shard."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from featstats_pl.audio.decode import open_audio
from featstats_pl.base.errors import BadItem, Unreadable
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.archive import Archive, load_at, open_archive
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import open_place
from featstats_pl.io.stretches import CHANGED, cut, is_local_file, is_worth_cutting, local_version
from featstats_pl.io.tar import Member
from featstats_pl.sources.archives.index import NOWHERE, ArchiveIndex, index_of
from featstats_pl.sources.archives.labels import Labels, combined, read_labels
from featstats_pl.sources.archives.samples import SIDECAR_SUFFIXES, Contents, split_suffix, utterance_key
from featstats_pl.sources.paths import is_companion
from featstats_pl.sources.shard import FileShard, Item, NeededLabels

# Audio from a stream waits in memory for its labels. Past this, one more pass over the shard collects them all.
MOST_WAITING_BYTES = 64 << 20


class _AudioMember(NamedTuple):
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

    def __init__(self, source: SourceConfig, wanted: NeededLabels, random_access: bool) -> None:
        self.contents, self.wanted, self.random_access = Contents(source), wanted, random_access
        self.complete = False
        self._sidecars: dict[int, Labels | Callable[[], Labels]] = {}

    def add(self, member: Member) -> None:
        number = self.contents.add(member)
        if not member.link and split_suffix(member.name)[1] in SIDECAR_SUFFIXES:
            read = partial(read_labels, member.name, member.size, member.load, self.wanted)
            self._sidecars[number] = read if self.random_access else read()

    def labels(self, number: int) -> Labels:
        members = self.contents.sidecars(number) if self.complete else self.contents.own_sidecars(number)
        found = (self._sidecars[member] for member in members if member in self._sidecars)
        return combined((one if isinstance(one, Labels) else one() for one in found), self.wanted)

    def final_labels(self, number: int) -> Labels | None:
        """None while a member that is still to come may matter."""
        if self.complete:
            return self.labels(number)
        if self.random_access:  # waiting holds no memory here, so a .json waits for a .txt that would come before it
            own = self.contents.own_sidecars(number)
            if not own or split_suffix(self.contents.names[own[0]])[1] != ".txt":
                return None
        return labels if (labels := self.labels(number)).is_settled(self.wanted) else None


@dataclass(eq=False, kw_only=True)
class ArchiveShard(FileShard):
    _index: ArchiveIndex | None = field(default=None, init=False, repr=False)

    def stretches(self) -> list[tuple[range, float]]:
        if self._index is None and is_worth_cutting(self.place, self.weight):
            self._index = _recent_index(self)
        return cut(np.ones(len(self._index.utterances), np.int64), self._index.sizes()) if self._index else []

    def items(self, wanted: NeededLabels, positions: Collection[int] | None = None) -> Iterator[Item]:
        if positions is not None and (index := self._index or _recent_index(self)):
            return self._seek(index, wanted, sorted({one for one in positions if one < len(index.utterances)}))
        return self._walk(wanted, None if positions is None else set(positions))

    def _seek(self, index: ArchiveIndex, wanted: NeededLabels, positions: list[int]) -> Iterator[Item]:
        with open_place(self.place) as file:

            def loader(member: int) -> Callable[[], Blob]:
                return _dead_link if member == NOWHERE else partial(load_at, file, index.location(member))

            def labels_in(member: int) -> Labels:
                return read_labels(index.name(member), index.location(member).size, loader(member), wanted)

            if local_version(file.fileno()) != index.version:
                raise Unreadable(CHANGED)
            for done, position in enumerate(positions, 1):
                member, target = index.utterances[position].tolist()
                audio = _AudioMember(position, index.name(member), loader(target), done / len(positions))
                yield self._item(audio, combined(map(labels_in, index.sidecars_of(position)), wanted), wanted)

    def _walk(self, wanted: NeededLabels, chosen: set[int] | None) -> Iterator[Item]:
        waiting: deque[_AudioMember] = deque()
        linked: list[_AudioMember] = []
        passed_early: list[int] = []  # from a stream, as sound, before all sidecars were seen
        position = held = 0
        with open_archive(self.place) as archive:
            seen = _Seen(self.source_config, wanted, archive.random_access)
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
                    if labels is None and (wanted.any_text or wanted.field or wanted.fields):
                        seen = self._all_seen(wanted, archive)
                    labels = labels or seen.labels(waiting[0].number)  # no second pass only to look for damage
                    if not (seen.complete or archive.random_access or labels.problem):
                        passed_early.append(waiting[0].number)
                    held -= waiting[0].bytes_held
                    yield self._item(waiting.popleft(), labels, wanted)
            seen.complete = True
            seen.contents.check(self.name)
            if problem := next(filter(None, (seen.labels(number).problem for number in passed_early)), None):
                raise BadItem(f"{problem}, and lies too far after its audio for that alone to be left out")
            while waiting:
                yield self._item(waiting[0], seen.labels(waiting.popleft().number), wanted)
            for audio in self._followed(linked, seen.contents, archive):
                yield self._item(audio, seen.labels(audio.number), wanted)

    def _hold(self, position: int, number: int, member: Member, archive: Archive) -> _AudioMember:
        progress = min(1.0, archive.offset() / self.weight)
        if archive.random_access:
            return _AudioMember(position, member.name, member.load, progress, number)
        blob = member.load()
        return _AudioMember(position, member.name, lambda: blob, progress, number, member.size)

    @contextmanager
    def _opened_again(self, first: Archive) -> Iterator[Archive]:
        with open_archive(self.place) as archive:
            if archive.version != first.version:
                raise Unreadable(CHANGED)
            yield archive

    def _all_seen(self, wanted: NeededLabels, first: Archive) -> _Seen:
        seen = _Seen(self.source_config, wanted, random_access=False)
        with self._opened_again(first) as archive:
            for member in _members(archive):
                seen.add(member)
        seen.complete = True
        return seen

    def _followed(self, linked: list[_AudioMember], contents: Contents, first: Archive) -> Iterator[_AudioMember]:
        """Tar stores a repeated file as a link. A stream has passed its target by then, so this is a second pass."""
        by_target: dict[int | None, list[_AudioMember]] = {}
        for audio in linked:
            by_target.setdefault(contents.target(audio.number), []).append(audio._replace(progress=1.0))
        yield from (audio._replace(load=_dead_link) for audio in by_target.pop(None, []))
        if by_target:
            with self._opened_again(first) as archive:
                for number, member in enumerate(_members(archive)):
                    if number in by_target:
                        load = self._hold(0, number, member, archive).load
                        yield from (audio._replace(load=load) for audio in by_target[number])

    def _item(self, audio: _AudioMember, labels: Labels, wanted: NeededLabels) -> Item:
        loaded: list[Blob] = []

        def blob() -> Blob:
            if labels.problem:
                raise BadItem(labels.problem)
            if not loaded:
                loaded.append(audio.load())
            return loaded[0]

        text = labels.text if wanted.any_text else None
        return Item(
            audio.position,
            redact(utterance_key(audio.name, self.source_config.column) or ""),
            f"{self.name}, member {redact(audio.name)}",
            lambda: open_audio(blob()),
            audio.progress,
            text,
            None if text is None else len(text),
            labels.group,
            fields=labels.fields,
            audio_digest=lambda: blob().digest(),
        )


@lru_cache(maxsize=8)  # training comes to every shard, and their indexes together could fill a worker
def _recent_index(shard: ArchiveShard) -> ArchiveIndex | None:
    """None if it has to be read from its start, which also names any damage."""
    with suppress(BadItem):
        if is_local_file(shard.place):
            return index_of(shard.place, shard.source_config, shard.name)
    return None
