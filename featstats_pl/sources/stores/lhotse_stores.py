"""Lhotse's feature stores, by its own names for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, NothingToCount
from featstats_pl.base.streams import joined
from featstats_pl.io.blob import Blob
from featstats_pl.sources.stores.array_files import decompress, open_hdf5
from featstats_pl.sources.stores.kaldi_matrix import load_matrix
from featstats_pl.sources.stores.members import File
from featstats_pl.sources.stores.tensors import NPY_MAGIC, as_frames, load_npy

_CHUNKY_FRAMES = 500
Span = tuple[str, int, int]  # (storage key, first frame, frames)
CustomSpan = tuple[str, int, int, int | None, int]  # then (the axis of time if it has one, the first axis's length)


def _from_chunks(chunks: Any, size: int, read: Callable[[Any], bytes], first: int, stop: int) -> Array:
    skipped = first // size
    frames = joined(decompress(read(chunk)) for chunk in chunks[skipped : -(-stop // size)])
    return frames[first - skipped * size : stop - skipped * size]


def _chunky_rows(file: Blob, key: str, first: int, stop: int) -> Array:
    """`key` is the first chunk's offset, then each chunk's size, in bytes."""
    chunks = list(pairwise(accumulate(map(int, key.split(",")))))
    if chunks and chunks[-1][1] > len(file):
        raise BadItem("truncated: the store ends inside this cut's features")
    frames = _from_chunks(chunks, _CHUNKY_FRAMES, lambda ends: file.read(ends[0], ends[1] - ends[0]), first, stop)
    file.release()
    return frames


def _chunked_hdf5_rows(file: Any, key: str, first: int, stop: int) -> Array:
    return _from_chunks(file[key], int(file["__LHOTSE_INTERNAL_CHUNK_SIZE__"][()]), np.ndarray.tobytes, first, stop)


def _rows_of_file(file: Blob, key: str, first: int, stop: int) -> Array:
    return (load_npy(file) if file.read(0, 6) == NPY_MAGIC else decompress(bytes(file.data)))[first:stop]


@dataclass(frozen=True)
class LhotseStore:
    open: Callable[[File], Any]
    rows: Callable[[Any, str, int, int], Array]
    is_folder: bool = False  # of one file for each key

    def _rows(self, file: Any, key: str, first: int, count: int) -> Array:
        try:
            return np.asarray(self.rows(file, key, first, first + count))
        except KeyError:
            raise BadItem(f"the store has no key '{key}'") from None
        except (OSError, ValueError, TypeError, IndexError, RuntimeError, AttributeError) as error:
            raise BadItem(f"its stored features are damaged ({error})") from None

    def _custom_frames(self, file: Any, span: CustomSpan) -> Array:
        key, first, count, time_axis, rows = span
        if time_axis is None:
            return as_frames(self._rows(file, key, 0, rows))
        if time_axis == 0:
            frames = self._rows(file, key, first, count)
        elif (whole := self._rows(file, key, 0, rows)).ndim > time_axis:
            frames = np.moveaxis(whole, time_axis, 0)[first : first + count]
        else:
            raise BadItem(f"its shape is {list(whole.shape)}, which has no temporal_dim {time_axis}")
        _check_length(frames, first, count, slack=0)
        return as_frames(frames[:, None] if frames.ndim == 1 else frames)

    def read_cut(self, file: Any, span: Span | CustomSpan | None) -> Iterator[Array]:
        """Without a span, all of the file."""
        if span is not None and len(span) == 5:
            yield self._custom_frames(file, span)
            return
        key, first, count = span or ("", 0, 1 << 62)
        frames = self._rows(file, key, first, count)
        if frames.ndim > 2:
            raise BadItem("its features have several channels; split the cut with to_mono()")
        _check_length(frames, first, count if span else 0, slack=1)
        frames = as_frames(frames[:, None] if frames.ndim == 1 else frames)
        # Lhotse repeats the last frame where rounding asks for one more than is stored.
        yield np.concatenate([frames, frames[-1:]]) if len(frames) == count - 1 else frames


def _check_length(frames: Array, first: int, count: int, slack: int) -> None:
    if len(frames) < count - slack:
        raise BadItem(f"the cut spans {count:,} frames from frame {first:,}, and the store has {len(frames):,} there")
    if not len(frames):
        raise NothingToCount("too short for one frame")


_FILES = LhotseStore(File.blob, _rows_of_file, is_folder=True)
LHOTSE_STORES = {
    "numpy_files": LhotseStore(File.blob, lambda file, _, a, b: load_npy(file)[a:b], is_folder=True),
    "lilcom_files": _FILES,
    "lilcom_url": _FILES,
    "shar": _FILES,
    "kaldiio": LhotseStore(File.blob, lambda file, offset, a, b: load_matrix(file, (int(offset), None, None))[a:b]),
    "lilcom_chunky": LhotseStore(File.blob, _chunky_rows),
    "numpy_hdf5": LhotseStore(open_hdf5, lambda file, key, a, b: file[key][a:b]),
    "lilcom_hdf5": LhotseStore(open_hdf5, lambda file, key, a, b: decompress(file[key][()].tobytes())[a:b]),
    "chunked_lilcom_hdf5": LhotseStore(open_hdf5, _chunked_hdf5_rows),
}
