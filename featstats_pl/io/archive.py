"""Opening a tar or zip shard, wherever it lies and however it is compressed. Nothing is extracted to disk."""

import bz2
import gzip
import lzma
import os
import posixpath
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem
from featstats_pl.io import tar
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import is_command, open_place
from featstats_pl.io.remote import RemoteFile, is_url
from featstats_pl.io.stretches import local_version
from featstats_pl.io.tar import NOT_ZIPPED, Location, Member

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7z": lzma.open,
    b"BZh": bz2.open,
}
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile)
_COUNT_FROM_END = 12  # bytes from the count of a zip's members to its comment
_ZIP_HEADER = struct.Struct("<4s22xHH")  # the magic, and the sizes of the name and of the extras that follow
_ENDS_EARLY = "truncated: it ends inside a member"


@dataclass(frozen=True)
class Archive:
    members: Iterator[Member]
    random_access: bool  # whether a member can still be loaded after later ones were taken
    offset: Callable[[], int]  # bytes of the file read so far
    version: str | None = None  # differs if the file has changed when it is opened again


def _check_size(size: int) -> None:
    if size > limits.MEMBER_BYTES:
        raise BadItem(f"a member is over {limits.MEMBER_BYTES >> 30} GiB, or its header is damaged")


class _FileBytes:
    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name, self.offset, self.size = descriptor, name, 0, os.fstat(descriptor).st_size

    def read(self, size: int) -> bytes:
        self.offset += size
        return os.pread(self.descriptor, size, self.offset - size)

    def body(self, size: int) -> Callable[[], Blob]:
        _check_size(size)
        self.offset += size
        if self.offset > self.size:
            raise BadItem(_ENDS_EARLY)
        return partial(Blob.from_descriptor, self.descriptor, self.offset - size, size)

    def locate(self, size: int) -> Location:
        return Location(self.offset, size, size)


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

    def locate(self, size: int) -> None:
        return None


@contextmanager
def _naming_zip_damage() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, RuntimeError, ValueError, OSError, struct.error) as error:
        raise BadItem(f"damaged or encrypted in its zip ({error})") from None


def _load_zipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Blob:
    with _naming_zip_damage():
        return Blob(archive.read(member))


def load_at(file: IO[bytes], location: Location) -> Blob:
    """One member of a local tar or zip. ZipFile would first read the whole directory, which can take seconds."""
    if location.zip_method == NOT_ZIPPED:
        return Blob.from_descriptor(file.fileno(), location.offset, location.size)
    member = zipfile.ZipInfo("the member")
    _, member.file_size, member.compress_size, member.compress_type, member.CRC = location
    with _naming_zip_damage():
        file.seek(location.offset)
        magic, *sizes = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
        if magic != b"PK\3\4":
            raise zipfile.BadZipFile("its header is broken")
        file.seek(sum(sizes), os.SEEK_CUR)
        return Blob(zipfile.ZipExtFile(file, "r", member).read())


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
    kinds = set()
    for info in infos:
        _check_size(max(info.file_size, info.compress_size))
        if info.header_offset > archive.start_dir:
            raise BadItem("damaged: its directory points outside the file")
        # A damaged name could make audio pass for something else, so the first of each kind is held to its own header.
        if (kind := (posixpath.splitext(info.filename)[1], info.is_dir(), "._" in info.filename)) not in kinds:
            kinds.add(kind)
            with _naming_zip_damage(), suppress(RuntimeError):  # being encrypted matters only if it is read
                archive.open(info).close()
        member = Member(posixpath.normpath(info.filename), info.file_size, partial(_load_zipped, archive, info))
        member.location = Location(info.header_offset, info.file_size, info.compress_size, info.compress_type, info.CRC)
        if stat.S_ISLNK(info.external_attr >> 16) and info.file_size < 4096:
            target = bytes(member.load().data).decode(errors="surrogateescape")
            member.link = posixpath.normpath(posixpath.join(posixpath.dirname(member.name), target))
        if not info.filename.endswith("/"):
            yield member


def _version(file: IO[bytes]) -> str | None:
    if isinstance(remote := getattr(file, "raw", None), RemoteFile):
        return remote.version
    return local_version(file.fileno()) if file.seekable() else None


@contextmanager
def open_archive(place: str) -> Iterator[Archive]:
    with open_place(place) as file:
        try:
            head = file.peek(tar.BLOCK)[: tar.BLOCK]  # type: ignore[attr-defined]
            is_tar = head[257:262] == b"ustar"
            offset: Callable[[], int] = file.tell if file.seekable() else int
            version = _version(file)
            if head.startswith((b"PK\3\4", b"PK\5\6")):
                yield Archive(_zip_members(file), True, offset, version)
            elif head.startswith(b"\x28\xb5\x2f\xfd"):
                raise BadItem("Zstandard is not supported. Give it as `pipe:zstd -dc FILE`, with allow_pipes")
            elif head[:3] in _DECOMPRESSORS and not is_tar:
                yield Archive(tar.members(_StreamBytes(_DECOMPRESSORS[head[:3]](file))), False, offset, version)
            elif is_url(place) or is_command(place) or not file.seekable():
                yield Archive(tar.members(_StreamBytes(file)), False, offset, version)
            else:
                source = _FileBytes(file.fileno(), place)
                yield Archive(tar.members(source), True, lambda: source.offset, version)
        except _DAMAGE as error:
            raise BadItem(f"truncated or damaged: {error}") from None
