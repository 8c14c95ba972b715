"""A file of records that is only appended to. Each is the sizes of its head and body, and then both."""

import os
import struct
from typing import IO

_SIZES = struct.Struct("<II")


def frame(head: bytes, body: bytes) -> bytes:
    return _SIZES.pack(len(head), len(body)) + head + body


def read_frame(file: IO[bytes]) -> tuple[bytes, bytes] | None:
    """The next (head, body). None at the end, and where a crash has cut the file off."""
    sizes = file.read(_SIZES.size)
    if len(sizes) < _SIZES.size:
        return None
    head_size, body_size = _SIZES.unpack(sizes)
    if file.tell() + head_size + body_size > os.fstat(file.fileno()).st_size:
        return None
    return file.read(head_size), file.read(body_size)
