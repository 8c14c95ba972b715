"""Ogg Opus by one compiled loop over libopus, where the timestamps count the packets from zero, as encoders write them.

Decoders differ on what other timestamps mean, but on these they all give the same samples.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from featstats_pl.audio.libopus import Libopus, find_libopus
from featstats_pl.audio.stream import BLOCK_SAMPLES, Audio
from featstats_pl.base.arrays import Array, Float32
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob
from featstats_pl.kernels.jit import compiled, inner

_TICKS_PER_SECOND = 48000  # of timestamps, at whatever rate it is decoded
_HEADER = struct.Struct("<9xBH4xhB")
# Places in a page's header. A table of segments follows it, in which a size of 255 means that the packet goes on.
_FLAGS, _TIME, _SERIAL, _SEGMENTS, _TABLE = 5, 6, 14, 26, 27
_CONTINUED, _LAST = 1, 4
_LARGEST_PACKET_BYTES = 1 << 16
_LARGEST_BLOCK_SAMPLES = 16 * BLOCK_SAMPLES
_NO_ROOM = np.empty((0, 1), np.float32)


class _Place(NamedTuple):
    """The start of a page that begins with a new packet."""

    byte: int
    ticks: int  # of the packets before it


@intrinsic  # type: ignore[untyped-decorator]
def _call(context: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address, with a tuple of up to six integers or addresses. It must return an int."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        kind = ir.FunctionType(ir.IntType(32), [word.type for word in words])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int32(types.intp, arguments), generate


@inner
def _number(data: Array, start: int, size: int) -> int:
    value = 0
    for index in range(size):
        value |= int(data[start + index]) << 8 * index
    return value


@compiled
def _read_pages(
    addresses: tuple[int, ...], data: Array, byte: int, ticks: int, until: int, decoder: int, out: Float32
) -> tuple[int, int, int]:
    """Goes from one `_Place` to the first at or after `until` ticks, and decodes into `out` if there is a `decoder`.

    Returns that place and the last timestamp, or zeros if a page or packet is not as it should be.
    """
    get_nb_samples, decode_float = addresses
    packet = np.empty(_LARGEST_PACKET_BYTES, np.uint8)
    size = rows = 0
    time = ticks
    while byte + _TABLE <= len(data) and (size or ticks < until):
        page, before = data[byte:], ticks
        if _number(page, _SERIAL, 4) != _number(data, _SERIAL, 4) or (page[_FLAGS] & _CONTINUED) != (size > 0):
            return 0, 0, 0
        table = page[_TABLE : _TABLE + page[_SEGMENTS]]
        byte += _TABLE + len(table)
        for segment in table:
            if byte + segment > len(data) or size + segment > len(packet):
                return 0, 0, 0
            source, target = data[byte : byte + segment], packet[size:]
            for index in range(len(source)):
                target[index] = source[index]
            byte, size = byte + segment, size + segment
            if segment == 255:
                continue
            duration = filled = _call(get_nb_samples, (packet.ctypes.data, size, _TICKS_PER_SECOND))
            if decoder:
                room = out[rows:]
                filled = _call(decode_float, (decoder, packet.ctypes.data, size, room.ctypes.data, len(room), 0))
            if min(duration, filled) <= 0:
                return 0, 0, 0
            ticks, rows, size = ticks + duration, rows + filled, 0
        if ticks > before:
            time = _number(page, _TIME, 8)
            if time != ticks and not (page[_FLAGS] & _LAST and before < time < ticks):  # the last trims its padding
                return 0, 0, 0
    return byte, ticks, time


def _after_headers(link: Blob) -> int | None:
    """Where the sound starts, if the format and the tags have their pages to themselves."""
    byte, packets, table = 0, 0, b""
    while packets < 2 and byte < len(link):
        table = link.read(byte + _TABLE, link.data[byte + _SEGMENTS])
        packets += len(table) - table.count(255)
        byte += _TABLE + len(table) + sum(table)
    return byte if packets == 2 and table[-1] < 255 else None


def _survey(link: Blob, data: Array, library: Libopus, ticks_per_sample: float) -> tuple[list[_Place], int] | None:
    """(The places between blocks, the last timestamp), unless the stream is irregular. Nothing is decoded."""
    if (start := _after_headers(link)) is None:
        return None
    places, end = [_Place(start, 0)], 0
    while places[-1].byte < len(data):
        until = places[-1].ticks + int(BLOCK_SAMPLES * ticks_per_sample)
        byte, ticks, end = _read_pages(library.addresses, data, *places[-1], until, 0, _NO_ROOM)
        if byte <= places[-1].byte or ticks - places[-1].ticks > _LARGEST_BLOCK_SAMPLES * ticks_per_sample:
            return None
        places.append(_Place(byte, ticks))
        link.release()
    return places, end


def with_libopus(link: Blob, audio: Audio) -> Audio | None:
    """The samples of `audio`, but sooner. libsndfile has opened `link`, and so has checked its header."""
    header = link.read(_TABLE + link.data[_SEGMENTS], sum(link.read(_TABLE, link.data[_SEGMENTS])))
    if not header.startswith(b"OpusHead") or not (library := find_libopus()):
        return None
    channels, pre_skip, gain, family = _HEADER.unpack_from(header)
    streams, coupled, *mapping = header[_HEADER.size :] if family else (1, channels - 1, *range(channels))
    data, step = np.frombuffer(link.data.toreadonly(), np.uint8), _TICKS_PER_SECOND // audio.sample_rate
    places, end = _survey(link, data, library, step / channels) or ([], 0)
    if (length := (end - pre_skip) // step) != audio.length:
        return None

    def blocks() -> Iterator[Array]:
        with library.decoder(audio.sample_rate, streams, coupled, bytes(mapping), gain) as decoder:
            for start, stop in pairwise(places):
                out = np.empty(((stop.ticks - start.ticks) // step, channels), np.float32)
                reached = _read_pages(library.addresses, data, *start, stop.ticks, decoder, out)[1]
                link.release()
                if reached != stop.ticks:
                    raise BadItem(f"damaged: a packet after {start.ticks / _TICKS_PER_SECOND:.2f} s does not decode")
                first = start.ticks // step - pre_skip // step
                if len(kept := out[max(0, -first) : max(0, length - first)]):
                    yield kept

    return replace(audio, blocks=blocks)
