"""Refusing what is not a batch of waveforms, with the step that would make it one."""

import torch
from torch import Tensor

from train_hooks.lengths import can_look_at, is_tracing

_WANTED = "Features takes waveforms, which must be floats [B, samples] in a tensor"


def _remedy_for_type(given: object) -> str:
    if hasattr(given, "features") and hasattr(given, "lengths"):
        return "Give batch.features and batch.lengths, from a loader with data.waveforms: true."
    if isinstance(given, (list, tuple)):
        return "Pad them with torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), and give their lengths second."
    if hasattr(given, "__array__"):
        return "Use torch.from_numpy."
    return "Give the decoded samples, and their lengths second."


def _remedy_for_shape(given: Tensor) -> str:
    if given.ndim < 2:
        return "For one utterance, give waveform[None]."
    if given.ndim == 3 and min(given.shape[1:]) <= 2:
        return "Choose one channel or take their mean, as in waveforms.mean(1) for [B, channels, samples]."
    return "If these are features, they need only Normalize; for samples from the loader, set data.waveforms: true."


def check_waveforms(waveforms: object) -> None:
    if not isinstance(waveforms, Tensor):
        raise TypeError(f"{_WANTED}, but got {type(waveforms).__name__}. {_remedy_for_type(waveforms)}")
    if waveforms.ndim != 2:
        raise ValueError(f"{_WANTED}, but got the shape {list(waveforms.shape)}. {_remedy_for_shape(waveforms)}")
    if not waveforms.is_floating_point():
        raise ValueError(f"{_WANTED}, but got {waveforms.dtype}. Scale them to [-1, 1], as in samples / 32768.")
    if waveforms.dtype not in (torch.float32, torch.float64):
        raise ValueError(
            f"waveforms were rounded to {waveforms.dtype}, whose noise the statistics do not know. Give float32: "
            "in Lightning, use a mixed precision such as bf16-mixed, or let the loader compute the features."
        )


def check_unpadded(waveforms: Tensor) -> None:
    """Without lengths to disagree with it, one recording as soundfile reads it would pass for many tiny ones."""
    if can_look_at(waveforms) and waveforms.shape[1] <= 2 < waveforms.shape[0]:
        shape = list(waveforms.shape)
        raise ValueError(f"{_WANTED}, but {shape} looks like [samples, channels]. Give waveform.mean(1)[None].")


def check_lengths(lengths: object, waveforms: Tensor) -> None:
    wanted = "lengths must be a tensor [B] that counts each waveform's samples"
    if not isinstance(lengths, Tensor):
        raise TypeError(f"{wanted}, but got {type(lengths).__name__}.")
    if is_tracing():  # its sizes are tensors, and it warns of each comparison
        return
    if lengths.ndim != 1 or lengths.shape[0] != waveforms.shape[0] or lengths.dtype == torch.bool:
        raise ValueError(f"{wanted}, but got {lengths.dtype} {list(lengths.shape)} for {list(waveforms.shape)}.")
    if not can_look_at(lengths):
        return
    if not ((lengths >= 0) & (lengths <= waveforms.shape[1])).all():
        raise ValueError(
            f"{wanted}, from 0 to {waveforms.shape[1]}, but they run from {lengths.min()} to {lengths.max()}."
        )
    if lengths.is_floating_point() and (lengths > 1).any() and lengths.frac().any():
        raise ValueError(f"{wanted}, but they have fractions. If they are seconds, multiply them by the sample rate.")
