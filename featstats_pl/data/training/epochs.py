"""The batches of an epoch, or of what is left of one. Every rank works them out alone, from the seed and the corpus."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Int64
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.data.training.batching import BatchLayout, PackedEpoch, PackingRules, fewest_steps, pack
from featstats_pl.data.training.draws import Draws, Mixer

log = logging.getLogger(__name__)

_MOST_TRIALS = 24  # epochs that are planned to find the number of steps
_TRIAL_DRAWS = 50_000  # in all of them. Larger epochs vary less, so they need fewer
_SPARE_STEPS = 0.005
_MOST_SHUFFLES = 50
_EPOCH, _TRIAL, _REST = range(3)  # keep their random numbers apart


class EpochPart(NamedTuple):
    """A part of an epoch that ran with one layout. A new one begins where a run resumes with another."""

    layout: BatchLayout
    steps: int  # that it was planned to take
    done: int


class Planned(NamedTuple):
    draws: Draws
    packed: PackedEpoch


class Epochs:
    def __init__(self, mixer: Mixer, rules: PackingRules | None = None) -> None:
        self.mixer = mixer
        self.corpus = mixer.corpus
        self.rules = rules or PackingRules()
        self._steps: dict[BatchLayout, int] = {}

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.mixer.seed or 0, *key])

    def _pack(self, draws: Draws, chosen: Int64, layout: BatchLayout, steps: int, *key: int) -> PackedEpoch:
        generator = None if self.mixer.seed is None else self._generator(*key, 1)
        return pack(draws, chosen, layout, steps, streamed=self.corpus.streamed, generator=generator, rules=self.rules)

    def _steps_for(self, draws: Draws, chosen: Int64, layout: BatchLayout, at_least: int, *key: int) -> int:
        steps = max(at_least, fewest_steps(draws, chosen, layout))
        while layout.batch_duration and not (packed := self._pack(draws, chosen, layout, steps, *key)).fits:
            steps = max(steps + 1, math.ceil(packed.needed / layout.ranks), int(steps * (1 + _SPARE_STEPS)))
        return steps

    def steps(self, layout: BatchLayout) -> int:
        """Of every epoch, since Lightning and learning-rate schedules ask only once."""
        if layout not in self._steps:
            varies, steps, drawn = layout.batch_duration and self.mixer.seed is not None, 0, 0
            for trial in range(_MOST_TRIALS if varies else 1):
                draws = self.mixer.draw(None, self._generator(_TRIAL, trial, 0))
                steps = self._steps_for(draws, np.arange(len(draws)), layout, steps, _TRIAL, trial)
                if (drawn := drawn + len(draws)) > _TRIAL_DRAWS:
                    break
            self._steps[layout] = int(steps * (1 + _SPARE_STEPS)) if varies else steps
        return self._steps[layout]

    def _whole(self, epoch: int, layout: BatchLayout, steps: int) -> Planned:
        """The rare shuffle that needs more steps gives way to another. If none fits, an earlier epoch stands in."""
        epoch = 0 if self.mixer.seed is None else epoch
        for stand_in in range(epoch, -1, -1):
            for shuffle in range(_MOST_SHUFFLES):
                key = _EPOCH, epoch, epoch - stand_in, shuffle
                draws = self.mixer.draw(stand_in, self._generator(*key, 0))
                if (packed := self._pack(draws, np.arange(len(draws)), layout, steps, *key)).fits:
                    return Planned(draws, packed)
            log.warning("The utterances of epoch %d do not fit in %d steps; those before stand in.", stand_in, steps)
        raise FeatstatsError(f"No shuffle of the data fits in {steps} steps. Try another data.seed.")

    def plan(self, epoch: int, legs: Sequence[EpochPart]) -> Planned:
        """Of the last leg."""
        draws, packed = self._whole(epoch, legs[0].layout, legs[0].steps)
        for number, leg in enumerate(legs[1:], 1):
            left = _left(packed, legs[number - 1].done)
            packed = self._pack(draws, left, leg.layout, leg.steps, _REST, epoch, number)
        return Planned(draws, packed)

    def continued(self, epoch: int, legs: Sequence[EpochPart], layout: BatchLayout) -> tuple[EpochPart, ...]:
        """The legs with which the epoch goes on in `layout`."""
        if not any(leg.done for leg in legs):
            return (EpochPart(layout, self.steps(layout), 0),)
        if legs[-1].layout == layout:
            return tuple(legs)
        draws, packed = self.plan(epoch, legs)
        steps = self._steps_for(draws, _left(packed, legs[-1].done), layout, 0, _REST, epoch, len(legs))
        return (*legs, EpochPart(layout, steps, 0))


def _left(packed: PackedEpoch, done: int) -> Int64:
    batches = [batch for of_rank in packed.batches for batch in of_rank[done:]]
    return np.sort(np.concatenate([np.empty(0, np.int64), *batches]))
