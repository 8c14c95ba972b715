"""Where a source gives no `feature_axis`, its arrays must show that the last axis holds the features.

They do if two of them are equally wide and differ in the axis before, which is then time. Values cannot show it:
whitened latents look alike along both axes, and padding gives each time step a mean of its own. Only Kaldi's format
says that rows are frames, so there it takes values to raise a doubt.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, ConfigError, first_few
from featstats_pl.config.source import SourceConfig
from featstats_pl.sources.entry import Entry
from featstats_pl.sources.stores.opening import OpenStore, Reading

_MOST_ARRAYS = 256  # nearly always, the second settles it
_MOST_VECTORS = 16  # which leave no choice
_MOST_CHANNELS = 8192  # a longer axis is time
_CHANNEL_CONTRAST = 3  # loudness alone makes the rows of log-mels differ about as much as their columns


def _first_arrays(entries: Iterable[Entry], store: OpenStore) -> Iterator[Array]:
    for entry in islice(entries, _MOST_ARRAYS):
        with suppress(BadItem):  # reading will name it, or skip it
            array = store.array(entry)
            if not array.is_frames:
                yield array.values


def _frames(array: Array) -> int:
    """How many it has if the last axis holds the features, by the nearest axis that is longer than 1."""
    return next((size for size in reversed(array.shape[:-1]) if size != 1), 1)


def _leaves_a_choice(array: Array) -> bool:
    if array.ndim < 2 or array.shape[-1] == 1 or not array.size or array.dtype.kind not in "fiub":
        return False
    is_embedding = _frames(array) == 1 and array.dtype.kind == "f"
    return not is_embedding and _frames(array) <= _MOST_CHANNELS


def _rows_look_like_frames(total: Array) -> bool:
    """`total` is the sum of some equal matrices. Loudness evens out in it, and the channels' own means do not."""
    return total.ndim == 2 and bool(total.mean(axis=1).std() <= _CHANNEL_CONTRAST * total.mean(axis=0).std())


def refuse_unclear_axis(entries: Iterable[Entry], source: SourceConfig, key: str, *, is_kaldi: bool) -> None:
    """`key` leads to the source in the config."""
    frames_by_width: dict[int, int] = {}
    unclear: dict[tuple[int, ...], None] = {}
    total: Array = np.zeros(())
    trusts_format = is_kaldi
    with OpenStore(Reading(source)) as store, suppress(BadItem):
        for count, array in enumerate(_first_arrays(entries, store)):
            if not unclear and array.ndim == 1 and count == _MOST_VECTORS:
                return
            if array.ndim < 2 or not array.size:
                continue
            frames = _frames(array)
            if frames_by_width.setdefault(array.shape[-1], frames) != frames:
                return
            if _leaves_a_choice(array):
                unclear[array.shape] = None
                trusts_format &= len(unclear) == 1 and array.dtype.kind == "f"
                if trusts_format:
                    total = total + array.astype(np.float64)
    if unclear and not (trusts_format and _rows_look_like_frames(total)):
        raise ConfigError(
            f"{key}.feature_axis: the shapes of its arrays, {first_few(map(list, unclear), 3)}, do not show that the "
            "last axis holds the features or codebooks. Set the source's feature_axis: -1 for [time, features], "
            "0 for [channels, time], or 1 for [1, channels, time]."
        )
