"""FLAC frames to samples, after RFC 9639. A frame counts only if its checksum holds and it follows the one before.

A subframe is one channel of one frame: a linear predictor, and what that misses. Each sample waits for the one before,
which bounds a plain decoder's speed. Here up to 16 subframes are read into the rows of a `_FrameGroup`, and their
predictors then run side by side in SIMD lanes. float64 holds every sum exactly: none is over 52 bits long.

Positions are in bits. A function that meets something impossible returns _BROKEN in place of the next position.
"""

from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array, Float32, Float64, Int64
from featstats_pl.kernels.bits import PEEKED_BITS, checksum_holds, leading_zeros, peek, signed, unsigned, zeros_from
from featstats_pl.kernels.jit import compiled, inner
from featstats_pl.kernels.lanes import WIDTH, aligned_zeros, floor, load, store, transpose, whole_vectors

_BROKEN = -1
_SYNC = 0x7FFC
_MOST_TAPS = 32
_STRETCH = 128  # samples of each subframe that are predicted at a time, in the first-level cache
_LEFT_SIDE, _SIDE_RIGHT, _MID_SIDE = 8, 9, 10  # a lower layout is the count of plain channels, less one
# By their codes in a frame's header. 0 stands for the stream's own value, or for one that follows the header.
_SIZES = np.array([-1, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << np.arange(8))])
_RATES = np.array([0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000, 0, 0, 0, -1])
_DEPTHS = np.array([0, 8, 12, -1, 16, 20, 24, 32])
_FIXED_TAPS = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]])


class StreamInfo(NamedTuple):
    rate: int
    channels: int
    depth: int  # bits in a sample
    longest_frame: int  # in samples


class _FrameGroup(NamedTuple):
    values: Float64  # [WIDTH, samples]: what each predictor misses, and later the samples
    taps: Float64  # [_MOST_TAPS, WIDTH], the newest sample's first
    gains: Float64  # [WIDTH], for low bits that were zero throughout and left out
    highs: Int64  # [samples]: the zeros that begin each Rice code of a partition
    tails: Int64  # [samples]: the rest of each, at the top of a word
    recent: Float64  # [_MOST_TAPS + _STRETCH, WIDTH]: a stretch of `values`, turned over, after the samples before it


@inner
def _header(data: Array, bit: int, stream: StreamInfo) -> tuple[int, int, int, int]:
    """(the next position, the frame's number, its samples, its layout of channels)."""
    fields = unsigned(data, bit, 32)
    size_code, rate_code, layout = fields >> 12 & 15, fields >> 8 & 15, fields >> 4 & 15
    size, rate, depth = _SIZES[size_code], _RATES[rate_code], _DEPTHS[fields >> 1 & 7]
    ones = min(leading_zeros(~peek(data, bit + 32)), 7)  # the number is written as UTF-8 writes a character
    number, bit = unsigned(data, bit + 33 + ones, 7 - ones), bit + 40
    for _ in range(ones - 1):
        number, bit = number << 6 | unsigned(data, bit + 2, 6), bit + 8
    if size == 0:
        width = 8 if size_code == 6 else 16
        size, bit = unsigned(data, bit, width) + 1, bit + width
    if 12 <= rate_code <= 14:
        width = 8 if rate_code == 12 else 16
        rate, bit = unsigned(data, bit, width) * (1000, 1, 10)[rate_code - 12], bit + width
    channels = layout + 1 if layout < _LEFT_SIDE else 2 if layout <= _MID_SIDE else 0
    fits = channels == stream.channels and rate in (0, stream.rate) and depth in (0, stream.depth)
    sound = fields >> 17 == _SYNC and 0 < size <= stream.longest_frame and fits
    return bit + 8 if sound else _BROKEN, number, size, layout


