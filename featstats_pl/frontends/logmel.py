"""The log-mel pipeline behind every preset: a compiled kernel for one chunk on the CPU, and torch for a batch."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from featstats_pl.base.arrays import Float32, Int64
from featstats_pl.base.streams import joined
from featstats_pl.config.frontend import LogMelOptions
from featstats_pl.frontends import tables
from featstats_pl.frontends.base import UNNAMED, Chunk, FeatureBatch, Features, FrontEnd, PackedFrames
from featstats_pl.frontends.mel_maths import LOGS, MelMaths, whisper_range
from featstats_pl.frontends.steps import FrameSpan
from featstats_pl.frontends.transfers import uploaded
from featstats_pl.kernels.mel import KernelPlan, fft_tables, filter_bands, mel_energies

# Issuing a batch costs the rank the same at any size, so batches are as large as memory comfortably allows.
_BATCH_SAMPLES = 1 << 25
_BATCH_FFT_INPUTS = 1 << 27  # the device holds a few float32 arrays of this size


def _fft_batch_size(frames: int) -> int:
    """Rounded up, since cuFFT makes and keeps a plan for each size: 11 sizes up to 2^18, then four in each octave."""
    if frames <= 1 << 15:
        return max(1 << 12, 1 << (frames - 1).bit_length())
    step = 1 << max(15, frames.bit_length() - 3)
    return -(-frames // step) * step


def _runs(starts: Int64, counts: Int64, step: int) -> Int64:
    """For each start, `count` numbers that are `step` apart; all end to end."""
    numbers = np.repeat(starts - (counts.cumsum() - counts) * step, counts)
    numbers += np.arange(0, len(numbers) * step, step)
    return numbers


class LogMel(FrontEnd):
    """With steps after the log, a chunk's context is the range of its frames at which it gives a row."""

    options: LogMelOptions
    rounding = 1e-4

    def __init__(self, options: LogMelOptions) -> None:
        self.options = options
        self._maths = MelMaths(options)
        self.framing = self._maths.framing
        self.batch_samples = min(_BATCH_SAMPLES, _BATCH_FFT_INPUTS * options.hop_length // options.n_fft)
        filters = self._maths.filters.numpy().T
        self.empty_filters: list[int] = np.flatnonzero(~filters.any(axis=1)).tolist()
        if not self._maths.has_steps:
            self.axis = {
                "hz": tables.filter_corners(options)[1:-1].round(2).tolist(),
                "decibels": LOGS[options.log][1] * (2 if options.spectrum == "magnitude" else 1),
            }
        self._plan = KernelPlan(
            self._maths.window.numpy().copy(),
            options.hop_length,
            options.remove_dc,
            options.preemphasis,
            options.preemphasis_per_frame,
            options.magnitude_offset if options.spectrum == "magnitude" else -1.0,
            *fft_tables(options.n_fft),
            *filter_bands(filters),
        )

    def chunks(self, blocks: Iterable[Float32]) -> Iterator[Chunk]:
        needs_whole_utterance = self.options.log == "whisper"
        stretches = self.framing.cut([joined(blocks)] if needs_whole_utterance else blocks)
        if not self._maths.has_steps:
            return map(Chunk, stretches)
        steps = self._maths.steps
        return map(Chunk._make, self.framing.with_context(stretches, steps.before, steps.after, steps.stride))

    def features(self, chunk: Chunk) -> Features:
        options = self.options
        if options.n_fft % 2:  # the kernel pairs up samples
            return super().features(chunk)
        values = np.empty((self.framing.frames_in(len(chunk.samples)), options.n_mels), np.float32)
        mel_energies(chunk.samples, self._plan, values)
        with np.errstate(all="ignore"):  # values that overflow are refused when they are summed
            values = LOGS[options.log][0](np, values, options.log_floor)
            if options.log == "whisper":
                values = whisper_range(np, values, values.max())
        if self._maths.has_steps:
            rows = FrameSpan(*map(torch.from_numpy, self._rows(np.array([len(values)]), [chunk.context])))
            values = self._maths.steps(torch.from_numpy(values), rows).numpy()
        return {UNNAMED: values}

    def features_of_batch(self, samples: torch.Tensor, sizes: list[int], contexts: list[Any]) -> FeatureBatch:
        framing, maths, chunk_sizes = self.framing, self._maths, np.array(sizes)
        frames = framing.frames_in(chunk_sizes)
        unframed, total = chunk_sizes - frames * framing.hop, int(frames.sum())  # the samples after a chunk's last hop
        vectors = [unframed.cumsum() - unframed, frames, *self._rows(frames, contexts)]
        shifts, counts, *rows = uploaded(vectors, samples.device)
        starts = torch.arange(0, total * framing.hop, framing.hop, device=samples.device)
        starts += shifts.repeat_interleave(counts, output_size=total)
        if samples.is_cuda:
            starts = torch.nn.functional.pad(starts, (0, _fft_batch_size(total) - total))
        framed = samples.unfold(0, 1 + framing.length, 1).index_select(0, starts)
        lengths = [len(wanted) for wanted in contexts] if maths.has_steps else frames.tolist()
        return {UNNAMED: PackedFrames(maths.forward(framed, FrameSpan(*rows) if rows else None, total), lengths)}

    def _rows(self, frames: Int64, contexts: list[Any]) -> list[Int64]:
        """The fields of `FrameSpan` for chunks of so many frames, as far as the options need them."""
        if not self._maths.needs_rows:
            return []
        ends = frames.cumsum()
        first, unused = np.repeat(ends - frames, frames), np.empty(0, np.int64)
        if not self._maths.has_steps:
            return [first, unused, unused]
        skipped, counts = np.array([(wanted.start, len(wanted)) for wanted in contexts]).T
        return [first, np.repeat(ends - 1, frames), _runs(ends - frames + skipped, counts, self._maths.steps.stride)]

    def width(self, output: str = UNNAMED) -> int:
        return self.options.width

    def to(self, device: torch.device) -> None:
        super().to(device)
        self._maths.to(device)
