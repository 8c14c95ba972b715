"""Who reads what in a training epoch. Every rank works it out alone, from the seed and the survey."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch.utils.data import get_worker_info

from featstats_pl.arrays import Array, Int64
from featstats_pl.data.reader import Task
from featstats_pl.errors import FeatstatsError
from featstats_pl.sources.shard import Shard


class KeptItems:
    """What the filters keep. A cluster is read in one go: a clip, a recording's segments, or an archive."""

    def __init__(self, masks: dict[Shard, Array]) -> None:
        self.shards, clusters, columns = list(masks), 0, []
        for number, (shard, mask) in enumerate(masks.items()):
            if len(positions := np.flatnonzero(mask)):
                starts = shard.cluster_starts()
                own = np.zeros_like(positions) if starts is None else np.searchsorted(starts, positions, "right") - 1
                columns.append(np.stack([np.full_like(positions, number), positions, clusters + own]).astype(np.int32))
                clusters += int(own[-1]) + 1
        if not columns:
            raise FeatstatsError("No data is left: the filters keep no utterance, or every shard is damaged.")
        self.shard_of, self.position_of, self.cluster_of = np.concatenate(columns, axis=1)

    def __len__(self) -> int:
        return len(self.shard_of)

    def order(self, generator: np.random.Generator | None) -> Int64:
        if generator is None:
            return np.arange(len(self))
        return np.argsort(generator.permutation(int(self.cluster_of[-1]) + 1)[self.cluster_of], kind="stable")

    def tasks(self, items: Int64) -> Iterator[Task]:
        starts = np.flatnonzero(np.diff(self.cluster_of[items], prepend=-1))
        for start, stop in zip(starts, np.append(starts[1:], len(items)), strict=False):
            yield Task(self.shards[self.shard_of[items[start]]], self.position_of[items[start:stop]])


@dataclass(frozen=True)
class Epoch:
    """One rank's share. Shares differ by one utterance at most, and all make `steps` batches."""

    kept: KeptItems
    order: Int64
    rank: int
    ranks: int
    steps: int

    def _of_this_worker(self) -> tuple[Int64, Int64]:
        """(items, the size of each batch)."""
        share = np.array_split(self.order, self.ranks)[self.rank]
        ends = np.arange(self.steps + 1) * len(share) // self.steps
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        ends = ends[self.steps * worker // workers : self.steps * (worker + 1) // workers + 1]
        return share[ends[0] : ends[-1]], np.diff(ends)

    def batch_sizes(self) -> list[int]:
        sizes: list[int] = self._of_this_worker()[1].tolist()
        return sizes

    def __iter__(self) -> Iterator[tuple[int, Task]]:
        return enumerate(self.kept.tasks(self._of_this_worker()[0]))

    def spares(self) -> Iterator[tuple[int, Task]]:
        """Utterances to repeat where a rank would otherwise be a step short."""
        return enumerate(self.kept.tasks(self.order))
