"""Catching a loader that is still random, or that gives the same data twice, by fingerprints of its utterances."""

import random
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import ConfigError
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.schema import DataConfig
from featstats_pl.user_loaders.batches import Unpacker, fingerprint
from featstats_pl.user_loaders.iterable import with_generators_moved_on
from featstats_pl.user_loaders.remedies import FOR_THE_PASS, ONE_PROCESS, switch_on

TRIAL_ITEMS = 64
_REPEATED_SHARE = 0.05  # of the distinct utterances; real corpora hold a few copies
_ENDLESS_REPEATS, _ENDLESS_AFTER = 20, 2048

_ALLOW_REPEATS = f"If the corpus really holds that many copies, {switch_on('allow_repeats')}."
STILL_RANDOM = (
    "Your loader gives other values each time it is read, so augmentation or dither is still on. Switch it off "
    f"{FOR_THE_PASS}. If you want statistics of the random values, {switch_on('allow_random')}."
)


@contextmanager
def random_state(seed: int) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class Trial(NamedTuple):
    prints: list[int]
    lengths: list[int]

    @classmethod
    def of(cls, loader: Iterable[Any], unpacker: Unpacker, seed: int, most: int | None = TRIAL_ITEMS) -> "Trial":
        with random_state(seed):
            found = [(fingerprint(one), len(one)) for one in islice(unpacker.utterances(loader), most)]
        return cls([one[0] for one in found], [one[1] for one in found])


def _too_many_repeat(prints: Array) -> bool:
    counts = np.unique(prints, return_counts=True)[1]
    return bool((counts > 1).sum() > max(_REPEATED_SHARE * len(counts), len(counts) > 1))


def _refuse_shared(of_ranks: list[Array]) -> None:
    if _too_many_repeat(np.concatenate(of_ranks)):
        raise ConfigError(
            "Several ranks read the same data from your loader, so it would count more than once. Split it by rank (in "
            "webdataset: nodesplitter=webdataset.split_by_node; in datasets: split_dataset_by_node), or "
            f"{ONE_PROCESS}. {_ALLOW_REPEATS}"
        )


class Audit:
    """For an iterable loader, whose items we cannot choose. Keeps 8 bytes for each utterance."""

    def __init__(self, data: DataConfig, ranks: Ranks, workers: int) -> None:
        self.data = data
        self.ranks = ranks
        self.workers = workers
        self._prints = array("q")
        self._trial_prints: list[int] = []
        self._next_look = _ENDLESS_AFTER

    def before(self, loader: Iterable[Any], unpacker: Unpacker) -> None:
        """What shows in the first items is refused now, and not after the whole pass."""
        first = Trial.of(loader, unpacker, 1)
        second = Trial.of(with_generators_moved_on(loader), unpacker, 2)
        if not self.data.allow_random:
            # With shuffling, the trials may hold different items, which proves nothing until the end.
            all_there_is = self.ranks.size == 1 and len(first.prints) < TRIAL_ITEMS
            same_order = first.lengths == second.lengths and len(set(first.lengths)) >= 4
            if (all_there_is or same_order) and sorted(first.prints) != sorted(second.prints):
                raise ConfigError(STILL_RANDOM)
            self._trial_prints = first.prints + second.prints
        if not self.data.allow_repeats:
            _refuse_shared(self.ranks.all_gather(np.unique(np.array(first.prints, np.int64))))

    def watch(self, found: Iterator[Array]) -> Iterator[Array]:
        for values in found:
            self._prints.append(fingerprint(values))
            if len(self._prints) == self._next_look:
                self._next_look *= 2
                self._refuse_repeats()
            yield values

    def _refuse_repeats(self) -> None:
        counts = np.unique(np.array(self._prints), return_counts=True)[1]
        if self.data.allow_repeats or not len(counts):
            return
        if self.workers > 1 and _too_many_repeat(np.array(self._prints)):
            raise ConfigError(
                f"Your loader's {self.workers} workers read the same data, so it would count more than once. Split it "
                f"with torch.utils.data.get_worker_info(), or set its workers to 0 {FOR_THE_PASS}. "
                f"{_ALLOW_REPEATS}"
            )
        if len(self._prints) >= _ENDLESS_AFTER and np.median(counts) > _ENDLESS_REPEATS:
            raise ConfigError(
                f"Your loader keeps repeating its data. Make it end after one epoch {FOR_THE_PASS}. {_ALLOW_REPEATS}"
            )

    def after(self, *, read_all: bool) -> None:
        self._refuse_repeats()
        of_ranks = self.ranks.all_gather(np.unique(np.array(self._prints, np.int64)))
        if not self.data.allow_repeats:
            _refuse_shared(of_ranks)
        if read_all and not np.isin(self._trial_prints, np.concatenate(of_ranks)).all():
            raise ConfigError(f"{STILL_RANDOM} (A loader that drops other items each time looks the same.)")
