"""The bytes of one file or archive member, with random access and bounded memory."""

import io
import mmap
import os
import stat
from typing import Any

import xxhash

from featstats_pl.base.errors import Unreadable
from featstats_pl.io.mappings import has_shrunk, map_file

READ_WHOLE_BYTES = 8 << 20
_SHRANK = "it shrank while it was being read"


class Blob:
    """Small ones are read at once; large ones are mapped, and `release` gives their pages back."""

    piped = False  # the whole output of a command that succeeded

    def __init__(self, data: bytes | bytearray | memoryview, mapping: mmap.mmap | None = None) -> None:
        self.data = memoryview(data)
        self._mapping = mapping

    @classmethod
    def from_path(cls, path: str) -> "Blob":
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                status = os.fstat(descriptor)
                if stat.S_ISFIFO(status.st_mode):
                    with open(descriptor, "rb", closefd=False) as pipe:
                        return cls(pipe.read())
                return cls.from_descriptor(descriptor, 0, status.st_size)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise Unreadable.from_os_error(error, path) from None

    @classmethod
    def from_descriptor(cls, descriptor: int, offset: int, size: int) -> "Blob":
        if size > READ_WHOLE_BYTES:
            margin = offset % mmap.ALLOCATIONGRANULARITY
            try:
                mapping = map_file(descriptor, offset - margin, margin + size)
                return cls(memoryview(mapping)[margin:], mapping)
            except (OSError, ValueError):
                pass  # some network file systems cannot map
        data = b""
        while len(data) < size:
            try:
                more = os.pread(descriptor, size - len(data), offset + len(data))
            except OSError as error:
                raise Unreadable(f"cannot be read: {error.strerror}") from None
            if not more:
                raise Unreadable(_SHRANK)
            data += more
        return cls(data)

    def __len__(self) -> int:
        return len(self.data)

    def _check_size(self) -> None:
        if self._mapping is not None and has_shrunk(self._mapping):
            raise Unreadable(_SHRANK)

    def read(self, offset: int, size: int) -> bytes:
        self._check_size()
        return bytes(self.data[offset : offset + size])

    def part(self, start: int, stop: int | None = None) -> "Blob":
        self._check_size()
        return Blob(self.data[start:stop], self._mapping)

    def release(self) -> None:
        """Drop the pages read so far from this process's memory. They come back if they are read again."""
        if self._mapping is not None:
            self._check_size()
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def digest(self) -> bytes:
        hasher = xxhash.xxh3_128()
        for start in range(0, len(self.data), READ_WHOLE_BYTES):
            hasher.update(self.data[start : start + READ_WHOLE_BYTES])
            self.release()
        return hasher.digest()

    def file(self) -> "BlobFile":
        return BlobFile(self.data, self._mapping)


class BlobFile(io.RawIOBase):
    """For libraries that want a file. It has no name, so they go by the content and not by a suffix."""

    def __init__(self, data: memoryview, mapping: mmap.mmap | None = None) -> None:
        self._data, self._mapping, self._position = data, mapping, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._mapping is not None and has_shrunk(self._mapping):
            return 0  # the caller is C code, which cannot take an exception, and will report a truncated file
        piece = self._data[self._position : self._position + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
