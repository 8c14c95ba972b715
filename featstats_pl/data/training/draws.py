"""Which utterances an epoch holds, in what order and at what speed. It does not depend on the ranks or the workers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array, Float64, Int64
from featstats_pl.config.augment import OWN_SPEED, Augment, Speed
from featstats_pl.data.training.augment import draw_speeds
from featstats_pl.data.training.corpus import Corpus

_ROUNDED_UP_SECONDS = 1 / 8000  # resampling may add a sample
_ROUNDING = 1e-6  # so that an error in a float's last digit does not cost an utterance


@dataclass(frozen=True)
class Draws:
    """The arrays are [draws]. A visit is one reading of a run; its draws come in the run's own order."""

    item: Int64  # in the corpus
    visit: Int64
    stream: Int64  # a mixture has one stream for each source
    speed: Int64  # in hundredths
    length: Float64  # at that speed, and cropped
    seekable: Array  # bool

    def __len__(self) -> int:
        return len(self.item)


def _shuffled(items: Int64, corpus: Corpus, generator: np.random.Generator) -> Int64:
    """Whole runs change places. `items` ascend."""
    runs = np.cumsum(np.diff(corpus.run_of[items], prepend=-1) != 0) - 1
    return items[np.argsort(generator.permutation(runs[-1] + 1)[runs], kind="stable")] if len(items) else items


class Mixer:
    """Draws epochs. `times_seen` is by source, as `Mixture.times_seen` gives it; None is every utterance once.

    For the fraction in 2.5 times, each epoch takes the next half of a fixed, shuffled ring of the source. All its
    utterances are therefore seen equally often, which is what the pass assumes.
    """

    def __init__(
        self, corpus: Corpus, seed: int | None, times_seen: Mapping[str, float] | None, augments: Mapping[str, Augment]
    ) -> None:
        """Without a `seed`, every epoch is the corpus in its own order. `augments` are by source."""
        self.corpus = corpus
        self.seed = seed
        self.times_seen = times_seen
        self.augments = augments
        of_sources = [augments.get(name) or Augment() for name in corpus.sources]
        self._longest = np.array([one.crop.seconds if one.crop else np.inf for one in of_sources])
        self._sources_by_speed: dict[str, tuple[Speed, list[int]]] = {}
        for number, one in enumerate(of_sources):
            if one.speed:
                self._sources_by_speed.setdefault(one.speed.model_dump_json(), (one.speed, []))[1].append(number)
        self._streams = [(np.arange(len(corpus)), 1.0)]
        if times_seen:
            self._streams = [
                (np.flatnonzero(corpus.source_of == corpus.sources.index(name)), times)
                for name, times in times_seen.items()
            ]

    def longest_lengths(self) -> Array:
        """[utterances]: at the slowest speed, and cropped."""
        slowest = np.ones(len(self.corpus.sources))
        for speed, sources in self._sources_by_speed.values():
            slowest[sources] = min(1, *(speed.rates or [speed.min_rate]))
        source = self.corpus.source_of
        longest: Array = np.minimum(self.corpus.lengths / slowest[source], self._longest[source])
        return longest

    def lengths_record(self) -> Any:
        """What changes the lengths that are planned. Settings that are off, or the same for all, leave no trace."""
        speeds = [(speed.model_dump(exclude_none=True), sources) for speed, sources in self._sources_by_speed.values()]
        if np.isfinite(self._longest).any() or any(len(sources) < len(self._longest) for _, sources in speeds):
            return speeds, self._longest.astype(str).tolist()
        return speeds[0][0] if speeds else None

    def _fraction(self, number: int, epoch: int | None) -> Int64:
        items, times = self._streams[number]
        step = (times - math.floor(times + _ROUNDING / len(items))) * len(items)
        if step < _ROUNDING:
            return items[:0]
        ring = _shuffled(items, self.corpus, np.random.default_rng([self.seed or 0, number]))
        if epoch is None:
            count = math.ceil(step - _ROUNDING)
            before = np.cumsum(np.append(0, np.tile(self.corpus.lengths[ring], 2)), dtype=np.float64)
            start = int(np.argmax(before[count:] - before[: len(before) - count]))
        else:
            start, stop = (math.floor(one * step + _ROUNDING) for one in (epoch, epoch + 1))
            count = min(stop - start, math.ceil(step - _ROUNDING))
        return np.sort(ring[(start + np.arange(count)) % len(ring)])

    def _stream(self, number: int, epoch: int | None, generator: np.random.Generator) -> tuple[Int64, Array]:
        """(its items in order, where a visit starts)."""
        items, times = self._streams[number]
        rounds = [items] * math.floor(times + _ROUNDING / len(items)) + [self._fraction(number, epoch)]
        if self.seed is not None:
            rounds = [_shuffled(one, self.corpus, generator) for one in rounds]
        starts = [np.diff(self.corpus.run_of[one], prepend=-1) != 0 for one in rounds]
        return np.concatenate(rounds), np.concatenate(starts)

    def draw(self, epoch: int | None, generator: np.random.Generator) -> Draws:
        """An `epoch` of None is as large as any can be."""
        items, starts = zip(*(self._stream(n, epoch, generator) for n in range(len(self._streams))), strict=True)
        sizes = [len(one) for one in items]
        # Each stream is stretched over the whole epoch, so that any part of it has the sources in proportion.
        moments = np.concatenate([(np.arange(size) + generator.random()) / max(size, 1) for size in sizes])
        order = np.argsort(moments, kind="stable")
        item = np.concatenate(items)[order]
        source = self.corpus.source_of[item]
        speed = np.full(len(item), OWN_SPEED)
        for setting, sources in self._sources_by_speed.values():
            chosen = np.isin(source, sources)
            speed[chosen] = draw_speeds(setting, int(chosen.sum()), generator)
        length = self.corpus.lengths[item] * (OWN_SPEED / speed) + _ROUNDED_UP_SECONDS * (speed != OWN_SPEED)
        stream = np.repeat(np.arange(len(sizes)), sizes)
        visit = np.cumsum(np.concatenate(starts))[order]
        length = np.minimum(length, self._longest[source])
        return Draws(item, visit, stream[order], speed, length, self.corpus.seekable[item])
