"""A matrix in a Kaldi archive: binary, compressed or text. kaldiio would also unpickle what it finds there."""

import struct
from collections.abc import Iterator

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob
from featstats_pl.sources.stores.tensors import Axis, as_frames, in_blocks

Range = tuple[int, int] | None  # both ends included, as in Kaldi
_ROW_SLACK = 3  # Kaldi lets a range run this far past the last row
_LONGEST_TEXT = 256 << 20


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


def _binary(blob: Blob) -> Array:
    kind = blob.read(0, 4).partition(b" ")[0]
    body = blob.part(len(kind) + 1)
    dtype = "<f4" if kind.startswith(b"F") else "<f8"
    if kind in (b"CM", b"CM2", b"CM3"):
        return _compressed(body, kind)
    if kind in (b"FM", b"DM"):
        return _values(body, 10, dtype, *struct.unpack_from("<xixi", body.data))
    if kind in (b"FV", b"DV"):
        return _values(body, 5, dtype, 1, *struct.unpack_from("<xi", body.data))
    raise BadItem("no matrix of real numbers starts at that offset")


def _text(blob: Blob) -> Array:
    size = 1 << 16
    while b"]" not in (text := blob.read(0, size)) and size < min(len(blob), _LONGEST_TEXT):
        size *= 4
    rows = [line.split() for line in text[text.index(b"[") + 1 : text.index(b"]")].splitlines()]
    return np.array([row for row in rows if row], np.float64, ndmin=2)


def load_matrix(archive: Blob, key: tuple[int, Range, Range]) -> Array:
    """`key` is (offset in bytes, rows, columns)."""
    offset, rows, columns = key
    blob = archive.part(offset)
    try:
        if blob.read(0, 2) == b"\0B":
            matrix = _binary(blob.part(2))
        elif blob.read(0, 16).lstrip().startswith(b"["):
            matrix = _text(blob)
        else:
            raise BadItem("no Kaldi matrix starts at that offset (pickles and other payloads are never loaded)")
    except (struct.error, ValueError):
        raise BadItem("truncated or damaged: the matrix is incomplete") from None
    if (rows and rows[1] >= len(matrix) + _ROW_SLACK) or (columns and columns[1] >= matrix.shape[1]):
        raise BadItem(f"the range lies outside its {len(matrix)} x {matrix.shape[1]} matrix")
    return matrix[tuple(slice(ends[0], ends[1] + 1) if ends else slice(None) for ends in (rows, columns))]


def read_matrix(archive: Blob, key: tuple[int, Range, Range], axis: Axis) -> Iterator[Array]:
    matrix = load_matrix(archive, key)
    if matrix.size:
        yield from in_blocks(as_frames(matrix, axis))
    archive.release()
