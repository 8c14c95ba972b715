"""The bytes that an entry points to: a file, or a member or span of an archive."""

import posixpath
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from featstats_pl.base.errors import BadItem, NothingToCount
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.archive import open_archive
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import fetch, open_place
from featstats_pl.io.remote import is_url
from featstats_pl.io.tar import MOST_LINK_HOPS, Member
from featstats_pl.sources.entry import Entry
from featstats_pl.sources.stores.sidecars import json_beside, load_json

ANY_SUFFIX = ".*"  # ends the name of a member whose manifest does not give its format
_LABELS = (".json", ".nometa")  # what Lhotse's Shar keeps beside the data, under the same stem


def _names(member: Member) -> tuple[str, ...]:
    stem, suffix = posixpath.splitext(member.name)
    return (member.name,) if suffix in _LABELS else (member.name, stem + ANY_SUFFIX)


class OpenArchive:
    """Members by name. Asked in the archive's own order, it is read once."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._stack = ExitStack()
        self._members: Iterator[Member] | None = None
        self._loadable: dict[str, Member] = {}
        self._seen: set[str] = set()
        self._end: BadItem | None = None  # why there is nothing beyond what was seen

    def _find(self, name: str, stack: ExitStack) -> Member | None:
        if name in self._loadable:
            return self._loadable[name]
        if self._members is None or name in self._seen:
            stack.close()
            archive = stack.enter_context(open_archive(self.path))
            self._members, self._random_access, self._loadable = archive.members, archive.random_access, {}
            self._seen = self._seen if self._end else set()
        for member in self._members:
            self._seen.update(names := _names(member))
            if self._random_access:
                self._loadable.update(dict.fromkeys(names, member))
            if name in names:
                return member
        return None

    def load(self, name: str, hops: int = 0) -> Blob:
        if self._end and name not in self._seen:
            raise self._end.with_traceback(None)
        member = None
        try:
            with self._stack as stack:  # on a failure it closes the archive, which words the error
                member = self._find(name, stack)
                blob = member.load() if member and not member.link else None
                self._stack = stack.pop_all()
        except BadItem as failure:
            self._members, self._loadable = None, {}
            self._end = self._end if member else failure
            raise
        if member is None:
            self._end = self._end or BadItem("the archive has no such member")
            raise self._end
        if member.name.endswith(".nodata"):
            raise NothingToCount("the cut has no such data")
        if blob is None and hops == MOST_LINK_HOPS:
            raise BadItem("its member is a link that leads in a circle")
        return self.load(str(member.link), hops + 1) if blob is None else blob

    def close(self) -> None:
        self._stack.close()


def _span(path: str, offset: int, size: int) -> Blob:
    if is_url(path):
        with open_place(path) as file:
            file.seek(offset)
            blob = Blob(file.read(size))
    else:
        blob = fetch(path).part(offset, offset + size)
    if len(blob) < size:
        raise BadItem(f"truncated: the archive ends before byte {offset + size:,}")
    return blob


def audio_span(rest: Blob) -> tuple[int, int] | None:
    """(start, stop) of the audio file at the start of some bytes of a Kaldi archive."""
    if rest.read(0, 5) == b"AUDIO":  # as kaldiio writes any format: the size's size, the size, the file
        start = 6 + int.from_bytes(rest.read(5, 1), "little")
        return start, start + int.from_bytes(rest.read(6, start - 6), "little")
    return (0, 8 + int.from_bytes(rest.read(4, 4), "little")) if rest.read(0, 4) == b"RIFF" else None


def _in_wave_archive(address: str) -> Blob:
    """Kaldi's `file.ark:offset`, where an audio file starts."""
    path, _, offset = address.rpartition(":")
    rest = fetch(path).part(int(offset))
    span = audio_span(rest)
    if span is None:
        raise BadItem("no audio file starts at that offset")
    return rest.part(*span)


@dataclass
class File:
    """What a store opens."""

    entry: Entry
    source: SourceConfig
    archive: OpenArchive | None = None
    _fetched: Blob | BadItem | None = None

    def blob(self) -> Blob:
        """Fetched once, so that a failing pipe or download is not tried again for each segment."""
        if self._fetched is None:
            try:
                self._fetched = self._fetch()
            except BadItem as failure:
                self._fetched = failure
        if isinstance(self._fetched, BadItem):
            raise self._fetched.with_traceback(None)
        return self._fetched

    @cached_property
    def json(self) -> dict[str, Any]:
        """What lies beside it. Parsed once, since a file may hold many arrays."""
        return load_json(json_beside(self.entry))

    def _fetch(self) -> Blob:
        path, member = self.entry.path, self.entry.member
        if self.entry.held:
            blob: Blob = self.entry.held()
            return blob
        if self.entry.store == "wave_archive":
            return _in_wave_archive(path)
        if isinstance(member, tuple):
            return _span(path, *member)
        return self.archive.load(member) if self.archive and member else fetch(path)
