"""The user's loader as one shard for each rank, so that it takes the same way as any source."""

import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from featstats_pl.audio.stream import Audio
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import ConfigError
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.schema import Config, DataConfig
from featstats_pl.sources.shard import Item, NeededLabels, Shard, Signal
from featstats_pl.user_loaders.audit import STILL_RANDOM, TRIAL_ITEMS, Audit, Trial
from featstats_pl.user_loaders.batches import Unpacker, fingerprint
from featstats_pl.user_loaders.iterable import one_epoch, workers_of
from featstats_pl.user_loaders.map_style import IndexedLoader, is_map_style, over_indices, training_indices
from featstats_pl.user_loaders.module import ModuleLoader
from featstats_pl.user_loaders.module_hooks import own_hooks, refuse_other_rate
from featstats_pl.user_loaders.padding import PaddingWatch
from featstats_pl.user_loaders.remedies import FOR_THE_PASS, ONE_PROCESS, batch_key, switch_on
from featstats_pl.user_loaders.several import loaders_in

log = logging.getLogger(__name__)

_UNEVEN_BATCHES_TESTED = 16


@dataclass
class _LoaderReading:
    """This rank's share of one loader."""

    label: str  # empty where there is only one
    loader: Any
    unpacker: Unpacker
    indices: Array | None = None  # into a map-style data set
    audit: Audit | None = None  # for any other
    most: int | None = None
    cut_short: bool = False
    given: int = 0
    is_random: bool = False  # and allowed to be
    uneven_batches: int = 0  # with more or fewer utterances than items

    def _of_known_items(self, loader: IndexedLoader) -> Iterator[Array]:
        for number, batch in enumerate(loader):
            rows = self.unpacker.of_batch(batch)
            if len(rows) != len(loader.batches[number]):
                self.uneven_batches += 1
                if self.uneven_batches <= _UNEVEN_BATCHES_TESTED and not self.is_random:
                    _refuse_unless_same_alone(loader, number, rows, self.unpacker)
            yield from rows

    def utterances(self) -> Iterator[Array]:
        if self.audit:
            found = self.audit.watch(self.unpacker.utterances(self.loader))
        else:
            found = self._of_known_items(self.loader)
        padding = PaddingWatch()
        for values in islice(found, self.most):
            self.given += 1
            if self.unpacker.spec.lengths is None:
                padding.see(values)
            yield values
        self.cut_short |= next(found, None) is not None
        padding.check()


def _refuse_unless_same_alone(loader: IndexedLoader, number: int, rows: list[Array], unpacker: Unpacker) -> None:
    """Filtering or splitting each item is what training does too, however the items are batched."""
    indices = loader.batches[number]
    if len(indices) == 1:
        return
    alone: list[Array] = []
    for index in indices:
        with suppress(Exception):  # many a collate function fails once it has dropped every item
            alone += unpacker.utterances(over_indices(loader.loader, np.array([index])))
    if sorted(map(fingerprint, alone)) != sorted(map(fingerprint, rows)):
        raise ConfigError(
            f"Your collate function gave {len(rows)} utterances for a batch of {len(indices)} items, and other ones "
            f"for the same items one by one. So what counts would depend on the batching. Switch off what drops, adds "
            f"or joins them {FOR_THE_PASS}."
        )


@dataclass(eq=False, kw_only=True)
class LoaderShard(Shard):
    """It can be read once, through `items` or `found`. Every rank then calls `check_read`."""

    found: Iterator[Array]  # the utterances, each [T, D]
    readings: list[_LoaderReading]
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
        if reading.indices is not None and position < len(reading.indices) and not reading.uneven_batches:
            return f"item {reading.indices[position]}{within}"
        return f"utterance {position} of {self.name}{within}"

    def check_read(self, items: int) -> None:
        """Refuse what shows only at the end. `items` is how many this rank got. Every rank must call it."""
        for reading in self.readings:
            reading.cut_short = any(self.ranks.all_gather(reading.cut_short))
            if reading.audit:
                reading.audit.after(read_all=not reading.cut_short)
        if self.indices is not None and items != len(self.indices):
            log.warning("Your loader gave %d utterances for %d items, as in training.", items, len(self.indices))

    def _open(self, values: Array) -> Signal:
        if self.sample_rate is None:
            return iter([values])
        if values.dtype.kind != "f" and values.dtype != np.int16:
            raise ConfigError(f"{batch_key('values')} holds {values.dtype}, but waveforms must be floats or int16.")
        samples = values if values.dtype == np.int16 else values.astype(np.float32, copy=False)
        return Audio(self.sample_rate, len(samples), [samples].__iter__)

    def items(self, wanted: NeededLabels, positions: Collection[int] | None = None) -> Iterator[Item]:
        expected = 0 if self.indices is None else len(self.indices)
        for position, values in enumerate(self.found):
            name = self._name_at(position)
            progress = position / expected if position < expected else 0.0
            yield Item(position, name, name, partial(self._open, values), progress)


