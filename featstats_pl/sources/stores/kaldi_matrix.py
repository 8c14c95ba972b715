"""A matrix or vector in a Kaldi archive: binary, compressed or text. kaldiio would also unpickle what it finds."""

import re
import struct
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob

Range = tuple[int, int] | None  # both ends included, as in Kaldi
_ROW_SLACK = 3  # Kaldi lets a range run this far past the last row
_LONGEST_TEXT = 256 << 20
_TEXT = re.compile(rb"\s{0,16}\[([^\]]*)\]|[-\d \t\r]*\n")  # a matrix, or a line of integers
_INTEGERS = re.compile(rb" *[-\d][-\d ]*")
_VALUE_BYTES = {b"FM": 4, b"FV": 4, b"DM": 8, b"DV": 8, b"CM": 1, b"CM2": 2, b"CM3": 1, b"IV": 5}


def _values(blob: Blob, offset: int, dtype: str, rows: int, columns: int) -> Array:
    if rows < 0 or columns < 0 or offset + rows * columns * np.dtype(dtype).itemsize > len(blob):
        raise BadItem(f"truncated or damaged: the archive ends inside its {rows} x {columns} matrix")
    return np.frombuffer(blob.data, dtype, rows * columns, offset).reshape(rows, columns)


def _compressed(blob: Blob, kind: bytes) -> Array:
    lowest, extent, rows, columns = struct.unpack_from("<ffii", blob.data)
    if kind != b"CM":
        dtype, top = ("<u2", 65535) if kind == b"CM2" else ("u1", 255)
        return np.asarray(lowest + _values(blob, 16, dtype, rows, columns).astype(np.float32) * (extent / top))
    # Each column has its quartiles, and a byte for each row that interpolates between them.
    quartiles = lowest + _values(blob, 16, "<u2", columns, 4) * (extent / 65535)
    codes = _values(blob, 16 + 8 * columns, "u1", columns, rows)
    shares = np.stack([np.interp(np.arange(256), (0, 64, 192, 255), corner) for corner in np.eye(4)])
    return np.take_along_axis((quartiles @ shares).astype(np.float32), codes, axis=1).T


def _header(blob: Blob) -> tuple[Any, ...]:
    """After the mark of binary data: (its kind, where its body starts, rows, columns)."""
    if blob.read(0, 1) == b"\4":  # integers, each after its size
        return b"IV", 5, *struct.unpack_from("<xi", blob.data), 1
    kind = blob.read(0, 4).partition(b" ")[0]
    start = len(kind) + 1
    if kind in (b"CM", b"CM2", b"CM3"):
        return kind, start, *struct.unpack_from("<8xii", blob.data, start)
    if kind in (b"FM", b"DM"):
        return kind, start + 10, *struct.unpack_from("<xixi", blob.data, start)
    if kind in (b"FV", b"DV"):
        return kind, start + 5, 1, *struct.unpack_from("<xi", blob.data, start)
    raise BadItem("no matrix of real numbers starts at that offset")


def _binary(blob: Blob) -> Array:
    kind, start, rows, columns = _header(blob)
    if kind.startswith(b"CM"):
        return _compressed(blob.part(start), kind)
    if kind != b"IV":
        return _values(blob, start, "<f4" if kind.startswith(b"F") else "<f8", rows, columns)
    cells = _values(blob, start, "u1", rows, 5)
    if (cells[:, 0] != 4).any():
        raise BadItem("damaged, or not a vector of 32-bit integers")
    return np.ascontiguousarray(cells[:, 1:]).view("<i4")


def _text(blob: Blob) -> Array:
    match = _TEXT.match(blob.data[:_LONGEST_TEXT])
    if not match:
        raise BadItem("no whole Kaldi matrix starts at that offset (pickles and other payloads are never loaded)")
    if match[1] is None or _INTEGERS.fullmatch(match[1]):  # kaldiio puts brackets round them
        return np.array((match[1] or match[0]).split(), np.int64)[:, None]
    rows = [line.split() for line in match[1].splitlines()]
    return np.array([row for row in rows if row], np.float64, ndmin=2)


def stored_size(blob: Blob) -> int | None:
    """The bytes of the matrix that `blob` starts with, without loading it. None if it starts with none."""
    if blob.read(0, 2) != b"\0B":
        match = _TEXT.match(blob.data[:_LONGEST_TEXT])
        return match.end() if match else None
    try:
        kind, start, rows, columns = _header(blob.part(2))
    except (BadItem, struct.error):
        return None
    scales = {b"CM": 16 + 8 * columns, b"CM2": 16, b"CM3": 16}.get(kind, 0)
    return None if min(rows, columns) < 0 else 2 + start + scales + rows * columns * _VALUE_BYTES[kind]


def load_matrix(archive: Blob, key: tuple[int, Range, Range]) -> Array:
    """`key` is (offset in bytes, rows, columns)."""
    offset, rows, columns = key
    blob = archive.part(offset)
    try:
        matrix = _binary(blob.part(2)) if blob.read(0, 2) == b"\0B" else _text(blob)
    except (struct.error, ValueError, OverflowError):
        raise BadItem("truncated or damaged: the matrix is incomplete") from None
    if (rows and rows[1] >= len(matrix) + _ROW_SLACK) or (columns and columns[1] >= matrix.shape[1]):
        raise BadItem(f"the range lies outside its {len(matrix)} x {matrix.shape[1]} matrix")
    if not matrix.size:
        return np.empty((0, 1), matrix.dtype)
    return matrix[tuple(slice(ends[0], ends[1] + 1) if ends else slice(None) for ends in (rows, columns))]
