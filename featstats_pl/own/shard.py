"""The user's loader as one shard for each rank, so that it takes the same way as any source."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from featstats_pl.arrays import Array
from featstats_pl.audio.stream import Audio
from featstats_pl.config.schema import Config
from featstats_pl.errors import ConfigError
from featstats_pl.own.audit import STILL_RANDOM, TRIAL_ITEMS, Audit, Trial
from featstats_pl.own.batches import utterances, warning_of_padding
from featstats_pl.own.iterable import one_epoch, workers_of
from featstats_pl.own.map_style import is_map_style, over_indices, training_indices
from featstats_pl.ranks import Ranks
from featstats_pl.sources.shard import Item, Shard, Signal, Wanted

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class LoaderShard(Shard):
    found: Iterator[Array]
    sample_rate: int | None  # None for finished features
    indices: Array | None = None  # into a map-style data set
    audit: Audit | None = None

    def _open(self, values: Array) -> Signal:
        if self.sample_rate is None:
            return iter([values])
        if values.dtype.kind != "f" and values.dtype != np.int16:
            raise ConfigError(f"data.batch.values holds {values.dtype}, but waveforms must be floats or int16.")
        samples = values if values.dtype == np.int16 else values.astype(np.float32, copy=False)
        return Audio(self.sample_rate, len(samples), [samples].__iter__)

    def items(self, wanted: Wanted, positions: Collection[int] | None = None) -> Iterator[Item]:
        indices = () if self.indices is None else self.indices
        for position, values in enumerate(self.found):
            known = position < len(indices)
            name = f"item {indices[position]}" if known else f"utterance {position} of {self.name}"
            yield Item(position, name, name, partial(self._open, values), position / len(indices) if known else 0.0)


def _map_style(loader: Any, config: Config, ranks: Ranks, most: int | None) -> tuple[Any, Array]:
    data = config.data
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
    if most is not None:
        indices = np.random.default_rng(data.seed).permutation(indices)[:most]
    mine = indices[ranks.rank :: ranks.size]
    return over_indices(loader, mine), mine


def _split_by_rank() -> ConfigError:
    return ConfigError(
        "Your data set differs from rank to rank: it is split, shuffled or augmented with each rank's own seed. "
        "Make it the same on all of them with data.stats_args, or run with trainer.devices=1."
    )


def loader_shard(
    loader: Any, config: Config, ranks: Ranks, sample_rate: int | None, most: int | None = None
) -> LoaderShard:
    """This rank's share. `most` asks for a sample: random where the data set has indices, else its first items."""
    assert config.data.batch is not None
    indices, audit = None, None
    if isinstance(loader, DataLoader) and type(loader).__iter__ is not DataLoader.__iter__:
        log.warning(
            "The pass uses %s's data set and collate function, but not its own __iter__.", type(loader).__name__
        )
    if is_map_style(loader):
        loader, indices = _map_style(loader, config, ranks, most)
    else:
        loader = one_epoch(loader, ranks)
        audit = Audit(config.data, ranks, workers_of(loader))
        if isinstance(loader, Iterator):
            log.warning("An iterator can be read only once, so random values in it cannot be detected.")
        else:
            audit.before(loader)
    found = utterances(loader, config.data.batch)
    found = warning_of_padding(found) if config.data.batch.lengths is None else found
    found = islice(audit.watch(found) if audit else found, most)
    name = f"your loader on rank {ranks.rank}" if ranks.size > 1 else "your loader"
    return LoaderShard(
        name=name,
        content="",
        stamp=None,
        weight=1.0,
        found=found,
        sample_rate=sample_rate,
        indices=indices,
        audit=audit,
    )
