"""Reading what `torch.save` wrote, without torch, and without running pickled code.

`torch.load(weights_only=True)` refuses pickle protocols 4 and 5, and can be made to run code before torch 2.6. Here a
pickle can name nothing but the few builders in `_Unpickler.find_class`.
"""

import io
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from featstats_pl.base import limits
from featstats_pl.base.arrays import Array

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_NUMPY_TYPES = {*_STORAGE_TYPES.values(), "uint16", "uint32", "uint64"} - {"bfloat16"}
_FLOAT8 = re.compile(r"float8_e\dm\d[a-z]*")


def _type_of_bits(name: str) -> "np.dtype[Any]":
    """That holds a value of this type as it is stored."""
    if name in _NUMPY_TYPES:
        return np.dtype(name)
    if name == "bfloat16" or _FLOAT8.fullmatch(name):
        return np.dtype(np.uint16 if name == "bfloat16" else np.uint8)
    raise ValueError(f"it holds a tensor of type {name!a:.40}")


def _as_float32(bits: Array, name: str) -> Any:
    if name == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    import torch  # takes seconds, and only the rare 8-bit types need it

    return torch.from_numpy(bits).view(getattr(torch, name)).float().numpy()


class _UnsafePickle(ValueError):
    """The file may be sound, but it holds something other than data."""


def _tensor(storage: Array, offset: int, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None) -> Any:
    if flags:
        raise _UnsafePickle("it holds a lazily negated or conjugated tensor")
    if 0 in shape:  # its offset may lie anywhere
        return np.empty(shape, storage.dtype)
    last = offset + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    if min((offset, *shape, *strides)) < 0 or last >= storage.size:
        raise ValueError("a tensor lies outside its storage")
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * size, [step * size for step in strides])


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how protocol 2 stores bytes
}


class _Unpickler(pickle.Unpickler):
    """Makes each storage empty. The caller fills them, since the old format keeps their bytes after the pickle."""

    def __init__(self, file: IO[bytes], most_bytes: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Array] = {}
        self._bytes_left = most_bytes
        self._to_widen: dict[tuple[int, str], tuple[Array, Array]] = {}  # by storage and type: (bits, float32)

    def find_class(self, module: str, name: str) -> Any:
        if builder := _BUILDERS.get(f"{module.replace('__builtin__', 'builtins')}.{name}"):
            return lambda *arguments: builder(*arguments)  # a pickle can set attributes on what it is given
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):
            return lambda storage, *rest: _tensor(self._typed(storage, rest[5]), *rest[:5], *rest[6:])
        is_type = name in _STORAGE_TYPES or name in _NUMPY_TYPES or name == "bfloat16" or _FLOAT8.fullmatch(name)
        if is_type and module in ("torch", "torch.storage", "torch.cuda"):
            return _STORAGE_TYPES.get(name, name)  # as text, since a pickle could change a NumPy dtype
        shown = f"{module}.{name}"[:100]
        raise _UnsafePickle(f"it holds a pickled {shown!a}; only tensors, numbers, text and containers are loaded")

    def persistent_load(self, identity: Any) -> Array:
        _, name, key, _, count, *view = identity
        if any(view):
            raise _UnsafePickle("it was saved by a torch before 0.4")
        if key not in self.storages:
            self._bytes_left -= count * _type_of_bits(name).itemsize
            if self._bytes_left < 0:
                raise ValueError("its tensors are larger than the file")
            self.storages[key] = np.empty(count, _type_of_bits(name))
        return self.storages[key] if name in _NUMPY_TYPES else self._typed(self.storages[key], name)

    def _typed(self, storage: Array, name: str) -> Array:
        """Its values as that type, or as float32 where NumPy lacks it. Those are there after `widen`."""
        bits = np.frombuffer(storage, _type_of_bits(name))
        if name in _NUMPY_TYPES:
            return bits
        return self._to_widen.setdefault((id(storage), name), (bits, np.empty(len(bits), np.float32)))[1]

    def widen(self) -> None:
        """Once the storages are filled."""
        for (_, name), (bits, values) in self._to_widen.items():
            values[:] = _as_float32(bits, name)


def _fill(storage: Array, file: Any) -> None:
    if len(storage) and file.readinto(storage.view(np.uint8).data) != storage.nbytes:
        raise ValueError("a tensor is cut short")


def _load_zip(file: IO[bytes]) -> Any:
    archive = zipfile.ZipFile(file)
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if (size := sum(info.file_size for info in members.values())) > limits.MEMBER_BYTES:
        raise _UnsafePickle(f"it holds over {limits.MEMBER_BYTES >> 30} GiB")
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise _UnsafePickle("it was saved on a big-endian machine")
    unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])), size)
    value = unpickler.load()
    for key, storage in unpickler.storages.items():
        with archive.open(members[f"data/{key}"]) as member:
            _fill(storage, member)
    unpickler.widen()
    return value


def _load_old_format(file: IO[bytes], size: int) -> Any:
    """Before torch 1.6: three small pickles, the value, the storages' keys, and each storage after its length."""
    if _Unpickler(file, 0).load() != _OLD_FORMAT_MAGIC:
        raise ValueError("it is a plain pickle")
    _version, system = (_Unpickler(file, 0).load() for _ in range(2))
    if not system["little_endian"]:
        raise _UnsafePickle("it was saved on a big-endian machine")
    unpickler = _Unpickler(file, size)
    value, keys = unpickler.load(), _Unpickler(file, 0).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise ValueError("a tensor is missing")
    for key in keys:
        if int.from_bytes(file.read(8), "little") != len(unpickler.storages[key]):
            raise ValueError("a tensor has the wrong length")
        _fill(unpickler.storages[key], file)
    unpickler.widen()
    return value


def load_tensors(data: bytes) -> Any:
    """The tensors, numbers, text and containers in a `torch.save` file. Tensors come as arrays, and types as names.

    Anything else raises ValueError, with a reason that reads well after the file's name and a colon.

        mean = load_tensors(Path("melmeans.pt").read_bytes())
    """
    file = io.BytesIO(data)
    try:
        return _load_zip(file) if data[:2] == b"PK" else _load_old_format(file, len(data))
    except _UnsafePickle:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        said = str(error).partition("\n")[0][:200]
        raise ValueError(f"it is damaged, or is not from torch.save ({type(error).__name__}: {said})") from None
