"""Leaving out the frames that only pad a stored array, where a mask or a count beside it says which they are."""

from collections.abc import Callable
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import ConfigError
from featstats_pl.config.source import Columns

# (its role, its name, its values, whether `columns` names it). A plain tuple, since listings marshal it.
Padding = tuple[str, str, Any, bool]

MASK_NAMES = ("padding_mask", "attention_mask", "mask", "pad_mask", "frame_mask", "latent_mask")
COUNT_NAMES = ("lengths", "length", "n_frames", "num_frames", "seq_len", "feat_len", "feats_lengths", "latent_length")
ROLES = ("mask", "padding", "frames")
_SETTLE = (
    "In the source's columns, set mask: NAME if 1 marks a real frame, padding: NAME if 1 marks padding, frames: NAME "
    "if it counts the real frames, or mask: none to count every frame."
)


def _given(columns: Columns | None) -> dict[str, str]:
    return {role: getattr(columns, role) for role in ROLES if getattr(columns, role, None)}


def padding_names(columns: Columns | None) -> tuple[str, ...]:
    return *_given(columns).values(), *MASK_NAMES, *COUNT_NAMES


def find_padding(columns: Columns | None, *holders: Callable[[str], Any]) -> Padding | None:
    """Each holder gives the value of a name, or None."""
    given = _given(columns)
    usual = [("mask", name) for name in MASK_NAMES] + [("frames", name) for name in COUNT_NAMES]
    for role, name in given.items() or usual:
        for holder in holders:
            values = None if name.lower() == "none" else holder(name)
            if values is not None:
                return role, name, values, bool(given)
    return None


def _below_counts(counts: Array, name: str, shape: tuple[int, ...], is_named: bool) -> Array | None:
    """A count is for the one axis of time, or there is one for each row of a batch."""
    sizes = [size for size in shape if size != 1] or [1]
    is_sound = counts.ndim < 2 and not (counts % 1).any() and counts.size == np.prod(sizes[:-1])
    if is_named and is_sound and counts.min() >= 0 and counts.max() <= sizes[-1]:
        mask: Array = np.arange(sizes[-1]) < counts[..., None]
        return mask
    if is_named or (is_sound and 0 < counts.min() < sizes[-1]):
        raise ConfigError(f"{name} is {counts.tolist()!s:.40}, beside frames of shape {list(shape)}. {_SETTLE}")
    return None


def real_frames(padding: Padding | None, columns: Columns | None, shape: tuple[int, ...]) -> Array | None:
    """bool [frames], or None if all are real. `shape` is the array's, without the axis of features."""
    if padding is None:
        for name in _given(columns).values():
            if name.lower() != "none":
                raise ConfigError(f"The source's columns names {name}, but an array has none beside it.")
        return None
    role, name, values, is_named = padding
    try:
        numbers = np.asarray(values, np.float64).squeeze()
    except (TypeError, ValueError):
        numbers = np.array(np.nan)  # which fits no role
    mask = _below_counts(numbers, name, shape, is_named) if role == "frames" else np.atleast_1d(numbers)
    if mask is None:
        return None
    if not np.isin(mask, (0, 1)).all():
        raise ConfigError(f"{name} holds other values than 0 and 1. {_SETTLE}")
    mask = (mask == (role != "padding")).squeeze()
    if mask.shape != tuple(size for size in shape if size != 1):
        if mask.ndim != 1 or shape.count(mask.size) != 1:
            raise ConfigError(f"{name} has shape {list(mask.shape)}, and the frames {list(shape)}. {_SETTLE}")
        spread = [size if size == mask.size else 1 for size in shape]
        mask = np.broadcast_to(mask.reshape(spread), shape)
    # Toolkits differ in what 1 means. Real frames that come first and padding after leave no doubt.
    in_order = np.atleast_1d(numbers)
    is_plain = in_order[..., :1].all() and (np.diff(in_order) <= 0).all()
    if not is_named and name != "attention_mask" and not is_plain:
        raise ConfigError(f"{name} does not show whether 1 marks a real frame or padding. {_SETTLE}")
    return mask.reshape(-1)
