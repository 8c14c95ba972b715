"""Frames of samples to features in torch, for any device. The pass and `train_hooks.Features` both run this."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstats_pl.config.frontend import LogMelOptions
from featstats_pl.frontends import tables
from featstats_pl.frontends.exact_module import ExactModule
from featstats_pl.frontends.framing import Framing
from featstats_pl.frontends.steps import FrameSpan, Steps


# The logs take `xp`, NumPy or torch: a device needs torch's, and on the CPU NumPy's are several times as fast.
def _ln(xp: Any, energies: Any, floor: float) -> Any:
    out = energies if xp is np else None  # torch may need them for a gradient
    return xp.log(xp.clip(energies, floor, math.inf, out=out), out=out)  # NumPy is faster with both bounds


def _ln_plus(xp: Any, energies: Any, floor: float) -> Any:
    return xp.log(energies + floor)


def _log10(xp: Any, energies: Any, floor: float) -> Any:
    return _ln(xp, energies, floor) / math.log(10)


def _rnnt_log(xp: Any, energies: Any, floor: float) -> Any:
    """Not monotonic: the recipe divides some values by e after taking their log, and models were trained so."""
    scaled = energies * 32767.0**2
    logs = xp.where(scaled > math.e, xp.log(xp.clip(scaled, 1.0, None)), scaled)
    return xp.where(logs <= math.e, logs / math.e, logs)


# name: (the function, which may overwrite a NumPy input; decibels of power in one unit of a feature)
LOGS: dict[str, tuple[Callable[[Any, Any, float], Any], float]] = {
    "ln": (_ln, 10 / math.log(10)),
    "ln_plus": (_ln_plus, 10 / math.log(10)),
    "whisper": (_log10, 40.0),
    "rnnt": (_rnnt_log, 10 / math.log(10)),
}


def whisper_range(xp: Any, logs: Any, peak: Any) -> Any:
    """What follows Whisper's log. `peak` is the utterance's greatest."""
    return (xp.maximum(logs, peak - 8) + 4) / 4


_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # older releases lack it


def _fourier(frames: Tensor, size: int) -> tuple[Tensor, ...]:
    """The real and the imaginary part. onnxruntime's FFT loses digits unless its size is a power of two."""
    if _is_exporting() and size.bit_count() > 1 and torch.onnx.is_in_onnx_export():
        basis = np.fft.rfft(np.eye(size))[: frames.shape[1]]
        return tuple(frames @ frames.new_tensor(part.copy()) for part in (basis.real, basis.imag))
    return torch.view_as_real(torch.fft.rfft(frames, size)).unbind(-1)


class MelMaths(ExactModule):
    """The number of operations does not depend on the number of utterances, and none waits for the device."""

    window: Tensor  # [frame length], with `scale` in it
    filters: Tensor  # [n_fft // 2 + 1, n_mels]

    def __init__(self, options: LogMelOptions) -> None:
        super().__init__()
        self.options, self.framing, self.steps = options, Framing.of(options), Steps(options)
        margin = self.framing.length - options.win_length
        window = np.pad(tables.window(options) * options.scale, (margin // 2, margin - margin // 2))
        self.window = torch.from_numpy(window).float()
        self.filters = torch.from_numpy(tables.mel_filters(options).T.copy()).float()
        self.has_steps = len(self.steps.chain) > 0
        self.needs_rows = self.has_steps or options.log == "whisper"

    def forward(self, frames: Tensor, rows: FrameSpan | None, count: int | None = None) -> Tensor:
        """[frames, 1 + frame length] to [rows, D]. May overwrite `frames`, whose column 0 precedes each frame.

        With a `count`, the frames beyond it only pad the FFT's batch.
        """
        energies = self._energies(frames)
        if count is not None:
            energies = energies[:count]
        values: Tensor = LOGS[self.options.log][0](torch, energies, self.options.log_floor)
        if rows is None:
            return values
        if self.options.log == "whisper":
            peaks = values.amax(1)
            peaks = peaks.scatter_reduce(0, rows.first, peaks, "amax").index_select(0, rows.first)
            values = whisper_range(torch, values, peaks[:, None])
        return self.steps.forward(values, rows) if self.has_steps else values

    def _energies(self, frames: Tensor) -> Tensor:
        options = self.options
        window = self.window.to(frames.device)
        filters = self.filters.to(frames.device)
        own = frames[:, 1:]
        if options.remove_dc:
            frames = frames - own.mean(dim=1, keepdim=True)
            own = frames[:, 1:]
        if options.preemphasis:
            if options.preemphasis_per_frame:
                frames[:, 0] = frames[:, 1]
            own = torch.sub(own, frames[:, :-1], alpha=options.preemphasis)
        real, imaginary = _fourier(own * window, options.n_fft)
        if options.spectrum == "magnitude" and not options.magnitude_offset and real.requires_grad:
            return torch.complex(real, imaginary).abs() @ filters  # a square root has no slope at zero
        spectrum = (real * real).addcmul_(imaginary, imaginary)
        if options.spectrum == "magnitude":
            spectrum.add_(options.magnitude_offset).sqrt_()
        return spectrum @ filters
