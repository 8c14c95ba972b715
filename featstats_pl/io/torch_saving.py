"""Writing what `torch.load` reads as tensors, without torch, which is slow to import and varies its bytes."""

import io
import pickle
import pickletools
import struct
import zipfile
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Float32

_ALIGNMENT = 64  # of each member's bytes, as torch has it for `mmap=True`
_HEADER_BYTES = 34  # before them: a zip header, and that of the field which pads it


def _plain(value: object) -> bytes:
    """Its opcodes, without the pickle's start and end."""
    return pickletools.optimize(pickle.dumps(value, protocol=2))[2:-1]


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*elements: bytes) -> bytes:
    return pickle.MARK + b"".join(elements) + pickle.TUPLE


def _tensor(vector: Float32, key: str) -> bytes:
    storage = _tuple(_plain("storage"), _named("torch", "FloatStorage"), *map(_plain, (key, "cpu", len(vector))))
    offset, shape, strides, needs_grad = map(_plain, (0, (len(vector),), (1,), False))
    hooks = _named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage + pickle.BINPERSID, offset, shape, strides, needs_grad, hooks)
    return _named("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _pickled(value: Any, storages: list[bytes]) -> bytes:
    """By hand, since `pickle` would import each name that it writes."""
    if isinstance(value, dict):
        items = (_plain(key) + _pickled(one, storages) + pickle.SETITEM for key, one in value.items())
        return pickle.EMPTY_DICT + b"".join(items)
    if type(value) is int:
        return _plain(value)
    if not (isinstance(value, np.ndarray) and value.dtype == np.float32 and value.ndim == 1):
        raise TypeError(f"{value!r:.80} is not a float32 vector, an integer or a dict")
    storages.append(value.astype("<f4").tobytes())
    return _tensor(value, str(len(storages) - 1))


def torch_saved(value: Float32 | dict[str, Any]) -> bytes:
    """The file for a float32 vector, or for dicts of those and of integers."""
    storages: list[bytes] = []
    members = {"data.pkl": pickle.PROTO + b"\2" + _pickled(value, storages) + pickle.STOP, "byteorder": b"little"}
    members |= {f"data/{number}": storage for number, storage in enumerate(storages)}
    members["version"] = b"3\n"
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            info = zipfile.ZipInfo(f"archive/{name}")  # dated 1980, so the bytes do not depend on the time
            padding = -(file.tell() + _HEADER_BYTES + len(info.filename)) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            archive.writestr(info, content)
    return file.getvalue()
