"""A fresh loader over the user's map-style data set and collate function, which reads each index once."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.base.errors import ConfigError
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.user_loaders.foreign import changed, is_a
from featstats_pl.user_loaders.remedies import FOR_THE_PASS

log = logging.getLogger(__name__)

_STILL_ROUNDS = 12
_MOST_ROUNDS = 200
# Their loaders' own __iter__ only keeps a position or moves batches to a device.
_PLAIN_LOADERS = ("torch.utils.data.", "speechbrain.dataio.", "accelerate.", "torchdata.stateful_dataloader.")
_SPEECHBRAIN = "speechbrain.dataio.sampler."


def is_map_style(loader: Any) -> bool:
    """Lhotse's loaders are not: their samplers yield cuts, and their data sets have no length."""
    dataset = getattr(loader, "dataset", None)
    return isinstance(loader, DataLoader) and not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__")


def _own_iter_error(loader: DataLoader[Any], problem: str) -> ConfigError:
    return ConfigError(
        f"{type(loader).__name__} has an __iter__ of its own that {problem}, so the pass cannot read each item once. "
        f"Use a plain DataLoader {FOR_THE_PASS}."
    )


def loader_like(
    loader: DataLoader[Any], dataset: Any, *, workers: int | None = None, **batching: Any
) -> DataLoader[Any]:
    """A class with an `__iter__` of its own is kept, since that may change the values."""
    workers = loader.num_workers if workers is None else workers
    plain = DataLoader(
        dataset,
        collate_fn=loader.collate_fn,
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context if workers else None,
        **batching,
    )
    if type(loader).__iter__.__module__.startswith(_PLAIN_LOADERS):
        return plain
    twin: DataLoader[Any] = changed(loader, **vars(plain))
    if any(isinstance(vars(twin)[name], Iterator | DataLoader) for name in vars(twin).keys() - vars(plain).keys()):
        raise _own_iter_error(loader, "may read from a loader or an iterator that it holds")
    return twin


def _own_copy(sampler: Any, loader: DataLoader[Any]) -> Any:
    """Drawing from the user's sampler would move its epoch and its generator, and so change their training."""
    try:
        return copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    except Exception:  # it holds a lock, an open file or a process group
        return copy.copy(sampler)


def _mark_epoch(sampler: Any, epoch: int, seen: Array) -> int:
    """Sets `seen` at the indices of one epoch, and gives their number."""
    for holder in (sampler, getattr(sampler, "sampler", None)):
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)  # type: ignore[union-attr]
    draws = 0
    try:
        for drawn in islice(sampler, 4 * len(seen)):
            seen[drawn if isinstance(drawn, int) else np.asarray(drawn)] = True
            draws += 1 if isinstance(drawn, int) else np.size(drawn)
    except (IndexError, ValueError):
        raise ConfigError(f"{type(sampler).__name__} yields something other than indices into the data set.") from None
    return draws


def _drawn_by(sampler: Any, size: int, ranks: Ranks) -> Int64:
    """An unknown sampler may drop at random, or leave items out on purpose. Keep all that any epoch or rank draws.

    An epoch may be short, so a round goes on until it has drawn as many items as are known.
    """
    if hasattr(sampler, "drop_last"):
        sampler.drop_last = False
    seen = np.zeros(size, bool)
    epochs = count()
    still = 0
    for _ in range(_MOST_ROUNDS):
        known = int(seen.sum())
        to_draw = max(1, known // ranks.size)
        while to_draw > 0:
            to_draw -= _mark_epoch(sampler, next(epochs), seen) or to_draw  # an empty epoch ends the round
        seen = np.unpackbits(np.bitwise_or.reduce(ranks.all_gather(np.packbits(seen))), count=size).astype(bool)
        still = still + 1 if seen.sum() == known else 0
        if seen.all() or still == _STILL_ROUNDS:
            return np.flatnonzero(seen)
    raise ConfigError(
        f"{type(sampler).__name__} still drew new items after {next(epochs):,} epochs, so the pass cannot tell which "
        f"ones training reads. Use a plain sampler or a SubsetRandomSampler {FOR_THE_PASS}."
    )


def _indices_of(sampler: Any, size: int, loader: DataLoader[Any], ranks: Ranks) -> Int64:
    """Only the very classes count as known, since a subclass may draw otherwise."""
    kind = type(sampler)
    if kind is BatchSampler or is_a(sampler, _SPEECHBRAIN, "DistributedSamplerWrapper"):
        return _indices_of(sampler.sampler, size, loader, ranks)
    if kind in (SequentialSampler, RandomSampler) or is_a(sampler, _SPEECHBRAIN, "ReproducibleRandomSampler"):
        return np.arange(len(sampler.data_source))
    if kind is DistributedSampler or is_a(sampler, _SPEECHBRAIN, "DynamicBatchSampler"):
        return np.arange(size)
    if kind is WeightedRandomSampler or is_a(
        sampler, _SPEECHBRAIN, "ReproducibleWeightedRandomSampler", "BalancingDataSampler"
    ):
        return np.flatnonzero(sampler.weights.numpy())
    if kind is SubsetRandomSampler:
        return np.unique(np.concatenate(ranks.all_gather(np.asarray(sampler.indices, np.int64))))
    if is_a(sampler, _SPEECHBRAIN, "ConcatDatasetBatchSampler"):  # an epoch ends with its smallest data set
        parts = zip(sampler.offsets, sampler.samplers, strict=True)
        return np.unique(np.concatenate([start + _indices_of(one, len(one), loader, ranks) for start, one in parts]))
    return _drawn_by(_own_copy(sampler, loader), size, ranks)


def training_indices(loader: DataLoader[Any], ranks: Ranks) -> Int64:
    """Every index that training can draw, once."""
    size, batches = len(loader.dataset), loader.batch_sampler  # type: ignore[arg-type]
    indices = _indices_of(loader.sampler if batches is None else batches, size, loader, ranks)
    if len(indices) < size:
        log.info("Your sampler draws from %d of the data set's %d items, and so does the pass.", len(indices), size)
    return indices


@dataclass
class IndexedLoader:
    """A loader whose batches are made of known items."""

    loader: DataLoader[Any]
    batches: list[list[int]]  # the indices of each

    def __iter__(self) -> Iterator[Any]:
        given = 0
        for given, batch in enumerate(self.loader, 1):
            if given > len(self.batches):
                break
            yield batch
        if given != len(self.batches):
            raise _own_iter_error(self.loader, "adds or drops batches")


def over_indices(loader: DataLoader[Any], indices: Int64, *, trial: bool = False) -> IndexedLoader:
    """A trial gives its batches twice from one worker, so that a generator inside the data set moves on."""
    workers = min(loader.num_workers, 1) if trial else loader.num_workers
    # A custom batch sampler may bound a batch's size in seconds, which we could exceed.
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
    batches = list(BatchSampler(indices.tolist(), size, drop_last=False)) * (2 if trial else 1)
    if loader.batch_sampler is not None:
        return IndexedLoader(loader_like(loader, loader.dataset, workers=workers, batch_sampler=batches), batches)
    with torch.random.fork_rng(devices=[]):
        first = next(iter(_own_copy(loader.sampler, loader)), 0)
    takes_lists = isinstance(first, list | tuple)  # the data set makes the batches
    sampler = batches if takes_lists else [index for (index,) in batches]
    fresh = loader_like(loader, loader.dataset, workers=workers, sampler=sampler, batch_size=None)
    return IndexedLoader(fresh, batches)
