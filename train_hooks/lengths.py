"""What a batch's lengths mean."""

from collections.abc import Callable

import torch
from torch import Tensor

_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # before torch 2.3
is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def can_look_at(values: Tensor) -> bool:
    """A graph that is being recorded has no values, and looking at those on a GPU would make the host wait for it."""
    return not _is_compiling() and not is_tracing() and values.is_cpu


def frame_counts(features: Tensor, lengths: Tensor) -> Tensor:
    """`lengths` on the device of features [..., T, D]. Floats of at most 1 are shares of T, as in SpeechBrain."""
    steps = features.shape[-2]
    if can_look_at(lengths) and (lengths > steps).any():
        raise ValueError(f"lengths must count frames, but reach {lengths.max()} where the features have {steps}.")
    lengths = lengths.to(features.device)
    if not lengths.is_floating_point():
        return lengths
    return torch.where(lengths.max() <= 1, (lengths.float() * steps).round(), lengths)
