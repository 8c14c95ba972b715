"""Samples to mel energies on the CPU: framing, window, FFT and filterbank fused, in the first-level cache.

Sixteen frames go through together, one in each SIMD lane, so the code reads as a scalar FFT and no frame depends on
its neighbours. A real frame of N samples is transformed as N/2 complex values; row k of `z` holds the real parts of
value k in all lanes, then the imaginary parts.
"""

from typing import Any, NamedTuple

import numpy as np

from featstats_pl.base.arrays import Float32, Int64
from featstats_pl.kernels.jit import compiled, inner
from featstats_pl.kernels.lanes import WIDTH, aligned_zeros, load, splat, sqrt, store, transpose, whole_vectors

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
def _copy(source: Float32, target: Float32) -> None:
    """As far as both reach. Numba's own assignment to a slice goes one value at a time."""
    for at in range(min(len(source), len(target))):
        target[at] = source[at]


@inner
def _window(samples: Float32, plan: KernelPlan, z: Float32) -> None:
    """Fill `z` with windowed frames. samples[0] precedes the first."""
    length, mean = len(plan.window), splat(0.0)
    for first in range(0, length + 1, WIDTH):
        transpose(samples, first, plan.hop, z, first * WIDTH, WIDTH)
        if plan.remove_dc:  # each addition waits for the last, which leaves time for the next square
            for j in range(max(first, 1), min(first + WIDTH, length + 1)):
                mean = mean + load(z, j * WIDTH)
    mean = mean * splat(1.0 / length)
    previous = load(z, WIDTH if plan.preemphasis_per_frame else 0) - mean
    for j in range(length):
        sample = load(z, (j + 1) * WIDTH) - mean
        store(z, j * WIDTH, (sample - splat(plan.preemphasis) * previous) * splat(plan.window[j]))
        previous = sample
    for j in range(length, len(plan.cos)):
        store(z, j * WIDTH, splat(0.0))


@inner
def _store_complex(z: Float32, at: int, re: Any, im: Any) -> None:
    store(z, at, re)
    store(z, at + WIDTH, im)


@inner
def _store_rotated(z: Float32, at: int, re: Any, im: Any, cos: float, sin: float) -> None:
    _store_complex(z, at, re * splat(cos) - im * splat(sin), re * splat(sin) + im * splat(cos))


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
            _store_complex(z, a, p_re + r_re, p_im + r_im)
            if j == 0:  # nothing to rotate, as in all of the last pass
                _store_complex(z, b, q_re + s_im, q_im - s_re)
                _store_complex(z, c, p_re - r_re, p_im - r_im)
                _store_complex(z, d, q_re - s_im, q_im + s_re)
            else:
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


@inner
def _fourier(z: Float32, plan: KernelPlan, inputs: Float32) -> None:
    span = len(plan.cos) // 2
    for radix in plan.radices:
        if radix == 4:
            _radix_4_pass(z, span, plan.cos, plan.sin)
        else:
            _any_radix_pass(z, span, radix, plan.cos, plan.sin, inputs)
        span //= radix


@inner
def _write_frames(mels: Float32, rows: Float32, out: Float32) -> None:
    """From the lanes to the first frames of `out`, by way of rows [WIDTH, whole vectors]."""
    for mel in range(0, out.shape[1], WIDTH):
        transpose(mels, mel * WIDTH, WIDTH, rows, mel, rows.shape[1])
    for lane in range(min(WIDTH, len(out))):
        _copy(rows[lane], out[lane])


@compiled
def mel_energies(chunk: Float32, plan: KernelPlan, out: Float32) -> None:
    """Fill out [frames, n_mels] from chunk [1 + samples], whose first value precedes the first frame."""
    chunk, n_fft, hop = np.ascontiguousarray(chunk), len(plan.cos), plan.hop
    frames, width = len(out), whole_vectors(out.shape[1])
    padded = aligned_zeros((WIDTH - 1) * hop + whole_vectors(1 + len(plan.window)), np.float32)
    z, inputs = aligned_zeros((n_fft + WIDTH) * WIDTH, np.float32), aligned_zeros(n_fft * WIDTH, np.float32)
    spectrum, mels = aligned_zeros((n_fft // 2 + 1) * WIDTH, np.float32), aligned_zeros(width * WIDTH, np.float32)
    rows = aligned_zeros(WIDTH * width, np.float32).reshape(WIDTH, width)
    for first in range(0, frames, WIDTH):
        samples = chunk[first * hop :]
        if len(samples) < len(padded):  # whole vectors would reach past the chunk's end
            _copy(samples, padded)
            samples = padded
        _window(samples, plan, z)
        _fourier(z, plan, inputs)
        _spectrum(z, plan, spectrum)
        _filter(spectrum, plan, mels)
        _write_frames(mels, rows, out[first:])
