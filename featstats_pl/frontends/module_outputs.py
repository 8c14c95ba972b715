"""Reading what a user's module returns: which axes hold time and the features, and which frames count."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from featstats_pl.base.errors import ConfigError

WHAT_TO_RETURN = (
    "Return the features alone if every frame counts, or else (features, their number of frames) or "
    "(features, a mask with 0 or 1 for each frame). A module that you cannot edit needs a small one around it."
)
_SPARE_FRAMES = 2  # by which a module's own formula for its lengths may overshoot
_LEAST_PADDING = 16  # equal values at a vector's end, which an embedding does not have by chance


class Unfit(ValueError):
    """What a module returned, where that is not features."""


class Returned(NamedTuple):
    features: Tensor
    second: Any  # what came with them, if anything


class ModuleOutput(NamedTuple):
    time_axis: int | None  # None if the shape is the same for any audio, as a speaker's embedding is
    feature_axis: int | None  # None if all axes but time hold features
    width: int
    counts_by: Literal["lengths", "mask"] | None

    def frames(self, features: Tensor) -> Tensor:
        """[frames, D], with those that do not count."""
        if not features.numel():
            return features.new_empty((0, self.width))
        if self.feature_axis is not None:
            features = features.movedim(self.feature_axis, -1)
            features = features.reshape(-1, features.shape[-1]).contiguous()
        else:
            features = features[None] if self.time_axis is None else features.movedim(self.time_axis, 0)
            features = features.reshape(len(features), -1).contiguous()
        if features.shape[1] != self.width:
            raise ValueError(f"its frames have {features.shape[1]} values, but had {self.width} in the trial run")
        return features.float() if features.is_floating_point() and features.element_size() < 4 else features

    def counted_steps(self, second: Any, features: Tensor) -> Tensor:
        """By its lengths or mask: bool along the time axis, on the features' device."""
        if not features.numel():
            return features.new_empty(0, dtype=torch.bool)
        assert self.time_axis is not None
        steps = features.shape[self.time_axis]
        given = torch.as_tensor(second, device=features.device)
        if self.counts_by == "lengths":
            return torch.arange(1, steps + 1, device=features.device) <= given.reshape(())
        if given.numel() != steps:
            raise ValueError(f"its mask is {list(given.shape)}, but it has {steps} frames")
        if not is_zero_or_one(given):
            raise ConfigError(f"returns a mask with values other than 0 and 1. {WHAT_TO_RETURN}")
        return given.reshape(-1).bool()

    def for_each_frame(self, steps: Tensor, features: Tensor) -> Tensor:
        """`counted_steps` to bool [frames]. With a feature axis, a step in time may have several frames."""
        if self.feature_axis is None or not len(steps):
            return steps
        along_time = [-1 if axis == self.time_axis else 1 for axis in range(features.ndim)]
        return steps.reshape(along_time).expand(features.shape).select(self.feature_axis, 0).flatten()


def as_numbers(value: Any) -> Tensor:
    """Empty for what is not numbers."""
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return torch.empty(0)


def is_zero_or_one(values: Tensor) -> bool:
    return values.dtype == torch.bool or bool(((values == 0) | (values == 1)).all())


def _counts_by(short: Returned, long: Returned) -> Literal["lengths", "mask"] | None:
    """Lengths are one whole number that grows with the audio, which a loss or a sample rate is not."""
    few, many = as_numbers(short.second), as_numbers(long.second)
    if (many.numel() > 1 or (many.dtype == torch.bool and many.ndim)) and is_zero_or_one(many):
        return "mask"
    return "lengths" if few.numel() == many.numel() == 1 and few % 1 == many % 1 == 0 and few < many else None


def _checked_feature_axis(axis: int, short: torch.Size, long: torch.Size) -> int:
    """Counted from 0."""
    is_fixed = -len(long) <= axis < len(long) and short[axis] == long[axis]
    if axis > 0 and long[:1] != (1,) and (len(long) > 2 or not is_fixed):
        # torch's convolutions also run without a batch axis, and the number would then mean the next axis.
        raise Unfit(f"{list(long)}, without the batch axis that frontend.feature_axis counts (or count from -1)")
    if not is_fixed:
        raise ConfigError(
            f"gives {list(short)} for 1 s and {list(long)} for more, so frontend.feature_axis cannot be {axis}. "
            "Name an axis whose size stays the same, with the batch axis as 0."
        )
    return axis % len(long)


def _ends_in_padding(features: Tensor, axis: int) -> bool:
    size = features.shape[axis]
    end = features.movedim(axis, 0)[-max(_LEAST_PADDING, size // 4) :]
    return size > _LEAST_PADDING and bool(torch.isclose(end, end[:1], equal_nan=True).all())


def _is_of_whole_utterance(returned: Returned, feature_axis: int | None) -> bool:
    """Whether a shape that does not grow is an embedding's. It may also be of padded frames, or of their lengths."""
    features = returned.features
    others = [axis for axis, size in enumerate(features.shape) if size > 1 and axis != feature_axis]
    if returned.second is not None or not features.numel() or any(_ends_in_padding(features, axis) for axis in others):
        return False
    is_whole_numbers = not features.is_floating_point() or not (features % 1).any()
    if feature_axis is not None and features.numel() > 1:
        return True
    return len(others) <= 1 and not is_whole_numbers


def read_output(name: str, short: Returned, long: Returned, seconds: int, feature_axis: int | None) -> ModuleOutput:
    """From what it returns for 1 s and for `seconds`. If it pads, time is the axis that fits its lengths or mask."""
    counts_by = _counts_by(short, long)
    shape = long.features.shape
    if feature_axis is not None:
        feature_axis = _checked_feature_axis(feature_axis, short.features.shape, shape)
    axes = [axis for axis, size in enumerate(short.features.shape) if shape[axis] > size]
    if counts_by and not axes:
        second = as_numbers(long.second)
        axes = [
            axis
            for axis, size in enumerate(shape)
            if axis != feature_axis and (size == second.numel() if counts_by == "mask" else size >= int(second))
        ]
    is_embedding = shape == short.features.shape and _is_of_whole_utterance(short, feature_axis)
    if len(axes) != 1 and not is_embedding:
        shapes = f"{list(short.features.shape)} for 1 s and {list(shape)} for {seconds} s"
        raise Unfit(f"'{name}' as {shapes}" if name else shapes)
    steps = shape[axes[0]] if axes else 1
    width = shape.numel() // steps if feature_axis is None else shape[feature_axis]
    if long.second is not None:
        _check_second(long, counts_by, steps)
    return ModuleOutput(axes[0] if axes else None, feature_axis, width, counts_by)


def _check_second(returned: Returned, counts_by: str | None, frames: int) -> None:
    """What we cannot read may be the module's way of marking its padding, so it is never passed over."""
    second = as_numbers(returned.second)
    if counts_by == "lengths" and int(second) <= frames + _SPARE_FRAMES:
        return
    if counts_by == "mask" and second.numel() == frames:
        return
    if counts_by == "mask" and second.numel() == returned.features.numel():
        raise ConfigError("returns a mask of single values. Return one of whole frames, such as mask.all(dim).")
    what = f"a tensor {list(second.shape)}" if second.numel() > 1 else repr(returned.second)[:40]
    raise ConfigError(f"returns {what} beside {frames} frames, which does not say which count. {WHAT_TO_RETURN}")
