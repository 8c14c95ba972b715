"""Stored tensors: .npy and .safetensors. One of shape [..., D] is one utterance."""

import io
import math
from collections.abc import Iterator
from functools import lru_cache
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import orjson

from featstats_pl import limits
from featstats_pl.arrays import Array
from featstats_pl.audio.blob import Blob
from featstats_pl.errors import BadItem, first_few
from featstats_pl.sources.fetch import fetch

BLOCK_VALUES = 1 << 20
_LONGEST_HEADER = 100 << 20  # the format's own limit
_SAFETENSORS_TYPES = {
    "BF16": "<f2",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)},
}


def block_frames(width: int) -> int:
    if not 0 < width <= limits.FEATURE_WIDTH:
        raise BadItem(
            f"its frames are {width:,} wide; the last axis must be the features, 1 to {limits.FEATURE_WIDTH:,}"
        )
    return BLOCK_VALUES // width


def as_frames(tensor: Array) -> Array:
    """[..., D] to [frames, D]. A vector is one frame, unless it holds integers: those are one code for each frame."""
    if tensor.dtype.kind not in "fiub" or tensor.ndim == 0:
        raise BadItem(f"it holds {tensor.dtype} of shape {list(tensor.shape)}, not frames of real numbers")
    width = 1 if tensor.ndim == 1 and tensor.dtype.kind != "f" else tensor.shape[-1]
    block_frames(width)
    return tensor.reshape(-1, width)


class Npy(NamedTuple):
    frames: Array
    blob: Blob
    axes: int  # before flattening


@lru_cache(maxsize=4096)  # NumPy's parser takes as long as summing a short utterance
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, Any]:
    file = io.BytesIO(header)
    version = np.lib.format.read_magic(file)
    return (np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0)(file)


def open_npy(path: str) -> Npy:
    blob = fetch(path)
    digits = 2 if blob.read(6, 1) == b"\x01" else 4
    start = 8 + digits + int.from_bytes(blob.read(8, digits), "little")
    try:
        shape, fortran_order, dtype = _npy_header(blob.read(0, min(start, 1 << 16)))
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError):
        raise BadItem("not a .npy file, or its header is damaged") from None
    if dtype.hasobject:
        raise BadItem("it holds pickled objects, which are never loaded. Save a plain array")
    size = math.prod(shape) * dtype.itemsize
    if size != len(blob) - start or min(shape, default=0) < 0 or not dtype.itemsize:
        raise BadItem(
            f"truncated or damaged: shape {list(shape)} takes {size:,} bytes, and {len(blob) - start:,} are there"
        )
    tensor = np.frombuffer(blob.data, dtype, offset=start).reshape(shape, order="F" if fortran_order else "C")
    return Npy(as_frames(tensor), blob, tensor.ndim)


def read_npy(file: Npy, rows: tuple[int, int] | None) -> Iterator[Array]:
    """All rows, or [first, stop) of a dump shard."""
    frames = file.frames if rows is None else file.frames[rows[0] : rows[1]]
    step = block_frames(frames.shape[1])
    for start in range(0, len(frames), step):
        yield frames[start : start + step]
        file.blob.release()


def _safetensors_header(blob: Blob) -> tuple[dict[str, Any], int]:
    """(the tensors by name, where their data starts). The library takes longer to open a file than we to sum it."""
    start = 8 + int.from_bytes(blob.read(0, 8), "little")
    header = orjson.loads(blob.read(8, min(start - 8, _LONGEST_HEADER)))
    header.pop("__metadata__", None)
    end = 0
    for first, stop in sorted(tensor["data_offsets"] for tensor in header.values()):
        end = stop if first == end else -1
    if start + end != len(blob):
        raise ValueError("its tensors do not cover the file")
    return header, start


def read_safetensors(blob: Blob, key: str) -> Iterator[Array]:
    try:
        header, start = _safetensors_header(blob)
        if key not in header:
            raise BadItem(f"it has no tensor '{key}'. Set the source's key to one of: {first_few(header, 20)}")
        kind, shape, (first, stop) = (header[key][name] for name in ("dtype", "shape", "data_offsets"))
        if kind not in _SAFETENSORS_TYPES:
            raise BadItem(f"its tensor is of type {kind}, not one of {', '.join(_SAFETENSORS_TYPES)}")
        values = np.frombuffer(blob.data[start + first : start + stop], _SAFETENSORS_TYPES[kind])
        if values.size != math.prod(shape):
            raise ValueError("the shape does not fit the data")
        frames = as_frames(values.reshape(shape))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadItem(f"truncated, damaged or not a safetensors file ({error})") from None
    for block in read_npy(Npy(frames, blob, len(shape)), None):
        # NumPy has no bfloat16, which is the upper half of a float32.
        yield (block.view("<u2").astype("<u4") << 16).view("<f4") if kind == "BF16" else block
