"""The libopus in PyAV's wheel, which is faster than soundfile's. Compiled loops hand it the packets.

Packets are given as Ogg holds them: their bytes, and a `lacing` of sizes in which 255 means that the packet goes on.
"""

import ctypes
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from featstats_pl.base.arrays import Array, Float32
from featstats_pl.base.errors import BadItem
from featstats_pl.kernels.jit import compiled

FULL_RATE = 48000
_PLACES = ("av.libs/libopus-*", "av/.dylibs/libopus.*")  # on Linux, and on macOS
_SET_GAIN = 4034


@intrinsic  # type: ignore[untyped-decorator]
def _call(context: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address, with a tuple of up to six integers or addresses. It must return an int."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        kind = ir.FunctionType(ir.IntType(32), [word.type for word in words])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int32(types.intp, arguments), generate


@compiled
def _count(get_nb_samples: int, lacing: Array, data: Array) -> int:
    start = stop = samples = 0
    for size in lacing:
        stop += size
        if size < 255:
            count = _call(get_nb_samples, (data[start:].ctypes.data, len(data[start:stop]), FULL_RATE))
            if count <= 0:
                return 0
            start, samples = stop, samples + count
    return samples


@compiled
def _decode(decode_float: int, state: int, lacing: Array, data: Array, out: Float32) -> int:
    """Returns the rows filled. libopus is told how much there is to read and how much room, and keeps to both."""
    start = stop = rows = 0
    for size in lacing:
        stop += size
        if size < 255:
            packet, room = data[start:stop], out[rows:]
            count = _call(decode_float, (state, packet.ctypes.data, len(packet), room.ctypes.data, len(room), 0))
            if count <= 0:
                break
            start, rows = stop, rows + count
    return rows


class Libopus:
    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        self._create = library.opus_multistream_decoder_create
        self._create.restype = ctypes.c_void_p
        self._control = library.opus_multistream_decoder_ctl
        self._control.argtypes = ctypes.c_void_p, ctypes.c_int
        self._destroy = library.opus_multistream_decoder_destroy
        self._destroy.argtypes = (ctypes.c_void_p,)
        self._get_nb_samples = ctypes.cast(library.opus_packet_get_nb_samples, ctypes.c_void_p).value or 0
        self._decode_float = ctypes.cast(library.opus_multistream_decode_float, ctypes.c_void_p).value or 0

    def samples_in(self, lacing: Array, data: Array) -> int:
        """At `FULL_RATE`, by the packets' first bytes. 0 if one of them is not valid."""
        return _count(self._get_nb_samples, lacing, data)

    @contextmanager
    def decoder(
        self, rate: int, streams: int, coupled: int, mapping: bytes, gain: int
    ) -> Iterator[Callable[[Array, Array], Float32]]:
        """A function from (lacing, data) to [samples, channels]. The arguments are the fields of Opus's header."""

        def decode(lacing: Array, data: Array) -> Float32:
            out = np.empty((self.samples_in(lacing, data) * rate // FULL_RATE, len(mapping)), np.float32)
            if not len(out) or _decode(self._decode_float, state, lacing, data, out) != len(out):
                raise BadItem("damaged: an Opus packet does not decode")
            return out

        if not (state := self._create(rate, len(mapping), streams, coupled, mapping, None)):
            raise BadItem("damaged: libopus does not accept its header")
        try:
            self._control(state, _SET_GAIN, ctypes.c_int32(gain))
            yield decode
        finally:
            self._destroy(state)


@cache
def find_libopus() -> Libopus | None:
    """None if PyAV did not come as a wheel. It is not imported, which would load all of FFmpeg."""
    av = importlib.util.find_spec("av")
    packages = [Path(folder).parent for folder in av.submodule_search_locations or ()] if av else []
    for path in (path for folder in packages for place in _PLACES for path in folder.glob(place)):
        with suppress(OSError, AttributeError):
            return Libopus(path)
    return None
