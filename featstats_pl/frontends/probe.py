"""Telling front ends apart by the values that they give on fixed signals.

Results store these numbers, so a change to the signals or to the summary makes every stored result look stale.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array, Float32, Float64

Probe = dict[str, list[float]]  # by output: a `Summary` for each signal, end to end

_TOLERANCE = 1e-4  # of a deviation. Rounding moves single values of wav2vec 2.0's last layer by 3e-5 on average
_ROUNDING = 2e-6  # of the values' size, which is what limits float32 where they hardly vary
_FAINTEST_BIN = 1e-4  # of the values' size. A fainter one may hold only rounding


class Summary(NamedTuple):
    frames: float = -1  # that count; -1 if the front end raised
    width: float = 0
    not_finite: float = 0
    mean: float = 0
    deviation: float = 0
    along_bins: float = 0  # a mean with a fixed weight for each bin, so that their order matters
    along_time: float = 0  # the same with a weight for each value
    log_bin_size: float = 0  # a mean over the bins, in which a small bin weighs as much as a large one


def _noise(size: int) -> Float64:
    """Uniform in [-1, 1), by hashing each place: a random generator's stream may change between versions."""
    state = np.arange(1, size + 1, dtype=np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(40)).astype(np.float64) / 2**23 - 1


def on_channels(signal: Float32, channels: int) -> Float32:
    """[samples] as it is, or as [samples, channels] that all differ, so that their order matters."""
    if channels == 1:
        return signal
    return np.stack([np.roll(signal, 101 * number) / np.float32(1 + number) for number in range(channels)], axis=1)


def signals(sample_rate: int, channels: int = 1) -> list[Float32]:
    """Loud, quiet, tonal, partly silent, and like a voice: 1.07 or 2.31 s on the 16-bit grid."""
    seconds = np.arange(sample_rate * 231 // 100) / sample_rate
    noise, short = _noise(len(seconds)), sample_rate * 107 // 100
    # Tones lie over some noise. Otherwise the logs of the bins between them would hold only the FFT's rounding.
    tone = 0.5 * np.sin(2 * np.pi * 440 * seconds) + 0.01 * noise + 0.05
    phase = 2 * np.pi * (110 * seconds + 25 * seconds**2)
    syllables = np.sin(2 * np.pi * 1.5 * seconds) ** 2
    voice = 0.3 * syllables * sum(np.sin(k * phase) / k for k in range(1, 16)) + 0.005 * noise
    interrupted = np.where((seconds < 0.3) | (abs(seconds - 1.4) < 0.3), 0, voice + 0.05 * noise)
    chosen = (0.99 * noise[:short], 0.001 * noise[:short], tone[:short], interrupted, voice)
    return [on_channels((np.round(signal * 32768) / 32768).astype(np.float32), channels) for signal in chosen]


def summary(features: Array, frames: int) -> Summary:
    """Of features [rows, D], of which `frames` count."""
    finite = np.isfinite(features)
    values = np.where(finite, features, 0).astype(np.float64)
    counts = (float(frames), float(values.shape[1]), float(np.count_nonzero(~finite)))
    if not values.any():
        return Summary(*counts)
    centred, weights = values - values.mean(), _noise(values.size).reshape(values.shape)
    squares = np.square(values).mean(axis=0)
    averages = (
        values.mean(),
        values.std(),
        (centred * weights[0]).mean(),
        (centred * weights).mean(),
        np.log(squares + _FAINTEST_BIN**2 * squares.mean()).mean() / 2,
    )
    return Summary(*counts, *map(float, averages))


def _same(first: Summary, second: Summary) -> bool:
    margin = _TOLERANCE * first.deviation + _ROUNDING * abs(first.mean)
    allowed = Summary(0, 0, 0, margin, margin, margin, margin, _TOLERANCE)
    return bool(np.all(abs(np.subtract(first, second)) <= allowed))


def same_values(first: Mapping[str, Sequence[float]], second: Mapping[str, Sequence[float]]) -> bool:
    """Whether two results of `FrontEnd.probe()` differ by no more than rounding on another machine would make them.

    if not same_values(stored, frontend.probe()): ...
    """
    size = len(Summary._fields)
    return first.keys() == second.keys() and all(
        len(numbers) == len(second[name])
        and all(
            _same(Summary(*numbers[start : start + size]), Summary(*second[name][start : start + size]))
            for start in range(0, len(numbers), size)
        )
        for name, numbers in first.items()
    )
