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


def draw_utterances(masks: dict[Shard, Array], most: int, seed: int) -> Draw | None:
    """`most` of the kept items, each as likely as any other. None if there are no more than that."""
    kept = [np.flatnonzero(mask) for mask in masks.values()]
    ends = np.cumsum([0, *map(len, kept)])
    if (total := int(ends[-1])) <= most:
        return None
    chosen = np.sort(np.random.default_rng(seed).choice(total, most, replace=False))
    shares = zip(masks, kept, ends, np.split(chosen, chosen.searchsorted(ends[1:-1])), strict=False)
    tasks = [Task(shard, positions[own - before]) for shard, positions, before, own in shares if len(own)]
    return Draw(tasks, total, sum(map(len, masks.values())) - total)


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
        if len(inside):
            chosen.append(Task(task.shard, inside))
    return chosen
