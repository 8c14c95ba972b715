"""Applying the statistics."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from featstats_pl.base.compat import compile_misses_attribute_changes
from featstats_pl.frontends.exact_module import ExactModule
from train_hooks.lengths import frame_counts


def _valid_frames(features: Tensor, lengths: Tensor | None) -> Tensor:
    """bool [..., T, 1]."""
    if lengths is None:
        return torch.ones_like(features[..., :1], dtype=torch.bool)
    steps = torch.arange(features.shape[-2], device=features.device)
    counts = frame_counts(features, lengths)
    return steps[:, None] < counts.reshape(list(counts.shape) + [1] * (features.ndim - counts.ndim))


def _by_utterance(features: Tensor, valid: Tensor) -> Tensor:
    """Each bin by its own mean and population deviation over the utterance. A constant bin gives 0."""
    frames = valid.sum(dim=-2, keepdim=True).clamp_min(1)
    centred = torch.where(valid, features - features[..., :1, :], 0)  # exactly zero if the bin is constant
    centred = torch.where(valid, centred - centred.sum(dim=-2, keepdim=True) / frames, 0)
    var = centred.square().sum(dim=-2, keepdim=True) / frames
    return centred * torch.where(var > 0, var, 1).rsqrt()


class Normalize(ExactModule):
    """(features - mean) / deviation for each bin, with padding left at zero.

    The statistics travel in checkpoints, and stay float32 at any precision. Made without any, it takes them from a
    checkpoint or from `StatsCallback`, which gives it those of its `output` and `group`.

    `axis` is the features' axis, and time is the last of the others: -1 for [B, T, D], 1 for [B, D, T] or
    [B, D, H, T], and None for one value a frame, [B, T].

    Example:
        >>> import torch
        >>> from train_hooks import Normalize
        >>> normalize = Normalize(mean=[1.0], var=[4.0])  # or Normalize.from_dir("stats")
        >>> normalize(torch.tensor([[[3.0], [5.0], [9.0]]]), torch.tensor([2])).flatten()
        tensor([1., 2., 0.])
    """

    mean: Tensor
    std: Tensor
    ratio: Tensor
    in_checkpoints = ("mean", "std")

    def __init__(
        self,
        mean: Any = None,
        var: Any = None,
        *,
        axis: int | None = -1,
        output: str | None = None,
        group: str | None = None,
    ) -> None:
        """`mean` and `var` are [D]."""
        super().__init__()
        self.axis, self.output, self.group = axis, output, None if group is None else str(group)
        self.mean = torch.empty(0, dtype=torch.float32)
        self.std = torch.empty(0, dtype=torch.float32)
        # A tensor, so that a compiled model is not compiled again for each step's value.
        self.ratio = torch.ones((), dtype=torch.float32)
        self._blending = compile_misses_attribute_changes()
        if mean is not None or var is not None:
            self.set_statistics(mean, var)

    @classmethod
    def from_dir(
        cls,
        folder: str | os.PathLike[str],
        *,
        axis: int | None = -1,
        output: str | None = None,
        group: str | None = None,
    ) -> Self:
        """From an output folder, or from another toolkit's file of statistics or the folder that holds it."""
        from featstats_pl.output.reference import chosen_moments, load_statistics  # a shipped model does without

        moments = chosen_moments(load_statistics(folder), output, group)
        normalize = cls(moments.mean, moments.var)  # a subclass may take no more than these
        normalize.axis, normalize.output, normalize.group = axis, output, None if group is None else str(group)
        return normalize

    def set_statistics(self, mean: Any, var: Any) -> None:
        """A bin without variance is only shifted."""
        mean, var = torch.as_tensor(mean, dtype=torch.float64), torch.as_tensor(var, dtype=torch.float64)
        if mean.ndim != 1 or mean.shape != var.shape or not (torch.isfinite(mean + var).all() and (var >= 0).all()):
            raise ValueError("mean and var must be finite vectors of one length, and var cannot be negative.")
        std = var.sqrt().float()
        self.mean, self.std = mean.float().to(self.mean.device), torch.where(std > 0, std, 1).to(self.std.device)

    def set_ratio(self, ratio: float) -> None:
        """In training mode, give `ratio` x data-set-normalised + (1 - `ratio`) x utterance-normalised."""
        if not 0 <= ratio <= 1:
            raise ValueError(f"The ratio must be from 0 to 1, but is {ratio}.")
        self.ratio.fill_(ratio)
        self._blending = bool(ratio < 1) or compile_misses_attribute_changes()

    def _bins_last(self, features: Tensor) -> Tensor:
        """[..., T, D], in at least float32."""
        bins, axis = len(self.mean), self.axis
        if not bins:
            raise RuntimeError("Normalize has no statistics. Use Normalize.from_dir, a checkpoint, or StatsCallback.")
        moved = features[..., None] if axis is None else features.movedim(axis, -1)
        if moved.shape[-1] != bins:
            raise ValueError(
                f"Features must be {bins} wide with axis={axis}, but are {list(features.shape)}. "
                "Normalize's axis says where their bins are."
            )
        return moved if moved.dtype == torch.float64 else moved.float()  # torch 2.1 cannot compile promote_types

    def _bins_back(self, values: Tensor) -> Tensor:
        axis = self.axis
        return values[..., 0] if axis is None else values.movedim(-1, axis)

    def _normalized_alone(self, wide: Tensor, valid: Tensor) -> Tensor:
        """The axes before the features' count utterances, and those after it lie within one."""
        axis = self.axis
        first = wide.ndim - 2 if axis is None else min(axis % wide.ndim, wide.ndim - 2)
        valid = valid.expand_as(wide[..., :1])
        return _by_utterance(wide.flatten(first, -2), valid.flatten(first, -2)).reshape(wide.shape)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> Tensor:
        """features [B, T, D], or as `axis` says, and lengths [B], to the same shape and type."""
        wide = self._bins_last(features)
        valid = _valid_frames(wide, lengths)
        normalized = (wide - self.mean.to(wide.device)) / self.std.to(wide.device)
        if self.training and self._blending:
            ratio = self.ratio.to(wide.device)
            normalized = ratio * normalized + (1 - ratio) * self._normalized_alone(wide, valid)
        dtype = features.dtype if features.is_floating_point() else wide.dtype
        return self._bins_back(torch.where(valid, normalized, 0).to(dtype))

    def inverse(self, normalized: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Undoes the data set normalisation; a blend cannot be undone."""
        wide = self._bins_last(normalized)
        restored = wide * self.std.to(wide.device) + self.mean.to(wide.device)
        return self._bins_back(torch.where(_valid_frames(restored, lengths), restored, 0).to(normalized.dtype))

    def extra_repr(self) -> str:
        chosen = {"axis": self.axis != -1, "output": self.output is not None, "group": self.group is not None}
        return f"{len(self.mean)} bins" + "".join(
            f", {name}={getattr(self, name)!r}" for name in chosen if chosen[name]
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = {"axis": -1, "output": None, "group": None}  # 0.1.0 pickled none of these
        super().__setstate__(defaults | state)


def normalizers_in(model: nn.Module, needed_by: str) -> list[Normalize]:
    found = [module for module in model.modules() if isinstance(module, Normalize)]
    if not found:
        raise ValueError(f"{needed_by} needs a train_hooks.Normalize among the model's modules.")
    return found
