"""A copy of a loader whose items we cannot choose, without the stages that we know to repeat or drop some."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from featstats_pl.errors import ConfigError
from featstats_pl.own.map_style import loader_like
from featstats_pl.ranks import Ranks


def _comes_from(thing: Any, module: str) -> bool:
    """Without importing that library."""
    return any(cls.__module__ == module for cls in type(thing).__mro__)


def _changed(thing: Any, **attributes: Any) -> Any:
    """A shallow copy. copy.copy would leave a Lhotse sampler sharing its attributes with the original."""
    twin = object.__new__(type(thing))
    vars(twin).update(vars(thing), **attributes)
    return twin


def _unsplit(sampler: Any) -> tuple[Any, bool]:
    """(a copy of a Lhotse sampler that gives one process every cut, whether the original was split by rank)."""
    sampler, was_split = _changed(sampler, drop_last=False, world_size=1, rank=0), sampler.world_size > 1
    for name in {"samplers", "bucket_samplers"} & vars(sampler).keys():
        inner, splits = zip(*map(_unsplit, getattr(sampler, name)), strict=True)
        setattr(sampler, name, list(inner))
        was_split |= any(splits)
    return sampler, was_split


@dataclass
class _CutsOnce:
    """Lhotse evens out the ranks' last step by repeating or dropping cuts. Here they take its batches in turn."""

    sampler: Any
    rank: int
    ranks: int

    def __iter__(self) -> Iterator[Any]:
        sampler, was_split = _unsplit(self.sampler)
        return islice(sampler, self.rank, None, self.ranks) if was_split else iter(sampler)


def _is_needless(stage: Any) -> bool:
    """check_empty raises in a worker that has no shard; shuffling before a split gives each worker another order."""
    import webdataset

    shuffles = isinstance(stage, webdataset.detshuffle) or getattr(stage, "f", None) is webdataset.filters._shuffle
    return shuffles or stage is webdataset.compat.check_empty


def _stage_once(stage: Any, ranks: Ranks) -> Any:
    import webdataset

    if isinstance(stage, webdataset.ResampledShards) or getattr(stage, "mode", None) == "resampled":
        raise ConfigError(
            "Your webdataset pipeline has resampled=True, so it never ends and repeats shards. "
            "Switch that off for the pass with data.stats_args, and split with nodesplitter=webdataset.split_by_node."
        )
    if stage is webdataset.shardlists.single_node_only:
        return webdataset.split_by_node
    if isinstance(stage, webdataset.filters.FilterFunction) and stage.f is webdataset.filters._batched:
        return _changed(stage, args=stage.args[:2], kw={**stage.kw, "partial": True})
    return one_epoch(stage, ranks)


def one_epoch(loader: Any, ranks: Ranks) -> Any:
    """A copy of a loader, or of a part of one, that ends, and keeps its last batch."""
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset):
        return loader_like(loader, one_epoch(loader.dataset, ranks), batch_size=loader.batch_size)
    if isinstance(loader, DataLoader) and (loader.batch_size or loader.batch_sampler is None):
        sampler = one_epoch(loader.sampler, ranks)
        return loader_like(loader, loader.dataset, sampler=sampler, batch_size=loader.batch_size)
    if _comes_from(loader, "lhotse.dataset.sampling.base"):
        return _CutsOnce(loader, ranks.rank, ranks.size)
    if _comes_from(loader, "lhotse.dataset.iterable_dataset"):
        sampler = one_epoch(loader.sampler, ranks)
        return _changed(loader, sampler=sampler, reset_on_iter=True, auto_increment_epoch=False)
    if _comes_from(loader, "webdataset.pipeline"):
        stages = [_stage_once(stage, ranks) for stage in loader.pipeline if not _is_needless(stage)]
        return _changed(loader, pipeline=stages, repetitions=1, nsamples=-1)  # undoes with_epoch and repeat
    return loader


class _SecondRound(IterableDataset[Any]):
    def __init__(self, dataset: IterableDataset[Any]) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        next(iter(self.dataset), None)
        return iter(self.dataset)


def with_generators_moved_on(loader: Any) -> Any:
    """Every new worker gets the data set's own random generator in the same state, and so would draw the same."""
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset) and loader.num_workers:
        return loader_like(loader, _SecondRound(loader.dataset), batch_size=loader.batch_size)
    return loader


def workers_of(loader: Any) -> int:
    stages = [loader, *getattr(loader, "pipeline", ())]
    return max((stage.num_workers for stage in stages if isinstance(stage, DataLoader)), default=0)
