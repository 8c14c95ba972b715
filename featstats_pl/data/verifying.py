"""The digests that tasks have now, without decoding anything."""

from collections.abc import Iterator
from dataclasses import dataclass

from featstats_pl.cluster.ranks import Ranks
from featstats_pl.data.reader import Reader
from featstats_pl.data.task import Task
from featstats_pl.data.workers import NumberedTasks, SharedTasks, SpeechDataset, run_in_workers

_TASKS_IN_A_MESSAGE = 64


@dataclass(frozen=True)
class _Digests:
    """The workers' last stage."""

    cached: dict[str, str]

    def __call__(self, reader: Reader, tasks: NumberedTasks) -> Iterator[dict[int, str]]:
        found = {}
        for number, task in tasks:
            stamp = reader.stamp(task)
            found[number] = self.cached.get(stamp or "") or reader.digest(task, stamp)
            if len(found) == _TASKS_IN_A_MESSAGE:
                yield found
                found = {}
        yield found


def digests_now(
    reader: Reader, tasks: list[Task], ranks: Ranks, *, workers: int, start_method: str | None
) -> list[str]:
    """One for each task. The ranks share the work, and all get it all."""
    mine = tasks[ranks.rank :: ranks.size]
    stage = _Digests(reader.cache.load() if reader.cache and mine else {})
    dataset = SpeechDataset(reader, SharedTasks(mine, start_method), stage)
    workers = min(workers, len(mine) - 1) if mine else 0
    found: dict[int, str] = {}
    for some in run_in_workers(dataset, workers, start_method=start_method, in_order=False, pinned=False):
        found |= some
    of_ranks = ranks.all_gather(found)
    return [of_ranks[number % ranks.size][number // ranks.size] for number in range(len(tasks))]