@inner
def _rice_codes(data: Array, bit: int, low_bits: int, group: _FrameGroup, out: Float64) -> int:
    """A code is its high bits as a count of zeros, a one, and its low bits. The lowest is the sign.

    Each code waits for the one before, so the first loop only finds them. The second runs in SIMD lanes.
    """
    at, tail, highs, tails = 0, low_bits + 1, group.highs, group.tails
    while at < len(out):
        word = peek(data, bit) | peek(data, bit + 32) >> np.uint64(32)  # all 64 bits
        high = leading_zeros(word)
        while at + 3 <= len(out):  # three codes from the word, while the bits that will refill it are loaded
            ahead, used = peek(data, bit + 64), 3 * tail
            for step in range(3):
                highs[np.uintp(at + step)], tails[np.uintp(at + step)] = high, word << np.uint64(high & 63)
                word = word << np.uint64(tail & 63) << np.uint64(high & 63)  # the first shift need not wait for `high`
                used += high
                high = leading_zeros(word)  # nor this for the refill: of an empty word it is 64, which ends the loop
            if used > PEEKED_BITS:
                break
            word, at, bit = word | ahead >> np.uint64(64 - used), at + 3, bit + used
        if at < len(out):  # a long code, or one of the last two
            high = zeros_from(data, bit)
            highs[at], tails[at] = high, peek(data, bit + high)
            at, bit = at + 1, bit + high + tail
    for at in range(len(out)):
        code = highs[at] << low_bits | tails[at] >> 64 - tail & (1 << low_bits) - 1
        out[at] = code >> 1 ^ -(code & 1)
    return bit


@inner
def _plain_values(data: Array, bit: int, width: int, out: Float64) -> int:
    for at in range(len(out)):
        out[at] = signed(data, bit + at * width, width)
    return bit + len(out) * width


@inner
def _residuals(data: Array, bit: int, order: int, group: _FrameGroup, values: Float64) -> int:
    """Fill `values` after the first `order`."""
    method, partitions, bit = unsigned(data, bit, 2), 1 << unsigned(data, bit + 2, 4), bit + 6
    size = len(values) // partitions
    if method > 1 or len(values) % partitions or size < order:
        return _BROKEN
    for partition in range(partitions):
        out = values[max(order, partition * size) : (partition + 1) * size]
        low_bits, bit = unsigned(data, bit, 4 + method), bit + 4 + method
        if low_bits == (16 << method) - 1:
            bit = _plain_values(data, bit + 5, unsigned(data, bit, 5), out)
        else:
            bit = _rice_codes(data, bit, low_bits, group, out)
    return bit


@inner
def _subframe(data: Array, bit: int, depth: int, size: int, group: _FrameGroup, lane: int) -> int:
    values, taps = group.values[lane][:size], group.taps[:, lane]
    kind, bit = unsigned(data, bit, 7), bit + 8
    wasted = zeros_from(data, bit) + 1 if unsigned(data, bit - 1, 1) else 0
    bit, depth, group.gains[lane] = bit + wasted, depth - wasted, 1 << min(wasted, 32)
    constant, verbatim, fixed, linear = kind == 0, kind == 1, 8 <= kind <= 12, 32 <= kind < 64
    order = kind - 8 if fixed else kind - 31 if linear else 0
    if depth < 1 or order >= size or not (constant or verbatim or fixed or linear):
        return _BROKEN
    if constant:
        values.fill(signed(data, bit, depth))
        return bit + depth
    bit = _plain_values(data, bit, depth, values[: size if verbatim else order])
    if verbatim:
        return bit
    shift = signed(data, bit + 4, 5) if linear else 0
    if linear:
        bit = _plain_values(data, bit + 9, unsigned(data, bit, 4) + 1, taps[:order])
    for age in range(order):
        taps[age] = _FIXED_TAPS[order, age] if fixed else taps[age] / (1 << shift % 32)
    for at in range(order - 1, 0, -1):  # the first samples are stored whole; make them residuals like the rest
        total = 0.0
        for age in range(at):
            total += taps[age] * values[at - 1 - age]
        values[at] -= np.floor(total)
    return _residuals(data, bit, order, group, values) if shift >= 0 else _BROKEN


