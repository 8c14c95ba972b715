"""Resampling in blocks, with the result that each library gives for the whole signal."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import tee
from operator import itemgetter

import numpy as np
import soxr

from featstats_pl.audio.filters import FILTERS, filter_for
from featstats_pl.base.arrays import Float32
from featstats_pl.base.streams import joined, with_last
from featstats_pl.kernels.jit import compiled, inner
from featstats_pl.kernels.lanes import WIDTH, load, splat, total


def _librosa_length(samples: int, rate: int, new_rate: int) -> int:
    """librosa pads what soxr and resampy give to this length."""
    return math.ceil(samples * (new_rate / rate))


def _with_soxr(blocks: Iterable[Float32], rate: int, new_rate: int) -> Iterator[Float32]:
    stream = soxr.ResampleStream(rate, new_rate, 1, dtype="float32", quality="HQ")
    taken = given = 0
    for block, last in with_last(blocks):
        out = stream.resample_chunk(block, last=last)
        taken, given = taken + len(block), given + len(out)
        yield np.pad(out, (0, max(0, _librosa_length(taken, rate, new_rate) - given))) if last else out


@inner
def _four_stretches(
    samples: Float32, weights: Float32, period: int, row: int, count: int, gap: int, out: Float32
) -> None:
    """`count` outputs from each of four places that are `gap` periods apart, and so share their weights."""
    new_period, taps = weights.shape
    whole_step, part_step = divmod(period, new_period)
    start, part, apart, out_apart = 0, row * period % new_period, gap * period, gap * new_period
    for at in range(count):
        first = second = third = fourth = splat(0)
        for tap in range(0, taps, WIDTH):
            weight, here = load(weights, row * taps + tap), start + tap
            first = first + weight * load(samples, here)
            second = second + weight * load(samples, here + apart)
            third = third + weight * load(samples, here + 2 * apart)
            fourth = fourth + weight * load(samples, here + 3 * apart)
        out[np.uintp(at)], out[np.uintp(at + out_apart)] = total(first), total(second)
        out[np.uintp(at + 2 * out_apart)], out[np.uintp(at + 3 * out_apart)] = total(third), total(fourth)
        row = row + 1 if row + 1 < new_period else 0
        start, part = start + whole_step, part + part_step
        if part >= new_period:
            start, part = start + 1, part - new_period


@compiled
def _convolve(samples: Float32, weights: Float32, period: int, row: int, out: Float32) -> None:
    """Fill `out`. Its first value takes weights[row], from samples[0] on. `samples` must reach to the last tap."""
    gap = len(out) // (4 * len(weights))
    _four_stretches(samples, weights, period, row, gap * len(weights), gap, out)
    rest = out[4 * gap * len(weights) :]
    _four_stretches(samples[4 * gap * period :], weights, period, row, len(rest), gap * 0, rest)


def _lengths(name: str, samples: int, rate: int, new_rate: int) -> tuple[int, int]:
    """How many samples the library (computes, gives). Zeros make up the difference."""
    if name == "resampy":
        return samples * new_rate // rate, _librosa_length(samples, rate, new_rate)
    length = -(-samples * new_rate // rate)
    if name == "torchaudio":  # rounds to float32 first, and so now and then gives one fewer
        length = min(length, math.ceil(np.float32(samples * new_rate / rate)))
    return length, length


def _with_filter(name: str, blocks: Iterable[Float32], rate: int, new_rate: int) -> Iterator[Float32]:
    period, new_period = (value // math.gcd(rate, new_rate) for value in (rate, new_rate))
    weights, before = filter_for(name, period, new_period)
    taps = weights.shape[1]
    held = np.zeros(before, np.float32)  # from the first tap of the next output on
    taken = given = 0
    for block, last in with_last(blocks):
        taken += len(block)
        if last:
            computed, length = _lengths(name, taken, rate, new_rate)
        else:
            computed = length = max(0, taken + before - taps) * new_period // period
        held = np.concatenate([held, block, np.zeros(taps if last else 0, np.float32)], dtype=np.float32)
        if length > given:
            out = np.empty(length - given, np.float32)
            _convolve(held, weights, period, given % new_period, out[: computed - given])
            out[computed - given :] = 0
            held, given = held[length * period // new_period - given * period // new_period :], length
            yield out


RESAMPLERS: dict[str, Callable[[Iterable[Float32], int, int], Iterator[Float32]]] = {
    "soxr": _with_soxr,
    **{name: partial(_with_filter, name) for name in FILTERS},
}


def resampled_channels(
    blocks: Iterable[Float32], channels: int, rate: int, new_rate: int, name: str
) -> Iterator[Float32]:
    """Blocks [samples, channels], each channel alone. Equal blocks in give equal blocks out, so they stay in step."""
    columns = [map(itemgetter(np.s_[:, number]), copy) for number, copy in enumerate(tee(blocks, channels))]
    streams = [RESAMPLERS[name](map(np.ascontiguousarray, column), rate, new_rate) for column in columns]
    return (np.stack(parts, axis=1) for parts in zip(*streams, strict=True))


def resampled(samples: Float32, rate: int, new_rate: int, name: str) -> Float32:
    """A whole signal [samples] or [samples, channels], by one of `RESAMPLERS`. Only the ratio of the rates matters.

    >>> len(resampled(np.zeros(8700, np.float32), 87, 100, "torchaudio"))
    10000
    """
    if rate == new_rate:
        return samples
    if samples.ndim > 1:
        return joined(resampled_channels([samples], samples.shape[1], rate, new_rate, name))
    return joined(RESAMPLERS[name]([samples], rate, new_rate))
