"""Which items a run reads, and in which tasks: a seeded sample, a part, or the stretches of a large archive."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.data.task import Task
from featstats_pl.passes.dump.layout import DumpLayout
from featstats_pl.sources.shard import Shard
from featstats_pl.stats.mixture import Mixture, SourceSize

Part = tuple[int, int]  # K of N
SPLIT_ABOVE_SHARE = 1 / 32  # of the corpus. Splitting needs an archive's index, and many archives balance without


@dataclass(frozen=True)
class Draw:
    tasks: list[Task]
    filtered: int
    record: dict[str, Any]  # as `Result.sample`


def _draw(kept: dict[Shard, Int64], count: int, generator: np.random.Generator) -> list[Task]:
    ends = np.cumsum([0, *map(len, kept.values())])
    chosen = np.sort(generator.choice(int(ends[-1]), count, replace=False))
    shares = zip(kept.items(), ends, np.split(chosen, chosen.searchsorted(ends[1:-1])), strict=False)
    return [Task(shard, positions[own - before]) for (shard, positions), before, own in shares if len(own)]


def draw_utterances(masks: dict[Shard, Array], most: int, seed: int, mixture: Mixture | None) -> Draw | None:
    """`most` of the kept items, or from each source of a mixture about its share. None if there are no more."""
    kept, generator = {shard: np.flatnonzero(mask) for shard, mask in masks.items()}, np.random.default_rng(seed)
    if (total := sum(map(len, kept.values()))) <= most:
        return None
    filtered = sum(map(len, masks.values())) - total
    record: dict[str, Any] = {"method": "max_utterances", "drawn": most, "of": total}
    if mixture is None:
        return Draw(_draw(kept, most, generator), filtered, record)
    by_source: dict[str, dict[Shard, Int64]] = defaultdict(dict)
    for shard, positions in kept.items():
        by_source[shard.source][shard] = positions
    sizes = {name: sum(map(len, shards.values())) for name, shards in by_source.items()}
    times = mixture.times_seen({name: SourceSize(size, size) for name, size in sizes.items()})
    in_an_epoch = sum(sizes[name] * seen for name, seen in times.items())
    counts = {
        name: min(sizes[name], max(1, round(most * sizes[name] * seen / in_an_epoch))) for name, seen in times.items()
    }
    record |= {"drawn": sum(counts.values()), "stands_for": {name: sizes[name] / n for name, n in counts.items()}}
    return Draw([task for name, n in counts.items() for task in _draw(by_source[name], n, generator)], filtered, record)


def of_part(tasks: list[Task], part: Part) -> list[Task]:
    """In turn, so that shards added at the end move no other shard to another part."""
    return tasks[part[0] :: part[1]]


def of_dump_part(tasks: list[Task], layout: DumpLayout, part: Part) -> list[Task]:
    start, stop = layout.starts[part[0] : part[0] + 2]
    chosen = []
    for task in tasks:
        places = layout.places(task.shard)
        positions = layout.positions(task)
        inside = positions[(start <= places[positions]) & (places[positions] < stop)]
        if len(inside):
            chosen.append(Task(task.shard, inside))
    return chosen


def worth_splitting(tasks: list[Task], saved_keys: set[str]) -> set[int]:
    """Task numbers. What an earlier run did whole stays whole, and what it split stays split."""
    begun = {key.rpartition(".")[0] for key in saved_keys}
    large = SPLIT_ABOVE_SHARE * sum(task.weight for task in tasks)
    return {
        number
        for number, task in enumerate(tasks)
        if task.count is None and task.key not in saved_keys and (task.weight > large or task.key in begun)
    }


def in_stretches(task: Task) -> list[Task]:
    return [Task(task.shard, np.array(positions), size) for positions, size in task.shard.stretches()] or [task]
