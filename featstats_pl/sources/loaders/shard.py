"""The user's loader as one shard for each rank, so that it takes the same way as any source."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from featstats_pl.audio.stream import Audio
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import ConfigError
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.schema import BatchConfig, Config, DataConfig
from featstats_pl.sources.loaders.audit import STILL_RANDOM, TRIAL_ITEMS, Audit, Trial
from featstats_pl.sources.loaders.batches import utterances, warning_of_padding
from featstats_pl.sources.loaders.iterable import one_epoch, workers_of
from featstats_pl.sources.loaders.map_style import is_map_style, over_indices, training_indices
from featstats_pl.sources.loaders.several import loaders_in
from featstats_pl.sources.shard import Item, Shard, Signal, Wanted

log = logging.getLogger(__name__)


@dataclass
class _Reading:
    """This rank's share of one loader."""

    label: str  # empty where there is only one
    loader: Any
    indices: Array | None = None  # into a map-style data set
    audit: Audit | None = None  # for any other
    most: int | None = None
    cut_short: bool = False
    given: int = 0

    def utterances(self, batch: BatchConfig) -> Iterator[Array]:
        found = utterances(self.loader, batch)
        found = warning_of_padding(found) if batch.lengths is None else found
        found = self.audit.watch(found) if self.audit else found
        for values in islice(found, self.most):
            self.given += 1
            yield values
        self.cut_short |= next(found, None) is not None


@dataclass(eq=False, kw_only=True)
class LoaderShard(Shard):
    """It can be read once, through `items` or `found`. Every rank then calls `check_read`."""

    found: Iterator[Array]  # the utterances, each [T, D]
    readings: list[_Reading]
    ranks: Ranks
    sample_rate: int | None  # None for finished features
    drawn_from: int | None  # the items that training draws, on all ranks. None unless every data set is map-style
    indices: Array | None  # this rank's, under the same condition

    @property
    def cut_short(self) -> bool:
        """Whether `most` left anything unread: on this rank after reading, and on any after `check_read`."""
        return any(reading.cut_short for reading in self.readings)

    def _name_at(self, position: int) -> str:
        for reading in self.readings:
            if position < reading.given:
                break
            position -= reading.given
        within = f" ({reading.label})" if reading.label else ""
        if reading.indices is not None and position < len(reading.indices):
            return f"item {reading.indices[position]}{within}"
        return f"utterance {position} of {self.name}{within}"

    def check_read(self, items: int) -> None:
        """Refuse what shows only at the end. `items` is how many this rank got. Every rank must call it."""
        for reading in self.readings:
            reading.cut_short = any(self.ranks.all_gather(reading.cut_short))
            if reading.audit:
                reading.audit.after(read_all=not reading.cut_short)
        if self.indices is not None and items != len(self.indices):
            log.warning("Your collate function gave %d utterances for %d items.", items, len(self.indices))

    def _open(self, values: Array) -> Signal:
        if self.sample_rate is None:
            return iter([values])
        if values.dtype.kind != "f" and values.dtype != np.int16:
            raise ConfigError(f"data.batch.values holds {values.dtype}, but waveforms must be floats or int16.")
        samples = values if values.dtype == np.int16 else values.astype(np.float32, copy=False)
        return Audio(self.sample_rate, len(samples), [samples].__iter__)

    def items(self, wanted: Wanted, positions: Collection[int] | None = None) -> Iterator[Item]:
        expected = 0 if self.indices is None else len(self.indices)
        for position, values in enumerate(self.found):
            name = self._name_at(position)
            progress = position / expected if position < expected else 0.0
            yield Item(position, name, name, partial(self._open, values), progress)


def _checked_indices(loader: Any, data: DataConfig, ranks: Ranks) -> Array:
    """Those that training draws from a map-style data set, which must be the same each time and on each rank."""
    if len(set(ranks.all_gather(len(loader.dataset)))) > 1:
        raise _split_by_rank()
    indices = training_indices(loader, ranks)
    if not data.allow_random:
        trial = over_indices(loader, indices[:: max(1, len(indices) // TRIAL_ITEMS)][:TRIAL_ITEMS], trial=True)
        first, second = (Trial.of(trial, data, seed, most=None).prints for seed in (1, 2))
        if not first[: len(first) // 2] * 2 == first == second:
            raise ConfigError(STILL_RANDOM)
        if any(theirs != first for theirs in ranks.all_gather(first)):
            raise _split_by_rank()
    return indices


def _split_by_rank() -> ConfigError:
    return ConfigError(
        "Your data set differs from rank to rank: it is split, shuffled or augmented with each rank's own seed. "
        "Make it the same on all of them with data.stats_args, or run with trainer.devices=1."
    )


def _map_style(label: str, loader: Any, indices: Array, most: int | None, seed: int, ranks: Ranks) -> _Reading:
    chosen = indices if most is None else np.random.default_rng(seed).permutation(indices)[:most]
    mine = chosen[ranks.rank :: ranks.size]
    return _Reading(label, over_indices(loader, mine), indices=mine, cut_short=len(chosen) < len(indices))


def _iterable(label: str, loader: Any, most: int | None, data: DataConfig, ranks: Ranks) -> _Reading:
    loader = one_epoch(loader, ranks)
    audit = Audit(data, ranks, workers_of(loader))
    if isinstance(loader, Iterator):
        log.warning("An iterator can be read only once, so random values in it cannot be detected.")
    else:
        audit.before(loader)
    mine = None if most is None else len(range(ranks.rank, most, ranks.size))
    return _Reading(label, loader, audit=audit, most=mine)


def _shares(most: int, sizes: list[int]) -> list[int]:
    """Whole numbers in proportion to the sizes, which add up to `most`."""
    ends = np.cumsum([0, *sizes]) * most // max(1, sum(sizes))
    return [int(share) for share in np.diff(ends)]


def loader_shard(
    loader: Any, config: Config, ranks: Ranks, sample_rate: int | None, most: int | None = None
) -> LoaderShard:
    """This rank's share of a loader, or of several. Every rank must call it.

    `most` asks for a sample of about that many utterances on all ranks together: random ones where a data set has
    indices, else its first. Loaders add to it by their sizes, or equally if one has none.
    """
    data, loaders = config.data, loaders_in(loader)
    assert data.batch is not None
    for one in loaders.values():
        reads_alike = (DataLoader.__module__, "speechbrain.dataio.dataloader")
        if isinstance(one, DataLoader) and type(one).__iter__.__module__ not in reads_alike:
            log.warning("The pass uses %s's data set and collate function, but not its __iter__.", type(one).__name__)
    indices = {label: _checked_indices(one, data, ranks) for label, one in loaders.items() if is_map_style(one)}
    sized = len(indices) == len(loaders)
    sizes = [len(indices[label]) if sized else 1 for label in loaders]
    shares = [None] * len(loaders) if most is None else _shares(most, sizes)
    readings = [
        _map_style(label, one, indices[label], share, data.seed, ranks)
        if label in indices
        else _iterable(label, one, share, data, ranks)
        for (label, one), share in zip(loaders.items(), shares, strict=True)
    ]
    return LoaderShard(
        name=f"your loader on rank {ranks.rank}" if ranks.size > 1 else "your loader",
        weight=1.0,
        readings=readings,
        found=chain.from_iterable([reading.utterances(data.batch) for reading in readings]),
        ranks=ranks,
        sample_rate=sample_rate,
        drawn_from=sum(sizes) if sized else None,
        indices=np.concatenate([one.indices for one in readings if one.indices is not None]) if sized else None,
    )
