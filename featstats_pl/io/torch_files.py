"""Reading what `torch.save` wrote, without running pickled code.

`torch.load(weights_only=True)` refuses pickle protocols 4 and 5, and can be made to run code before torch 2.6. Here a
pickle can name nothing but the few builders in `_Unpickler.find_class`.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

from featstats_pl.base import limits

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class _UnsafePickle(ValueError):
    """The file may be sound, but it holds something other than data."""


def _tensor(storage: Tensor, offset: int, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None) -> Any:
    if flags:
        raise _UnsafePickle("it holds a lazily negated or conjugated tensor")
    return storage.as_strided(shape, strides, offset)  # raises if that reaches outside the storage


def _tensor_of_newer_type(storage: Tensor, *arguments: Any) -> Any:
    return _tensor(storage.view(arguments[5]), *arguments[:5], *arguments[6:])


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_newer_type,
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
        self.storages: dict[str, Tensor] = {}
        self._bytes_left = most_bytes

    def find_class(self, module: str, name: str) -> Any:
        if builder := _BUILDERS.get(f"{module.replace('__builtin__', 'builtins')}.{name}"):
            return lambda *arguments: builder(*arguments)  # a pickle can set attributes on what it is given
        if module in ("torch", "torch.storage", "torch.cuda"):
            dtype = _STORAGE_TYPES.get(name, vars(torch).get(name))
            if isinstance(dtype, torch.dtype):
                return dtype
        shown = f"{module}.{name}"[:100]
        raise _UnsafePickle(f"it holds a pickled {shown!a}; only tensors, numbers, text and containers are loaded")

    def persistent_load(self, identity: Any) -> Tensor:
        _, dtype, key, _, count, *view = identity
        if any(view):
            raise _UnsafePickle("it was saved by a torch before 0.4")
        if key not in self.storages:
            self._bytes_left -= count * dtype.itemsize
            if self._bytes_left < 0:
                raise ValueError("its tensors are larger than the file")
            self.storages[key] = torch.empty(count, dtype=dtype, device="cpu")
        return self.storages[key]


def _fill(storage: Tensor, file: Any) -> None:
    if len(storage) and file.readinto(storage.view(torch.uint8).numpy().data) != len(storage) * storage.element_size():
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
    return value


def load_tensors(data: bytes) -> Any:
    """The tensors, numbers, text and containers in a `torch.save` file. Tensors are on the CPU, without gradients.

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
