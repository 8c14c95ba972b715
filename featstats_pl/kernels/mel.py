"""Samples to mel energies on the CPU: framing, window, FFT and filterbank fused, in the first-level cache.

Sixteen frames go through together, one in each SIMD lane, so the code reads as a scalar FFT and no frame depends on
its neighbours. A real frame of N samples is transformed as N/2 complex values; row k of `z` holds the real parts of
value k in all lanes, then the imaginary parts.
"""

from typing import Any, NamedTuple

import numpy as np

from featstats_pl.base.arrays import Float32, Int64
from featstats_pl.kernels.jit import compiled, inner
from featstats_pl.kernels.lanes import WIDTH, aligned_zeros, load, splat, sqrt, store

ROW = 2 * WIDTH


class KernelPlan(NamedTuple):
    window: Float32  # [frame length]
    hop: int
    remove_dc: bool
    preemphasis: float
    preemphasis_per_frame: bool
    magnitude_offset: float  # sqrt(power + this); negative for a power spectrum
    radices: Int64  # their product is n_fft / 2
    cos: Float32  # [n_fft], of -2 pi k / n_fft
    sin: Float32
    row_of: Int64  # [n_fft / 2 + 1], where the in-place FFT leaves each frequency
    band_starts: Int64  # [n_mels], the first FFT bin of each filter
    band_ends: Int64
    weights: Float32  # the filters' nonzero stretches, end to end


def fft_tables(n_fft: int) -> tuple[Int64, Float32, Float32, Int64]:
    """(radices, cos, sin, row_of) for an even size."""
    radices, rest = [], n_fft // 2
    while rest > 1:
        radices.append(next(radix for radix in (4, *range(2, rest + 1)) if rest % radix == 0))
        rest //= radices[-1]
    frequency, row_of, span = np.arange(n_fft // 2 + 1) % (n_fft // 2), np.zeros(n_fft // 2 + 1, np.int64), n_fft // 2
    for radix in radices:
        span //= radix
        row_of += frequency % radix * span
        frequency //= radix
    angles = -2 * np.pi * np.arange(n_fft) / n_fft
    return np.array(radices, np.int64), np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32), row_of


def filter_bands(filters: Float32) -> tuple[Int64, Int64, Float32]:
    """(band_starts, band_ends, weights) of a filterbank [n_mels, n_fft / 2 + 1]."""
    used = [np.flatnonzero(row) for row in filters]
    starts = np.array([bins[0] if len(bins) else 0 for bins in used], np.int64)
    ends = np.array([bins[-1] + 1 if len(bins) else 0 for bins in used], np.int64)
    return starts, ends, np.concatenate([row[a:b] for row, a, b in zip(filters, starts, ends, strict=True)])


@inner
def _transpose(samples: Float32, hop: int, columns: int, tile: Float32) -> None:
    """tile[j, c] = samples[c * hop + j]. One sample position of consecutive frames is then one vector."""
    for column in range(columns):
        stretch = samples[column * hop : (column + 1) * hop]
        for j in range(len(stretch)):
            tile[np.uintp(j * columns + column)] = stretch[j]


@inner
def _window(tile: Float32, offsets: Int64, plan: KernelPlan, z: Float32) -> None:
    """Fill `z` with windowed frames. offsets[0] finds the sample before each frame, offsets[1:] the frame's own."""
    length, mean = len(plan.window), splat(0.0)
    if plan.remove_dc:
        for j in range(length):
            mean = mean + load(tile, offsets[j + 1])
        mean = mean * splat(1.0 / length)
    previous = load(tile, offsets[1 if plan.preemphasis_per_frame else 0]) - mean
    for j in range(length):
        sample = load(tile, offsets[j + 1]) - mean
        store(z, j * WIDTH, (sample - splat(plan.preemphasis) * previous) * splat(plan.window[j]))
        previous = sample
    for j in range(length, len(plan.cos)):
        store(z, j * WIDTH, splat(0.0))


@inner
def _store_rotated(z: Float32, at: int, re: Any, im: Any, cos: float, sin: float) -> None:
    store(z, at, re * splat(cos) - im * splat(sin))
    store(z, at + WIDTH, re * splat(sin) + im * splat(cos))