def _checked_indices(loader: Any, unpacker: Unpacker, data: DataConfig, ranks: Ranks) -> Array:
    """Those that training draws from a map-style data set, which must be the same each time and on each rank."""
    if len(set(ranks.all_gather(len(loader.dataset)))) > 1:
        raise _split_by_rank()
    indices = training_indices(loader, ranks)
    if not data.allow_random:
        trial = over_indices(loader, indices[:: max(1, len(indices) // TRIAL_ITEMS)][:TRIAL_ITEMS], trial=True)
        first, second = (Trial.of(trial, unpacker, seed, most=None).prints for seed in (1, 2))
        if not first[: len(first) // 2] * 2 == first == second:
            raise ConfigError(STILL_RANDOM)
        if any(theirs != first for theirs in ranks.all_gather(first)):
            raise _split_by_rank()
    return indices


def _split_by_rank() -> ConfigError:
    return ConfigError(
        "Your data set differs from rank to rank: it is split, shuffled or augmented with each rank's own seed. "
        f"Make it the same on all of them {FOR_THE_PASS}, or {ONE_PROCESS}."
    )


def _map_style(
    label: str, loader: Any, unpacker: Unpacker, indices: Array, most: int | None, data: DataConfig, ranks: Ranks
) -> _LoaderReading:
    chosen = indices if most is None else np.random.default_rng(data.seed).permutation(indices)[:most]
    mine = chosen[ranks.rank :: ranks.size]
    cut_short = len(chosen) < len(indices)
    return _LoaderReading(
        label, over_indices(loader, mine), unpacker, mine, cut_short=cut_short, is_random=data.allow_random
    )


def _iterable(
    label: str, loader: Any, unpacker: Unpacker, most: int | None, data: DataConfig, ranks: Ranks
) -> _LoaderReading:
    loader = one_epoch(loader, ranks)
    audit = Audit(data, ranks, workers_of(loader))
    # A data set with a __next__ mostly starts again. If it does not, the audit misses the trial's items at the end.
    if not isinstance(loader, Iterator) or (isinstance(loader, IterableDataset) and not data.allow_random):
        audit.before(loader, unpacker)
    elif not data.allow_random:
        raise ConfigError(
            "Your loader is an iterator, which can be read only once, so the pass cannot see whether augmentation is "
            "still on. Give the loader that it comes from, or a list. To count it as it is, "
            f"{switch_on('allow_random')}."
        )
    mine = None if most is None else len(range(ranks.rank, most, ranks.size))
    return _LoaderReading(label, loader, unpacker, audit=audit, most=mine)


def _unpacked(given: Any, data: DataConfig, sample_rate: int | None, channels: int) -> tuple[dict[str, Any], Unpacker]:
    """(the single loaders by their labels, what takes their batches apart)."""
    assert data.batch is not None
    found = given if isinstance(given, ModuleLoader) else ModuleLoader(given, None)
    loaders = loaders_in(found.loader)
    hooks = own_hooks(found.module)
    if hooks and "" not in loaders:
        raise ConfigError(
            f"Your {hooks[0]} takes the batches of several loaders together, and the pass reads them one by one. "
            f"Let train_dataloader give one loader {FOR_THE_PASS}."
        )
    assumed_rate = None if data.batch.sample_rate else sample_rate
    if assumed_rate:
        refuse_other_rate(found.module, "data module", assumed_rate)
        for loader in loaders.values():
            refuse_other_rate(loader, "loader", assumed_rate)
    return loaders, Unpacker(data.batch, found.module, assumed_rate, channels)


def _shares(most: int, sizes: list[int]) -> list[int]:
    """Whole numbers in proportion to the sizes, which add up to `most`."""
    ends = np.cumsum([0, *sizes]) * most // max(1, sum(sizes))
    return [int(share) for share in np.diff(ends)]


def loader_shard(
    loader: Any, config: Config, ranks: Ranks, sample_rate: int | None, most: int | None = None, channels: int = 1
) -> LoaderShard:
    """This rank's share of a loader, or of several. Every rank must call it.

    `most` asks for a sample of about that many utterances on all ranks together: random ones where a data set has
    indices, else its first. Loaders add to it by their sizes, or equally if one has none.
    """
    data = config.data
    loaders, unpacker = _unpacked(loader, data, sample_rate, channels)
    indices = {
        label: _checked_indices(one, unpacker, data, ranks) for label, one in loaders.items() if is_map_style(one)
    }
    sized = len(indices) == len(loaders)
    sizes = [len(indices[label]) if sized else 1 for label in loaders]
    shares = [None] * len(loaders) if most is None else _shares(most, sizes)
    readings = [
        _map_style(label, one, unpacker, indices[label], share, data, ranks)
        if label in indices
        else _iterable(label, one, unpacker, share, data, ranks)
        for (label, one), share in zip(loaders.items(), shares, strict=True)
    ]
    return LoaderShard(
        name=f"your loader on rank {ranks.rank}" if ranks.size > 1 else "your loader",
        weight=1.0,
        readings=readings,
        found=chain.from_iterable([reading.utterances() for reading in readings]),
        ranks=ranks,
        sample_rate=sample_rate,
        drawn_from=sum(sizes) if sized else None,
        indices=np.concatenate([one.indices for one in readings if one.indices is not None]) if sized else None,
    )
