"""Lhotse's feature stores, by its own names for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from featstats_pl.arrays import Array
from featstats_pl.audio.blob import Blob
from featstats_pl.errors import BadItem, NothingToCount, Unreadable
from featstats_pl.imports import optional
from featstats_pl.sources.fetch import fetch
from featstats_pl.sources.tensors import Npy, as_frames, open_npy
from featstats_pl.streams import joined

_CHUNKY_FRAMES = 500


def _decompress(data: bytes) -> Array:
    frames: Array = optional("lilcom", "A lilcom store").decompress(data)
    return frames


def _open_hdf5(path: str) -> Any:
    try:
        return optional("h5py", "An HDF5 store").File(path, "r")
    except FileNotFoundError as error:
        raise Unreadable("cannot be read: No such file or directory", path) from error
    except OSError as error:
        raise BadItem(f"truncated, damaged or not an HDF5 file ({error})") from None


def _from_chunks(chunks: Any, size: int, read: Callable[[Any], bytes], first: int, stop: int) -> Array:
    skipped = first // size
    frames = joined(_decompress(read(chunk)) for chunk in chunks[skipped : -(-stop // size)])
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


def _npy_rows(file: Npy, key: str, first: int, stop: int) -> Array:
    if file.axes > 2:
        raise BadItem("its features have several channels; split the cut with to_mono()")
    return file.frames[first:stop]


@dataclass(frozen=True)
class LhotseStore:
    open: Callable[[str], Any]
    rows: Callable[[Any, str, int, int], Array]
    is_folder: bool = False  # of one file for each key

    def read_cut(self, file: Any, span: tuple[str, int, int]) -> Iterator[Array]:
        """`span` is (storage key, first row, rows)."""
        key, first, count = span
        try:
            frames = np.asarray(self.rows(file, key, first, first + count))
        except KeyError:
            raise BadItem(f"the store has no key '{key}'") from None
        except (OSError, ValueError, TypeError, RuntimeError, AttributeError) as error:
            raise BadItem(f"its stored features are damaged ({error})") from None
        if len(frames) < count - 1:
            raise BadItem(
                f"the cut spans {count:,} frames from frame {first:,}, and the store has {len(frames):,} there"
            )
        if not len(frames):
            raise NothingToCount("too short for one frame")
        frames = as_frames(frames[:, None] if frames.ndim == 1 else frames)
        # Lhotse repeats the last frame where rounding asks for one more than is stored.
        yield np.concatenate([frames, frames[-1:]]) if len(frames) == count - 1 else frames


LHOTSE_STORES = {
    "numpy_files": LhotseStore(open_npy, _npy_rows, is_folder=True),
    "lilcom_files": LhotseStore(fetch, lambda file, _, a, b: _decompress(bytes(file.data))[a:b], is_folder=True),
    "lilcom_chunky": LhotseStore(fetch, _chunky_rows),
    "numpy_hdf5": LhotseStore(_open_hdf5, lambda file, key, a, b: file[key][a:b]),
    "lilcom_hdf5": LhotseStore(_open_hdf5, lambda file, key, a, b: _decompress(file[key][()].tobytes())[a:b]),
    "chunked_lilcom_hdf5": LhotseStore(_open_hdf5, _chunked_hdf5_rows),
}