@inner
def _predict(group: _FrameGroup, size: int) -> None:
    """Turn the first `size` residuals of each subframe into samples."""
    values, taps, recent, stride = group.values, group.taps, group.recent, group.values.shape[1]
    order = _MOST_TAPS
    while order > 1 and not taps[order - 1].any():
        order -= 1
    recent.fill(0)
    newest = load(recent, 0)
    for first in range(0, size, _STRETCH):
        for at in range(first, min(first + _STRETCH, size), WIDTH):
            top = _MOST_TAPS + at - first
            transpose(values, at, stride, recent, top * WIDTH, WIDTH)
            for row in range(top, top + WIDTH):
                total = load(recent, row * WIDTH)
                for age in range(order - 1, 0, -1):
                    total = total + load(taps, age * WIDTH) * load(recent, (row - 1 - age) * WIDTH)
                newest = floor(total + load(taps, 0) * newest)
                store(recent, row * WIDTH, newest)
            transpose(recent, top * WIDTH, WIDTH, values, at, stride)
        for row in range(_MOST_TAPS):  # the next stretch follows these
            store(recent, row * WIDTH, load(recent, (row + _STRETCH) * WIDTH))


@inner
def _write_frame(group: _FrameGroup, lane: int, layout: int, scale: float, out: Float32) -> None:
    values, gains = group.values[lane:], group.gains[lane:]
    if layout < _LEFT_SIDE:
        for channel in range(layout + 1):
            gain = gains[channel] * scale
            for at in range(len(out)):
                out[at, channel] = values[channel, at] * gain
        return
    for at in range(len(out)):
        first, second = values[0, at] * gains[0], values[1, at] * gains[1]
        left = first if layout == _LEFT_SIDE else first + (second if layout == _SIDE_RIGHT else np.ceil(second / 2))
        out[at, 0], out[at, 1] = left * scale, (second if layout == _SIDE_RIGHT else left - second) * scale


@inner
def _read_frame(data: Array, place: Int64, stream: StreamInfo, group: _FrameGroup, lane: int) -> tuple[int, int]:
    """(its samples, its layout). Without a sound frame there, 0 samples, and `place` stays as it is."""
    byte, last_number, last_size = place[0], place[1], place[2]
    bit, number, size, layout = _header(data, 8 * byte, stream)
    side = 0 if layout == _SIDE_RIGHT else 1 if layout >= _LEFT_SIDE else -1  # a difference takes one more bit
    for channel in range(stream.channels):
        if bit != _BROKEN:
            bit = _subframe(data, bit, stream.depth + (channel == side), size, group, lane + channel)
    end = (bit + 7) // 8 + 2
    follows = not last_size or number - last_number in (1, last_size)  # frames are numbered, or samples are
    if bit == _BROKEN or not follows or end > len(data) or not checksum_holds(data, byte, end):
        return 0, 0
    place[0], place[1], place[2] = end, number, size
    return size, layout


@compiled
def decode_frames(data: Array, place: Int64, stream: StreamInfo, out: Float32) -> int:
    """Fill out [samples, channels] while the longest frame would fit and the frames are sound. Returns the samples.

    `place` is moved on: the next frame's byte, and the number and size of the frame before, or zeros.
    """
    stride = whole_vectors(stream.longest_frame) + WIDTH // 2  # or all rows would compete for the same cache sets
    values = aligned_zeros(WIDTH * stride, np.float64).reshape(WIDTH, -1)
    taps = aligned_zeros(_MOST_TAPS * WIDTH, np.float64).reshape(-1, WIDTH)
    recent = aligned_zeros((_MOST_TAPS + _STRETCH) * WIDTH, np.float64).reshape(-1, WIDTH)
    highs, tails = np.empty(stride, np.int64), np.empty(stride, np.int64)
    group = _FrameGroup(values, taps, np.empty(WIDTH), highs, tails, recent)
    most, scale = WIDTH // stream.channels, 0.5 ** (stream.depth - 1)
    starts, layouts, frames = np.zeros(most + 1, np.int64), np.empty(most, np.int64), most
    while frames == most:
        starts[0], frames, longest = starts[frames], 0, 0
        taps.fill(0)
        while frames < most and starts[frames] + stream.longest_frame <= len(out):
            size, layouts[frames] = _read_frame(data, place, stream, group, frames * stream.channels)
            if not size:
                break
            starts[frames + 1], frames, longest = starts[frames] + size, frames + 1, max(longest, size)
        _predict(group, longest)
        for frame in range(frames):
            _write_frame(group, frame * stream.channels, layouts[frame], scale, out[starts[frame] : starts[frame + 1]])
    return int(starts[frames])
