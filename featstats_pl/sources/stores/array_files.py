"""Files of stored arrays, told apart by their first bytes: npy, npz, torch, safetensors, HDF5 and lilcom."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors

from featstats_pl.base import limits
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, Unreadable, first_few
from featstats_pl.base.imports import optional
from featstats_pl.config.source import Columns
from featstats_pl.io.blob import Blob
from featstats_pl.io.remote import is_url
from featstats_pl.io.torch_files import load_tensors
from featstats_pl.sources.addresses import needs_front_end
from featstats_pl.sources.entry import DEFAULT_KEY
from featstats_pl.sources.stores.members import File
from featstats_pl.sources.stores.padding import padding_names
from featstats_pl.sources.stores.tensors import NPY_MAGIC, StoredArray, load_npy
from featstats_pl.sources.suffixes import DATA_SUFFIXES

_AUDIO_MAGIC = (b"RIFF", b"fLaC", b"OggS", b"NIST", b"ID3")
_SAFETENSORS_TYPES = {
    "BF16": "<f2",
    "BOOL": "?",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)},
}
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OSError, RuntimeError, EOFError, OverflowError)
_DEEPEST = 8  # levels of a saved dict


@dataclass(frozen=True)
class Arrays:
    """An open file. One that holds a single bare array names it ''."""

    format: str
    names: Callable[[], list[str]]
    load: Callable[[str], Array | None]  # None if there is no such array
    blob: Blob | None = None  # what its arrays are mapped from
    is_bfloat16: Callable[[str], bool] = lambda _: False  # NumPy has none, so it is loaded as float16
    close: Callable[[], None] = lambda: None

    def _load(self, name: str) -> Array | None:
        with _naming_damage(self.format):
            return self.load(name)

    def data_names(self, columns: Columns | None) -> list[str]:
        """Without those that say where another array's padding is."""
        with _naming_damage(self.format):
            names = self.names()
        of_padding = padding_names(columns)
        return [name for name in names if name.rpartition("/")[2] not in of_padding] or names

    def choose(self, key: str | None, columns: Columns | None) -> StoredArray:
        """Without a key: the default one, or else the only array."""
        name = key or DEFAULT_KEY
        tensor = self._load(name)
        names = self.data_names(columns) if tensor is None else []
        if not key and len(names) == 1:
            name = names[0]
            tensor = self._load(name)
        if tensor is None:
            has = f"has no tensor '{key}'" if key else f"holds {len(names)} tensors"
            choices = f"Set the source's key to one of: {first_few(names, 20)}, or to '*' if each is an utterance"
            raise BadItem(f"it {has}. {choices if any(names) else 'It names none'}")
        group = name[: name.rfind("/") + 1]

        def beside(other: str) -> Array | None:
            return None if group + other == name else self._load(group + other)

        return StoredArray(tensor, self.blob, self.is_bfloat16(name), beside=beside)


@contextmanager
def _naming_damage(format: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise _damaged(format, error) from None


def _damaged(format: str, error: Exception) -> BadItem:
    return BadItem(f"truncated, damaged or not {format} file ({error})")


def _held(format: str, arrays: dict[str, Array], blob: Blob | None = None) -> Arrays:
    return Arrays(format, lambda: list(arrays), arrays.get, blob)


def _check_size(size: int) -> None:
    if size > limits.MEMBER_BYTES:
        raise BadItem(f"its array is over {limits.MEMBER_BYTES >> 30} GiB. Store long ones as .npy")


def decompress(data: bytes) -> Array:
    frames: Array = optional("lilcom", "A lilcom store").decompress(data)
    return frames


def open_safetensors(blob: Blob) -> Arrays:
    """From bytes, since it may be an archive's member. `safetensors.numpy` cannot load bfloat16."""
    _check_size(len(blob))
    deserialize: Callable[[bytes], Any] = safetensors.deserialize  # it has no annotations
    try:
        tensors = dict(deserialize(blob.read(0, len(blob))))
    except safetensors.SafetensorError as error:
        raise _damaged("a safetensors", error) from None
    blob.release()

    def load(name: str) -> Array | None:
        if name not in tensors:
            return None
        tensor = tensors[name]
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise BadItem(f"its tensor is of type {tensor['dtype']}, not one of {', '.join(_SAFETENSORS_TYPES)}")
        return np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]]).reshape(tensor["shape"])

    # The library gives them in another order each time.
    return Arrays(
        "a safetensors", lambda: sorted(tensors), load, is_bfloat16=lambda name: tensors[name]["dtype"] == "BF16"
    )


