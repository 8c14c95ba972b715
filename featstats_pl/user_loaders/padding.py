"""Catching padding in batches that are said to have none."""

from dataclasses import dataclass

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import ConfigError
from featstats_pl.user_loaders.remedies import batch_key

_FEWEST_SAMPLES = 160  # this many equal ones at an utterance's end look like padding
_FEWEST_FRAMES = 2
_PADDED_SHARE = 0.001  # of all steps


def _equal_steps_at_end(values: Array) -> int:
    fewest = _FEWEST_SAMPLES if values.shape[1] == 1 else _FEWEST_FRAMES
    if len(values) < fewest or not values.size:
        return 0
    # Padded waveforms give one frame over and over. So does silence in codes, whose padding is a single id.
    filler = values[-1] if values.dtype.kind == "f" else values[-1, -1]
    if (values[-fewest:] != filler).any():
        return 0
    others = np.flatnonzero((values != filler).any(axis=1))
    return len(values) - 1 - int(others.max(initial=-1))


@dataclass
class PaddingWatch:
    """Padding makes utterances equally long, so an end counts only if a neighbour has the same length."""

    steps: int = 0
    padded: int = 0
    _last_length: int = 0
    _waiting: int = 0  # the last utterance's end, unless it has been counted

    def see(self, values: Array) -> None:
        end = _equal_steps_at_end(values)
        if len(values) == self._last_length:
            self.padded += self._waiting + end
            self._waiting = 0
        else:
            self._waiting = end
        self._last_length = len(values)
        self.steps += len(values)

    def check(self) -> None:
        if self.padded > _PADDED_SHARE * self.steps:
            raise ConfigError(
                f"{self.padded / self.steps:.1%} of your batches look like padding: equally long utterances end in one "
                f"repeated value. Give the batch each utterance's length, and name it with {batch_key('lengths')}. "
                "If those ends are meant to count, give the full lengths."
            )
