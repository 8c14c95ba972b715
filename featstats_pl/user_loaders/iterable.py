"""A copy of a loader whose items we cannot choose, without the stages that we know to repeat or drop some."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from featstats_pl.base.errors import ConfigError
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.user_loaders.foreign import changed, comes_from
from featstats_pl.user_loaders.hugging_face import stream_once
from featstats_pl.user_loaders.map_style import loader_like
from featstats_pl.user_loaders.remedies import FOR_THE_PASS


def _unsplit(sampler: Any) -> tuple[Any, bool]:
    """(a copy of a Lhotse sampler that gives one process every cut, whether the original was split by rank)."""
    was_split = sampler.world_size > 1
    sampler = changed(sampler, drop_last=False, stop_early=False, world_size=1, rank=0)
    for name in {"samplers", "bucket_samplers"} & vars(sampler).keys():
        inner, splits = zip(*map(_unsplit, getattr(sampler, name)), strict=True)
        setattr(sampler, name, list(inner))
        was_split |= any(splits)
    return sampler, was_split


def _whole_samplers(sampler: Any) -> list[Any]:
    """Lhotse samplers that together give all that this one can. A ZipSampler would end with its shortest."""
    is_zip = comes_from(sampler, "lhotse.dataset.sampling.zip")
    if is_zip and sampler.merge_batches and not getattr(sampler, "_transforms", None):
        return [whole for one in sampler.samplers for whole in _whole_samplers(one)]
    if is_zip or comes_from(sampler, "lhotse.dataset.sampling.weighted_simple"):
        raise ConfigError(
            f"Your {type(sampler).__name__} gives only some of its cuts in an epoch. "
            f"Use a SimpleCutSampler {FOR_THE_PASS}."
        )
    return [sampler]


@dataclass
class _CutsOnce:
    """Lhotse evens out the ranks' last step by repeating or dropping cuts. Here they take its batches in turn."""

    samplers: list[Any]
    rank: int
    ranks: int

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._share_of, self.samplers))

    def _share_of(self, sampler: Any) -> Iterator[Any]:
        sampler, was_split = _unsplit(sampler)
        return islice(sampler, self.rank, None, self.ranks) if was_split else iter(sampler)


def _is_needless(stage: Any) -> bool:
    """check_empty raises in a worker that has no shard; shuffling before a split gives each worker another order."""
    import webdataset

    shuffles = isinstance(stage, webdataset.detshuffle) or getattr(stage, "f", None) is webdataset.filters._shuffle
    return shuffles or stage is getattr(webdataset.compat, "check_empty", None)


def _stage_once(stage: Any, ranks: Ranks) -> Any:
    import webdataset

    if isinstance(stage, webdataset.ResampledShards) or getattr(stage, "mode", None) == "resampled":
        raise ConfigError(
            "Your webdataset pipeline has resampled=True, so it never ends and repeats shards. "
            f"Switch that off {FOR_THE_PASS}, and split with nodesplitter=webdataset.split_by_node."
        )
    if stage is webdataset.shardlists.single_node_only:
        return webdataset.split_by_node
    if isinstance(stage, webdataset.filters.FilterFunction) and stage.f is webdataset.filters._batched:
        return changed(stage, args=stage.args[:2], kw={**stage.kw, "partial": True})
    return one_epoch(stage, ranks)


def one_epoch(loader: Any, ranks: Ranks, wrappers: tuple[Any, ...] = ()) -> Any:
    """A copy of a loader, or of a part of one inside `wrappers`, that ends, and keeps its last batch."""
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset):
        return loader_like(loader, one_epoch(loader.dataset, ranks, wrappers), batch_size=loader.batch_size)
    if isinstance(loader, DataLoader) and (loader.batch_size or loader.batch_sampler is None):
        sampler = one_epoch(loader.sampler, ranks)
        return loader_like(loader, loader.dataset, sampler=sampler, batch_size=loader.batch_size)
    if comes_from(loader, "lhotse.dataset.sampling.base"):
        return _CutsOnce(_whole_samplers(loader), ranks.rank, ranks.size)
    if comes_from(loader, "lhotse.dataset.iterable_dataset"):
        sampler = one_epoch(loader.sampler, ranks)
        return changed(loader, sampler=sampler, reset_on_iter=True, auto_increment_epoch=False)
    if comes_from(loader, "webdataset.pipeline"):
        stages = [_stage_once(stage, ranks) for stage in loader.pipeline if not _is_needless(stage)]
        return changed(loader, pipeline=stages, repetitions=1, nsamples=-1)  # undoes with_epoch and repeat
    if comes_from(loader, "datasets.iterable_dataset"):
        return stream_once(loader)
    if inspect.isgenerator(loader) and inspect.getgeneratorlocals(loader).get("drop_last_batch"):
        raise ConfigError("Your iterator has drop_last_batch=True, so it would lose its last items. Leave that out.")
    if type(loader).__name__ == "IterableDatasetShard":
        raise ConfigError(
            "IterableDatasetShard repeats or drops items to even out the ranks. Give the pass your data set as it was "
            "before Accelerate or Transformers prepared it."
        )
    return _wrapper_once(loader, ranks, wrappers)


def _wrapper_once(wrapper: Any, ranks: Ranks, outer: tuple[Any, ...]) -> Any:
    """A class that we do not know may hold loaders and data sets that we do, or have a `drop_last` of its own."""
    if isinstance(wrapper, DataLoader) or any(wrapper is one for one in outer):
        return wrapper
    changes: dict[str, Any] = {}
    for name, value in getattr(wrapper, "__dict__", {}).items():
        if name == "drop_last" and value is True:
            changes[name] = False
        elif _is_readable(value):
            changes[name] = one_epoch(value, ranks, (*outer, wrapper))
        elif type(value) in (list, tuple) and value and all(map(_is_readable, value)):
            changes[name] = type(value)(one_epoch(one, ranks, (*outer, wrapper)) for one in value)
    return changed(wrapper, **changes) if changes else wrapper


def _is_readable(value: Any) -> bool:
    return type(value) is DataLoader or isinstance(value, IterableDataset)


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
