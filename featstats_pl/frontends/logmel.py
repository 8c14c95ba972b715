"""The log-mel pipeline behind every preset."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from featstats_pl.arrays import Array, Float32
from featstats_pl.frontends import tables
from featstats_pl.frontends.base import FrontEnd
from featstats_pl.frontends.framing import Framing
from featstats_pl.frontends.mel_kernel import KernelPlan, fft_tables, filter_bands, mel_energies
from featstats_pl.frontends.options import LogMelOptions
from featstats_pl.streams import joined

MAGNITUDE_OFFSET = 1e-9


# The logs take `xp`, NumPy or torch: a device needs torch's, and on the CPU NumPy's are several times as fast.
def _ln(xp: Any, energies: Any, floor: float) -> Any:
    return xp.log(xp.clip(energies, floor, None, out=energies), out=energies)


def _whisper_log(xp: Any, energies: Any, floor: float) -> Any:
    logs = _ln(xp, energies, floor) / math.log(10)
    return (xp.maximum(logs, logs.max() - 8) + 4) / 4


def _rnnt_log(xp: Any, energies: Any, floor: float) -> Any:
    """Not monotonic: the recipe divides some values by e after taking their log, and models were trained so."""
    scaled = energies * 32767.0**2
    logs = xp.where(scaled > math.e, xp.log(xp.clip(scaled, 1.0, None)), scaled)
    return xp.where(logs <= math.e, logs / math.e, logs)


# name: (the function, which may overwrite its input; decibels of power in one unit of its output)
LOGS: dict[str, tuple[Callable[[Any, Any, float], Any], float]] = {
    "ln": (_ln, 10 / math.log(10)),
    "whisper": (_whisper_log, 40.0),
    "rnnt": (_rnnt_log, 10 / math.log(10)),
}


class LogMel(FrontEnd):
    options: LogMelOptions

    def __init__(self, options: LogMelOptions) -> None:
        self.options = options
        self.framing = Framing.of(options)
        margin = self.framing.length - options.win_length
        window = np.pad(tables.window(options) * options.scale, (margin // 2, margin - margin // 2)).astype(np.float32)
        filters = tables.mel_filters(options).astype(np.float32)
        self.empty_filters: list[int] = np.flatnonzero(~filters.any(axis=1)).tolist()
        self.axis = {
            "hz": tables.filter_corners(options)[1:-1].round(2).tolist(),
            "decibels": LOGS[options.log][1] * (2 if options.spectrum == "magnitude" else 1),
        }
        self._window, self._filters = torch.from_numpy(window), torch.from_numpy(filters.T.copy())
        self._plan = KernelPlan(
            window,
            options.hop_length,
            options.remove_dc,
            options.preemphasis,
            options.preemphasis_per_frame,
            MAGNITUDE_OFFSET if options.spectrum == "magnitude" else -1.0,
            *fft_tables(options.n_fft),
            *filter_bands(filters),
        )

    def cut(self, blocks: Iterable[Float32]) -> Iterator[Float32]:
        needs_whole_utterance = self.options.log == "whisper"
        return self.framing.cut([joined(blocks)] if needs_whole_utterance else blocks)

    def compute(self, chunk: Float32) -> Array:
        if self.options.n_fft % 2:  # the kernel pairs up samples
            return super().compute(chunk)
        energies = np.empty((self.framing.frames_in(len(chunk)), self.options.n_mels), np.float32)
        mel_energies(chunk, self._plan, energies)
        with np.errstate(all="ignore"):  # values that overflow are refused when they are summed
            return np.asarray(self._log(np, energies))

    def compute_batch(self, chunks: list[torch.Tensor]) -> list[torch.Tensor]:
        options = self.options
        framed = [chunk.unfold(0, 1 + self.framing.length, self.framing.hop) for chunk in chunks]
        frames = torch.cat(framed)  # column 0 is the sample before the frame
        if options.remove_dc:
            frames -= frames[:, 1:].mean(dim=1, keepdim=True)
        if options.preemphasis_per_frame:
            frames[:, 0] = frames[:, 1]
        frames = torch.sub(frames[:, 1:], frames[:, :-1], alpha=options.preemphasis).mul_(self._window)
        transform = torch.fft.rfft(frames, options.n_fft)
        spectrum = transform.real.square().addcmul_(transform.imag, transform.imag)
        if options.spectrum == "magnitude":
            spectrum.add_(MAGNITUDE_OFFSET).sqrt_()
        energies = spectrum @ self._filters
        return [self._log(torch, part) for part in energies.split([len(part) for part in framed])]

    def _log(self, xp: Any, energies: Any) -> Any:
        return LOGS[self.options.log][0](xp, energies, self.options.log_floor)

    def to(self, device: torch.device) -> None:
        super().to(device)
        self._window, self._filters = self._window.to(device), self._filters.to(device)