@inner
def _radix_4_pass(z: Float32, span: int, cos: Float32, sin: Float32) -> None:
    step, turn = span // 4 * ROW, len(cos) // span
    for j in range(span // 4):
        k = j * turn
        cos1, sin1, cos2, sin2, cos3, sin3 = cos[k], sin[k], cos[2 * k], sin[2 * k], cos[3 * k], sin[3 * k]
        for a in range(j * ROW, len(cos) * WIDTH, span * ROW):
            b, c, d = a + step, a + 2 * step, a + 3 * step
            a_re, a_im, b_re, b_im = load(z, a), load(z, a + WIDTH), load(z, b), load(z, b + WIDTH)
            c_re, c_im, d_re, d_im = load(z, c), load(z, c + WIDTH), load(z, d), load(z, d + WIDTH)
            p_re, p_im, q_re, q_im = a_re + c_re, a_im + c_im, a_re - c_re, a_im - c_im
            r_re, r_im, s_re, s_im = b_re + d_re, b_im + d_im, b_re - d_re, b_im - d_im
            store(z, a, p_re + r_re)
            store(z, a + WIDTH, p_im + r_im)
            _store_rotated(z, b, q_re + s_im, q_im - s_re, cos1, sin1)
            _store_rotated(z, c, p_re - r_re, p_im - r_im, cos2, sin2)
            _store_rotated(z, d, q_re - s_im, q_im + s_re, cos3, sin3)


@inner
def _any_radix_pass(z: Float32, span: int, radix: int, cos: Float32, sin: Float32, inputs: Float32) -> None:
    n_fft = len(cos)
    step, turn, root = span // radix * ROW, n_fft // span, n_fft // radix
    for j in range(span // radix):
        for first in range(j * ROW, n_fft * WIDTH, span * ROW):
            for n in range(radix):
                store(inputs, n * ROW, load(z, first + n * step))
                store(inputs, n * ROW + WIDTH, load(z, first + n * step + WIDTH))
            for k in range(radix):
                re, im, angle = load(inputs, 0), load(inputs, WIDTH), 0
                for n in range(1, radix):
                    angle += k * root
                    angle -= n_fft if angle >= n_fft else 0
                    c, s = splat(cos[np.uintp(angle)]), splat(sin[np.uintp(angle)])
                    x_re, x_im = load(inputs, n * ROW), load(inputs, n * ROW + WIDTH)
                    re, im = re + x_re * c - x_im * s, im + x_re * s + x_im * c
                _store_rotated(z, first + k * step, re, im, cos[j * k * turn], sin[j * k * turn])


@inner
def _spectrum(z: Float32, plan: KernelPlan, spectrum: Float32) -> None:
    """Untangle the transforms of the even and the odd samples into the real frame's power or magnitude."""
    half, quarter = len(plan.cos) // 2, splat(0.25)
    for k in range(half // 2 + 1):
        a, b = plan.row_of[k] * ROW, plan.row_of[half - k] * ROW
        a_re, a_im, b_re, b_im = load(z, a), load(z, a + WIDTH), load(z, b), load(z, b + WIDTH)
        even_re, even_im, odd_re, odd_im = a_re + b_re, a_im - b_im, a_im + b_im, b_re - a_re
        cos, sin = splat(plan.cos[k]), splat(plan.sin[k])
        turned_re, turned_im = odd_re * cos - odd_im * sin, odd_re * sin + odd_im * cos
        re, im = even_re + turned_re, even_im + turned_im
        store(spectrum, k * WIDTH, (re * re + im * im) * quarter)
        re, im = even_re - turned_re, even_im - turned_im
        store(spectrum, (half - k) * WIDTH, (re * re + im * im) * quarter)
    if plan.magnitude_offset >= 0:
        for k in range(half + 1):
            store(spectrum, k * WIDTH, sqrt(load(spectrum, k * WIDTH) + splat(plan.magnitude_offset)))


@inner
def _filter(spectrum: Float32, plan: KernelPlan, mels: Float32) -> None:
    weight = 0
    for mel in range(len(plan.band_starts)):
        total = splat(0.0)
        for k in range(plan.band_starts[mel], plan.band_ends[mel]):
            total = total + load(spectrum, k * WIDTH) * splat(plan.weights[np.uintp(weight)])
            weight += 1
        store(mels, mel * WIDTH, total)


@compiled
def mel_energies(chunk: Float32, plan: KernelPlan, out: Float32) -> None:
    """Fill out [frames, n_mels] from chunk [1 + samples], whose first value precedes the first frame."""
    length, n_fft, hop = len(plan.window), len(plan.cos), plan.hop
    frames, n_mels = out.shape
    columns = WIDTH + length // hop
    offsets = np.empty(length + 1, np.int64)
    for j in range(length + 1):
        offsets[j] = j % hop * columns + j // hop
    tile = aligned_zeros(hop * columns, np.float32)
    z, inputs = aligned_zeros(n_fft * WIDTH, np.float32), aligned_zeros(n_fft * WIDTH, np.float32)
    spectrum, mels = aligned_zeros((n_fft // 2 + 1) * WIDTH, np.float32), aligned_zeros(n_mels * WIDTH, np.float32)
    for first in range(0, frames, WIDTH):
        _transpose(chunk[first * hop :], hop, columns, tile)
        _window(tile, offsets, plan, z)
        span = n_fft // 2
        for radix in plan.radices:
            if radix == 4:
                _radix_4_pass(z, span, plan.cos, plan.sin)
            else:
                _any_radix_pass(z, span, radix, plan.cos, plan.sin, inputs)
            span //= radix
        _spectrum(z, plan, spectrum)
        _filter(spectrum, plan, mels)
        for lane in range(min(WIDTH, frames - first)):
            row = out[first + lane]
            for mel in range(n_mels):
                row[mel] = mels[np.uintp(mel * WIDTH + lane)]
