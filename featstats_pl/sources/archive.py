"""Opening a tar or zip shard, wherever it lies and however it is compressed. Nothing is extracted to disk."""

import bz2
import gzip
import lzma
import os
import posixpath
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from featstats_pl import limits
from featstats_pl.audio.blob import Blob
from featstats_pl.errors import BadItem
from featstats_pl.sources import tar
from featstats_pl.sources.fetch import is_command, open_place
from featstats_pl.sources.remote import is_url
from featstats_pl.sources.tar import Member

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7z": lzma.open,
    b"BZh": bz2.open,
}
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile)
_COUNT_FROM_END = 12  # bytes from the count of a zip's members to its comment
_ENDS_EARLY = "truncated: it ends inside a member"


@dataclass(frozen=True)
class Archive:
    members: Iterator[Member]
    random_access: bool  # whether a member can still be loaded after later ones were taken
    offset: Callable[[], int]  # bytes of the file read so far


def _check_size(size: int) -> None:
    if size > limits.MEMBER_BYTES:
        raise BadItem(f"a member is over {limits.MEMBER_BYTES >> 30} GiB, or its header is damaged")


class _FileBytes:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.offset, self.size = descriptor, 0, os.fstat(descriptor).st_size

    def read(self, size: int) -> bytes:
        self.offset += size
        return os.pread(self.descriptor, size, self.offset - size)

    def body(self, size: int) -> Callable[[], Blob]:
        _check_size(size)
        self.offset += size
        if self.offset > self.size:
            raise BadItem(_ENDS_EARLY)
        return partial(Blob.from_descriptor, self.descriptor, self.offset - size, size)


class _StreamBytes:
    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self._unread = stream, 0

    def _pieces(self) -> Iterator[bytes]:
        while self._unread:
            if not (piece := self.stream.read(min(self._unread, 8 << 20))):
                raise BadItem(_ENDS_EARLY)
            self._unread -= len(piece)
            yield piece

    def _load(self) -> Blob:
        data = bytearray()
        for piece in self._pieces():
            data += piece
        return Blob(data)

    def read(self, size: int) -> bytes:
        for _ in self._pieces():
            pass
        return self.stream.read(size)

    def body(self, size: int) -> Callable[[], Blob]:
        _check_size(size)
        self._unread = size
        return self._load


def _load_zipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Blob:
    try:
        return Blob(archive.read(member))
    except (*_DAMAGE, RuntimeError, ValueError, OSError) as error:
        raise BadItem(f"damaged or encrypted in its zip ({error})") from None


def _zip_members(file: IO[bytes]) -> Iterator[Member]:
    try:
        archive = zipfile.ZipFile(file)
    except (ValueError, NotImplementedError) as error:
        raise BadItem(f"damaged: the zip's directory cannot be read ({error})") from None
    infos = archive.infolist()
    file.seek(-len(archive.comment) - _COUNT_FROM_END, os.SEEK_END)
    listed = int.from_bytes(file.read(2), "little")  # zipfile does not compare this with what it found
    if listed not in (len(infos) & 0xFFFF, 0xFFFF) or min((info.header_offset for info in infos), default=0):
        raise BadItem("damaged, or zips were joined: its directory does not cover the whole file")
    for info in infos:
        _check_size(info.file_size)
        member = Member(posixpath.normpath(info.filename), info.file_size, partial(_load_zipped, archive, info))
        if stat.S_ISLNK(info.external_attr >> 16) and info.file_size < 4096:
            target = bytes(member.load().data).decode(errors="surrogateescape")
            member.link = posixpath.normpath(posixpath.join(posixpath.dirname(member.name), target))
        if not info.filename.endswith("/"):
            yield member


@contextmanager
def open_archive(place: str) -> Iterator[Archive]:
    with open_place(place) as file:
        try:
            head = file.peek(tar.BLOCK)[: tar.BLOCK]  # type: ignore[attr-defined]
            is_tar = head[257:262] == b"ustar"
            offset: Callable[[], int] = file.tell if file.seekable() else int
            if head.startswith((b"PK\3\4", b"PK\5\6")):
                yield Archive(_zip_members(file), True, offset)
            elif head.startswith(b"\x28\xb5\x2f\xfd"):
                raise BadItem("Zstandard is not supported. Give it as `pipe:zstd -dc FILE`, with allow_pipes")
            elif head[:3] in _DECOMPRESSORS and not is_tar:
                yield Archive(tar.members(_StreamBytes(_DECOMPRESSORS[head[:3]](file))), False, offset)
            elif is_url(place) or is_command(place) or not file.seekable():
                yield Archive(tar.members(_StreamBytes(file)), False, offset)
            else:
                source = _FileBytes(file.fileno())
                yield Archive(tar.members(source), True, lambda: source.offset)
        except _DAMAGE as error:
            raise BadItem(f"truncated or damaged: {error}") from None
