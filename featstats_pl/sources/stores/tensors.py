"""A stored array as frames, and the .npy format."""

import io
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from tokenize import TokenError
from typing import Any, Literal, NamedTuple

import numpy as np

from featstats_pl.base import limits
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob

Axis = int | Literal["none"]
BLOCK_VALUES = 1 << 20
NPY_MAGIC = b"\x93NUMPY"


def _check_width(width: int) -> None:
    if not 0 < width <= limits.FEATURE_WIDTH:
        raise BadItem(
            f"its frames are {width:,} wide, and must be 1 to {limits.FEATURE_WIDTH:,}. "
            "The source's feature_axis says which axis holds the features"
        )


def as_frames(tensor: Array, axis: Axis = -1) -> Array:
    """To [frames, D]. By default a vector is one frame, unless it holds integers: those are a code for each frame."""
    if tensor.dtype.kind not in "fiub" or tensor.ndim == 0:
        raise BadItem(f"it holds {tensor.dtype} of shape {list(tensor.shape)}, not frames of real numbers")
    if axis == "none" or (axis == -1 and tensor.ndim == 1 and tensor.dtype.kind != "f"):
        return tensor.reshape(-1, 1)
    if not -tensor.ndim <= axis < tensor.ndim:
        raise BadItem(f"its shape is {list(tensor.shape)}, which has no axis {axis} for feature_axis")
    _check_width(tensor.shape[axis])
    return (tensor if axis == -1 else np.moveaxis(tensor, axis, -1)).reshape(-1, tensor.shape[axis])


def in_blocks(frames: Array, blob: Blob | None = None) -> Iterator[Array]:
    """`blob` is the file that they are mapped from."""
    step = BLOCK_VALUES // frames.shape[1]
    for start in range(0, len(frames), step):
        yield frames[start : start + step]
        if blob is not None:
            blob.release()


class StoredArray(NamedTuple):
    values: Array
    blob: Blob | None = None  # what they are mapped from
    is_bfloat16: bool = False  # NumPy has none, so it is loaded as float16
    is_frames: bool = False  # already [frames, D]
    beside: Callable[[str], Any] = lambda _: None  # the other arrays of its file, by name

    def blocks(self, axis: Axis, real_frames: Callable[[tuple[int, ...]], Array | None]) -> Iterator[Array]:
        """Each [frames, D]. `real_frames` gets the shape without the features, and may give a mask over the frames."""
        frames = self.values
        if not self.is_frames:
            frames = as_frames(self.values, axis)
            shape = list(self.values.shape)
            if frames.size != len(frames):
                del shape[int(axis)]
            mask = real_frames(tuple(shape))
            frames = frames if mask is None else frames[mask]
        blocks = in_blocks(frames, self.blob)
        if self.is_bfloat16:  # the upper half of a float32
            return ((block.view("<u2").astype("<u4") << 16).view("<f4") for block in blocks)
        return blocks


@lru_cache(maxsize=4096)  # NumPy's parser takes as long as summing a short utterance
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, Any]:
    file = io.BytesIO(header)
    version = np.lib.format.read_magic(file)
    return (np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0)(file)


def load_npy(blob: Blob) -> Array:
    digits = 2 if blob.read(6, 1) == b"\x01" else 4
    start = 8 + digits + int.from_bytes(blob.read(8, digits), "little")
    try:
        shape, fortran_order, dtype = _npy_header(blob.read(0, min(start, 1 << 16)))
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError):
        raise BadItem("not a .npy file, or its header is damaged") from None
    if dtype.hasobject:
        raise BadItem("it holds pickled objects, which are never loaded. Save a plain array")
    if dtype.kind not in "fiub":
        raise BadItem(f"it holds {dtype!s:.80}, not real numbers")
    size = math.prod(shape) * dtype.itemsize
    if size != len(blob) - start or min(shape, default=0) < 0:
        raise BadItem(
            f"truncated or damaged: shape {list(shape)} takes {size:,} bytes, and {len(blob) - start:,} are there"
        )
    try:
        return np.frombuffer(blob.data[start:], dtype).reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, TypeError, OverflowError):
        raise BadItem(f"damaged: no array can have the shape {list(shape)!s:.80}") from None
