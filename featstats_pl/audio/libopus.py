"""The libopus in PyAV's wheel, which is twice as fast as soundfile's, for compiled loops to call."""

import ctypes
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from featstats_pl.base.errors import BadItem

_PLACES = ("av.libs/libopus-*", "av/.dylibs/libopus.*")  # on Linux, and on macOS
_SET_GAIN = 4034


class Libopus:
    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        self._create = library.opus_multistream_decoder_create
        self._create.restype = ctypes.c_void_p
        self._control = library.opus_multistream_decoder_ctl
        self._control.argtypes = (ctypes.c_void_p, ctypes.c_int)
        self._destroy = library.opus_multistream_decoder_destroy
        self._destroy.argtypes = (ctypes.c_void_p,)
        functions = library.opus_packet_get_nb_samples, library.opus_multistream_decode_float
        self.addresses = tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)

    @contextmanager
    def decoder(self, rate: int, streams: int, coupled: int, mapping: bytes, gain: int) -> Iterator[int]:
        """The address of a new one. The arguments are the fields of Opus's header."""
        if not (decoder := self._create(rate, len(mapping), streams, coupled, mapping, None)):
            raise BadItem("damaged: libopus does not accept its header")
        try:
            self._control(decoder, _SET_GAIN, ctypes.c_int32(gain))
            yield decoder
        finally:
            self._destroy(decoder)


@cache
def find_libopus() -> Libopus | None:
    """None if PyAV did not come as a wheel. PyAV is not imported, which would load all of FFmpeg."""
    av = importlib.util.find_spec("av")
    packages = [Path(folder).parent for folder in av.submodule_search_locations or ()] if av else []
    for path in (path for folder in packages for place in _PLACES for path in folder.glob(place)):
        with suppress(OSError, AttributeError):
            return Libopus(path)
    return None