def _open_npz(archive: zipfile.ZipFile) -> Arrays:
    members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}

    def load(name: str) -> Array | None:
        if name not in members:
            return None
        _check_size(members[name].file_size)
        return load_npy(Blob(archive.read(members[name])))

    return Arrays("an .npz", lambda: list(members), load)


def _as_array(value: Any) -> Array | None:
    """Of a number, or of a list that holds numbers in rows of one length."""
    inner = value
    for _ in range(_DEEPEST):
        inner = inner[0] if isinstance(inner, list | tuple) and inner else inner
    if not isinstance(inner, int | float):
        return None
    size, row = 8, value
    while isinstance(row, list | tuple):  # a pickle can repeat one row any number of times
        size, row = size * len(row), row[0]
    _check_size(size)
    with suppress(ValueError, TypeError, RuntimeError, OverflowError):
        array = np.array(value)
        return array if array.dtype.kind in "fib" else None
    return None


def _open_torch(blob: Blob) -> Arrays:
    """Tensors inside dicts and lists are named as in `outputs/0/mel`. Lists of numbers count where there is none."""
    try:
        level = [("", load_tensors(bytes(blob.data)))]
    except ValueError as error:
        raise BadItem(str(error)) from None
    tensors: dict[str, Array] = {}
    numbers: dict[str, Array] = {}
    visited: set[int] = set()
    for _ in range(_DEEPEST):
        deeper: list[tuple[str, Any]] = []
        for name, value in level:
            if isinstance(value, np.ndarray):
                tensors[name[1:]] = value
            elif (array := _as_array(value)) is not None:
                numbers[name[1:]] = array
            elif isinstance(value, dict | list | tuple) and id(value) not in visited:
                visited.add(id(value))
                elements = value.items() if isinstance(value, dict) else enumerate(value)
                deeper += ((f"{name}/{key}", element) for key, element in elements)
        level = deeper

    def load(name: str) -> Array | None:
        if (tensor := tensors.get(name)) is None:
            return numbers.get(name)
        _check_size(tensor.nbytes)  # an expanded one is larger than its file
        return tensor.astype(np.float32) if tensor.dtype == np.float16 else tensor

    return Arrays("a torch", lambda: list(tensors) or [name for name in numbers if numbers[name].ndim], load)


def open_hdf5(file: File) -> Any:
    path = file.entry.path
    h5py = optional("h5py", "An HDF5 store")
    place = file.blob().file() if file.entry.member or file.entry.held or is_url(path) else path
    try:
        return h5py.File(place, "r")
    except (FileNotFoundError, PermissionError) as error:
        raise Unreadable.from_os_error(type(error)(error.errno, os.strerror(error.errno or 0)), path) from None
    except _DAMAGE as error:
        raise _damaged("an HDF5", error) from None


def _hdf5_arrays(opened: Any) -> Arrays:
    def names() -> list[str]:
        found: list[str] = []
        opened.visititems(lambda name, node: found.append(name) if hasattr(node, "dtype") else None)
        return found

    def load(name: str) -> Array | None:
        if name not in opened or not hasattr(dataset := opened[name], "dtype"):
            return None
        _check_size(dataset.size * dataset.dtype.itemsize)
        return np.asarray(dataset[()])

    return Arrays("an HDF5", names, load, close=opened.close)


def open_arrays(file: File) -> Arrays:
    if not (file.entry.member or file.entry.held) and file.entry.path.lower().endswith(DATA_SUFFIXES["hdf5"]):
        return _hdf5_arrays(open_hdf5(file))  # which reads only the array that is asked for
    head = (blob := file.blob()).read(0, 9)
    if head.startswith(NPY_MAGIC):
        return _held("a .npy", {"": load_npy(blob)}, blob)
    if head[8:] == b"{":
        return open_safetensors(blob)
    if head.startswith(b"\x89HDF"):
        return _hdf5_arrays(open_hdf5(file))
    if head.startswith(_AUDIO_MAGIC):
        raise needs_front_end("it")
    try:
        if head.startswith(b"L"):
            return _held("a lilcom", {"": decompress(bytes(blob.data))})
        if head.startswith(b"PK"):
            archive = zipfile.ZipFile(blob.file())
            if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                return _open_npz(archive)
    except (*_DAMAGE, zipfile.BadZipFile) as error:
        raise _damaged("an array", error) from None
    if head.startswith((b"PK", b"\x80")):
        return _open_torch(blob)
    raise BadItem("it is empty or damaged, or is not a file of arrays")
