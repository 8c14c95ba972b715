"""Shorten, the lossless coding inside the LDC's SPHERE files. FFmpeg lacks its mu-law forms, which the telephone
corpora use, and pydrobert-speech's reader fails on NumPy 2.

The stream is a list of commands. Most give the next channel's next block, as a predictor and what that misses.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from featstats_pl.audio.length_tolerance import holds_no_sound
from featstats_pl.audio.stream import Audio, block_rows
from featstats_pl.base.arrays import Array, Int64
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob
from featstats_pl.kernels.bits import unsigned, zeros_from
from featstats_pl.kernels.jit import compiled, inner

_QUIT, _BLOCK_SIZE, _SHIFT, _LINEAR, _ZEROS = 4, 5, 6, 7, 8  # a lower command is the order of a fixed predictor
_MU_LAW, _MU_LAW_WITH_TWO_ZEROS, _PCM = 0, 8, (3, 5)  # kinds of samples
_FIXED_TAPS = np.array([[0, 0, 0], [1, 0, 0], [2, -1, 0], [3, -3, 1]])
_TAP_BITS = 5
_MOST_TAPS, _LONGEST_BLOCK, _LARGEST_SHIFT, _MOST_MEANS = 64, 0xFFFF, 15, 1024
_BIT, _SIZE, _SHIFTED = 0, 1, 2  # in `place`
_FULL, _ENDED, _BROKEN = 0, 1, 2


class _Stream(NamedTuple):
    place: Int64  # the position in bits, the block's size, and how many low bits are left out
    past: Int64  # [channels, _MOST_TAPS], the newest last
    means: Int64  # [channels, blocks], of the latest blocks
    sample_of: Array  # int16 [shifts, 256]: mu-law is coded by rank, from -128. Empty for PCM
    rounds: int  # 1 from version 2 on, which rounds its means and predictions


@inner
def _rice(data: Array, place: Int64, low_bits: int) -> int:
    high = zeros_from(data, place[_BIT])
    place[_BIT] += high + 1 + low_bits
    return high << low_bits | unsigned(data, place[_BIT] - low_bits, low_bits)


@inner
def _signed(data: Array, place: Int64, low_bits: int) -> int:
    code = _rice(data, place, low_bits + 1)
    return code >> 1 ^ -(code & 1)


@inner
def _number(data: Array, place: Int64) -> int:
    return _rice(data, place, min(_rice(data, place, 2), 32))


@compiled
def _read_numbers(data: Array, place: Int64, out: Int64) -> None:
    for at in range(len(out)):
        out[at] = _number(data, place)


@inner
def _mean(values: Int64, rounds: int) -> int:
    total = len(values) // 2 * rounds
    for value in values:
        total += value
    return int(total / max(1, len(values)))  # towards zero, as C divides


@inner
def _block(data: Array, stream: _Stream, command: int, channel: int, taps: Int64, values: Int64) -> bool:
    """Fill `values` after its first _MOST_TAPS, and say whether the block is sound."""
    place, past, means = stream.place, stream.past[channel], stream.means[channel]
    shift = place[_SHIFTED] * stream.rounds
    low_bits = _rice(data, place, 3) if command != _ZEROS else 0
    order = _rice(data, place, 2) if command == _LINEAR else command if command < _QUIT else 0
    if low_bits > 31 or order > _MOST_TAPS:
        return False
    for age in range(order):
        taps[age] = _signed(data, place, _TAP_BITS) if command == _LINEAR else _FIXED_TAPS[order, age] << _TAP_BITS
    centre = _mean(means, stream.rounds) >> shift if command in (0, _LINEAR) else 0
    for at in range(_MOST_TAPS):
        values[at] = past[at]
    for at in range(_MOST_TAPS, len(values)):
        total = stream.rounds << _TAP_BITS if command == _LINEAR else 0
        for age in range(order):
            total += taps[age] * (values[at - 1 - age] - centre)
        values[at] = 0 if command == _ZEROS else centre + (total >> _TAP_BITS) + _signed(data, place, low_bits)
    for at in range(_MOST_TAPS):
        past[at] = values[len(values) - _MOST_TAPS + at]
    for at in range(len(means)):
        means[at] = means[at + 1] if at + 1 < len(means) else _mean(values[_MOST_TAPS:], stream.rounds) << shift
    return bool(place[_BIT] <= 8 * len(data))


@inner
def _write(values: Int64, stream: _Stream, out: Array) -> bool:
    """Without a checksum, a value out of range is the sign of damage."""
    shift, ranked = stream.place[_SHIFTED], len(stream.sample_of) > 0
    limit = 128 if ranked else 32768 >> shift
    for at in range(len(values)):
        if not -limit <= values[at] < limit:
            return False
        out[at] = stream.sample_of[shift, values[at] + 128] if ranked else values[at] << shift
    return True


@compiled
def _decode(data: Array, stream: _Stream, taps: Int64, values: Int64, out: Array) -> tuple[int, int]:
    """Fill out [samples, channels] while the longest block would fit. Returns (the samples, why it stopped)."""
    place, rows, channel = stream.place, 0, 0
    while channel or rows + _LONGEST_BLOCK <= len(out):
        command, size = _rice(data, place, 2), place[_SIZE]
        if place[_BIT] > 8 * len(data) or command > _ZEROS or (channel and command in (_QUIT, _BLOCK_SIZE)):
            return rows, _BROKEN
        if command == _QUIT:
            return rows, _ENDED
        if command == _BLOCK_SIZE:
            place[_SIZE] = _number(data, place)
        elif command == _SHIFT:
            place[_SHIFTED] = _rice(data, place, 2)
        elif not (0 < size <= _LONGEST_BLOCK and place[_SHIFTED] <= _LARGEST_SHIFT):
            return rows, _BROKEN
        else:
            block = values[: _MOST_TAPS + size]
            sound = _block(data, stream, command, channel, taps, block)
            if not (sound and _write(block[_MOST_TAPS:], stream, out[rows:, channel])):
                return rows, _BROKEN
            channel = (channel + 1) % out.shape[1]
            rows += 0 if channel else size
    return rows, _FULL


@cache
def _mu_law_samples(kind: int) -> Array:
    """With low bits left out, a rank counts only the codes at or next below each multiple of 2 ** shift."""
    exponents, steps = np.divmod(np.arange(128), 16)
    levels, samples = (steps + 16 << exponents) - 16, (8 * steps + 132 << exponents) - 132
    ranks = np.arange(-128, 128)
    ranks += (ranks < 0) & (kind == _MU_LAW_WITH_TWO_ZEROS)  # -1 is the negative zero there, and otherwise -128
    table = np.zeros((_LARGEST_SHIFT + 1, 256), np.int16)
    for shift, row in enumerate(table):
        multiples = np.arange(0, levels[-1] + 17, 1 << shift)
        kept = samples[np.unique(np.searchsorted(levels, multiples, "right") - 1)]
        row[:] = np.sign(ranks) * np.pad(kept, (0, 129 - len(kept)))[abs(ranks)]
    return table


def open_shorten(blob: Blob, rate: int, channels: int, length: int | None) -> Audio:
    """`blob` is what follows the SPHERE header, which gives the other arguments."""
    version = blob.read(4, 1)
    if blob.read(0, 4) != b"ajkg" or version not in (b"\1", b"\2") or len(blob) < 8:
        raise BadItem("truncated or damaged: no shorten stream of version 1 or 2 follows the SPHERE header")
    data, start, header = np.frombuffer(blob.data.toreadonly(), np.uint8), np.array([40, 0, 0]), np.zeros(6, np.int64)
    _read_numbers(data, start, header)
    kind, coded_channels, start[_SIZE], _, means, skipped = header.tolist()
    if kind not in (*_PCM, _MU_LAW, _MU_LAW_WITH_TWO_ZEROS) or skipped:
        raise BadItem("its shorten stream is damaged, or neither 16-bit nor mu-law; convert it with sph2pipe")
    if coded_channels != channels or channels > 64 or not 0 <= means <= _MOST_MEANS:
        raise BadItem("damaged: its shorten stream does not fit the SPHERE header")
    sample_of = np.empty((0, 256), np.int16) if kind in _PCM else _mu_law_samples(kind)

    def blocks() -> Iterator[Array]:
        past, latest = np.zeros((channels, _MOST_TAPS), np.int64), np.zeros((channels, means), np.int64)
        stream, stopped, count = _Stream(start.copy(), past, latest, sample_of, version[0] - 1), _FULL, 0
        taps, values = np.empty(_MOST_TAPS, np.int64), np.empty(_MOST_TAPS + _LONGEST_BLOCK, np.int64)
        while stopped == _FULL:
            block = np.empty((block_rows(channels) + _LONGEST_BLOCK, channels), np.int16)
            rows, stopped = _decode(data, stream, taps, values, block)
            count += rows
            if stopped == _BROKEN:
                raise BadItem(f"truncated or damaged: its shorten stream breaks off after {count / rate:.2f} s")
            if rows:
                yield block[:rows]
            blob.release()
        rest = blob.data[(stream.place[_BIT] + 7) // 8 :]
        if not holds_no_sound(rest) or b"NIST_1A" in bytes(rest):
            raise BadItem("damaged, or files were joined: more follows the end of its shorten stream")

    return Audio(rate, length, blocks)
