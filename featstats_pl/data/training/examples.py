"""The reader's chunks, joined into the whole utterances that training takes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, NothingToCount
from featstats_pl.base.streams import joined
from featstats_pl.data.reader import TOO_SHORT, Augmenter, End, Reader
from featstats_pl.data.task import Task
from featstats_pl.frontends.base import UNNAMED, Chunk, Features
from featstats_pl.stats.sums import NOT_FINITE, is_finite
from featstats_pl.stats.utterance import Skip, Utterance


class Example(NamedTuple):
    """A whole utterance, for training."""

    values: dict[str, Array]  # by output: float32 or int64 [frames, D], or float32 [samples] for a waveform
    utterance: Utterance
    source: str


def examples(
    reader: Reader, task: Task, augment: Augmenter | None = None, *, waveforms: bool = False
) -> Iterator[tuple[int | None, Example | Skip | None]]:
    """(position, the whole item or why it was skipped). None is a filtered item, or a lost shard's position."""
    parts: list[Features] = []
    for event in reader.events(task, augment, cut=False) if waveforms else reader.features(task, augment):
        if isinstance(event, Utterance):
            yield event.position, _example(reader, event, parts, task.shard.source)
            parts = []
        elif isinstance(event, End):
            if event.lost:
                yield None, event.lost
        else:
            parts.append({UNNAMED: event.samples} if isinstance(event, Chunk) else event)


def _example(reader: Reader, utterance: Utterance, parts: list[Features], source: str) -> Example | Skip | None:
    names = parts[0] if parts else ()
    values = {name: joined(part[name] for part in parts if len(part[name])) for name in names}
    if not any(map(len, values.values())):
        reader.reject(utterance, NothingToCount(TOO_SHORT))
    elif not all(map(is_finite, values.values())):
        reader.reject(utterance, BadItem(NOT_FINITE))
    if utterance.filtered_by or utterance.skip:
        return utterance.skip
    return Example({name: _for_torch(one) for name, one in values.items()}, utterance, source)


def _for_torch(values: Array) -> Array:
    """With memory of its own, which outlives the file that stored features were mapped from."""
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=not values.flags.owndata)
