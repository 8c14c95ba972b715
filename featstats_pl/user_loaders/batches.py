"""The user's batches, taken apart into utterances without their padding."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import ConfigError
from featstats_pl.config.schema import BatchConfig
from featstats_pl.user_loaders.module_hooks import refuse_other_rate, through_hooks
from featstats_pl.user_loaders.remedies import batch_key

_LENGTHS = batch_key("lengths")


def _field(batch: Any, key: int | str, name: str) -> Any:
    """A key with dots leads into nested parts, unless the batch has that very key."""
    if isinstance(key, str) and "." in key and not (isinstance(batch, Mapping) and key in batch):
        for step in key.split("."):
            batch = _field(batch, int(step) if step.isdecimal() else step, name)
        return batch
    try:
        if isinstance(key, str) and not isinstance(batch, Mapping):
            return getattr(batch, key)
        return batch[key]
    except (KeyError, IndexError, AttributeError, TypeError):
        if isinstance(batch, Mapping):
            held = f"its keys are {', '.join(map(str, batch))}"
        else:
            held = f"it is a {type(batch).__name__}" + (f" of {len(batch)}" if isinstance(batch, tuple | list) else "")
        hint = " If nothing is padded, set it to None or null." if name == "lengths" else ""
        raise ConfigError(f"{batch_key(name)}: the batch has no {key!r}; {held}.{hint}") from None


def _array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.asarray(value)


def _time_first(row: Array, layout: str, channels: int) -> Array:
    """[T, channels] for BT, else [T, D]."""
    if channels > 1 and row.ndim == 2 and len(row) == channels:
        return row.T
    row = row[0] if row.ndim == len(layout) and len(row) == 1 else row  # one channel
    if row.ndim != len(layout) - 1 or row.dtype.kind not in "fiu":
        raise ConfigError(
            f"{batch_key('layout')} is {layout}, but one item of a batch is {row.dtype} of shape {list(row.shape)}."
        )
    return row[:, None] if layout == "BT" else row.T if layout == "BDT" else row


def _unpadded(rows: list[Array], lengths: Array, layout: str) -> list[Array]:
    longest = max(map(len, rows))
    if lengths.shape == (len(rows), longest) and longest > 1:  # an attention mask
        if lengths.dtype == bool and not lengths.all(axis=1).any():
            raise ConfigError(f"{_LENGTHS} is a mask, and no row is all True. It must be True where there is data.")
        return [row[mask != 0] for row, mask in zip(rows, lengths, strict=True)]
    if lengths.size != len(rows) or lengths.dtype.kind not in "fiu":
        raise ConfigError(f"{_LENGTHS} is {lengths.dtype} of shape {list(lengths.shape)}, for {len(rows)} items.")
    lengths = lengths.reshape(-1)
    if lengths.dtype.kind == "f" and lengths.max() <= 1:  # shares of the padded length, as in SpeechBrain
        lengths = np.rint(lengths.astype(np.float64) * longest)
    if (lengths % 1).any() or not all(0 <= length <= len(row) for row, length in zip(rows, lengths, strict=True)):
        raise ConfigError(
            f"{_LENGTHS} holds values from {lengths.min()} to {lengths.max()}, but with layout {layout} the "
            f"batch is {longest} steps long. Check the layout, and that the lengths count its steps."
        )
    if layout == "BT" and longest > 4000 and lengths.max() * 50 < longest:
        raise ConfigError(
            f"{_LENGTHS} reaches only {lengths.max()} of {longest} samples. Are they the labels' lengths?"
        )
    return [row[: int(length)] for row, length in zip(rows, lengths, strict=True)]


@dataclass(frozen=True)
class Unpacker:
    """Gives each utterance as [T, D], and waveforms as [T, channels]."""

    spec: BatchConfig
    module: Any = None  # the data module, whose hooks come first
    assumed_rate: int | None = None  # where the spec gives none
    channels: int = 1  # that the front end takes

    def of_batch(self, batch: Any) -> list[Array]:
        if batch is None:  # what collate functions give when they drop everything
            return []
        batch = through_hooks(batch, self.module)
        if self.assumed_rate:
            refuse_other_rate(batch, "batch", self.assumed_rate)
        if isinstance(batch, torch.Tensor | np.ndarray):
            batch = (batch,)
        values = _field(batch, self.spec.values, "values")
        items = map(_array, values) if isinstance(values, list | tuple) else np.atleast_1d(_array(values))
        rows = [_time_first(item, self.spec.layout, self.channels) for item in items]
        if self.spec.lengths is None or not rows:
            return rows
        lengths = _field(batch, self.spec.lengths, "lengths")
        if isinstance(lengths, Mapping):
            keys = ", ".join(f"{self.spec.lengths}.{key}" for key in lengths)
            raise ConfigError(f"{_LENGTHS} names a mapping. Choose from: {keys}.")
        return _unpadded(rows, _array(lengths), self.spec.layout)

    def utterances(self, batches: Iterable[Any]) -> Iterator[Array]:
        for batch in batches:
            yield from self.of_batch(batch)


def fingerprint(values: Array) -> int:
    data = np.ascontiguousarray(values).data
    return zlib.crc32(data) << 31 ^ zlib.adler32(data[:: max(1, len(data) // 8)].tobytes()) ^ len(values)
