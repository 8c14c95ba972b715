"""Which items a run reads: all of them, a seeded sample, a part, or a part's stretch of a dump."""

from dataclasses import dataclass

import numpy as np

from featstats_pl.arrays import Array, Int64
from featstats_pl.data.reader import Task
from featstats_pl.run.dump import DumpLayout
from featstats_pl.sources.shard import Shard

Part = tuple[int, int]  # K of N


@dataclass(frozen=True)
class Draw:
    tasks: list[Task]
    kept: int
    filtered: int


def draw_utterances(shards: list[Shard], masks: list[Array | None], most: int, seed: int) -> Draw | None:
    """`most` of the kept items, each as likely as any other. None if there are no more than that."""
    kept = [np.flatnonzero(mask) if mask is not None else np.empty(0, np.int64) for mask in masks]
    ends = np.cumsum([len(positions) for positions in kept])
    if ends[-1] <= most:
        return None
    chosen = np.sort(np.random.default_rng(seed).choice(ends[-1], most, replace=False))
    tasks = []
    for shard, mask, positions, end, own in zip(
        shards, masks, kept, ends, np.split(chosen, chosen.searchsorted(ends[:-1])), strict=True
    ):
        if len(own) or mask is None:  # a lost shard stays in, to be listed as skipped
            tasks.append(Task(shard, positions[own - (end - len(positions))]))
    return Draw(tasks, int(ends[-1]), sum(len(mask) for mask in masks if mask is not None) - int(ends[-1]))


def of_part(tasks: list[Task], part: Part) -> list[Task]:
    """In turn, so that shards added at the end move no other shard to another part."""
    return tasks[part[0] :: part[1]]


def of_dump_part(tasks: list[Task], layout: DumpLayout, part: Part) -> list[Task]:
    start, stop = layout.starts[part[0] : part[0] + 2]
    chosen = []
    for task in tasks:
        places = layout.places(task.shard)
        positions: Int64 = np.arange(len(places)) if task.positions is None else task.positions
        inside = positions[(start <= places[positions]) & (places[positions] < stop)]
        if len(inside) or (not len(places) and part[0] == 0):
            chosen.append(Task(task.shard, inside))
    return chosen
