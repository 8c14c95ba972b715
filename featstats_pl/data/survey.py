"""Finding out, without decoding, how many items each shard has and which of them the filters keep."""

from collections.abc import Iterator
from typing import NamedTuple

from featstats_pl.arrays import Array
from featstats_pl.data.dataset import NumberedTasks, SharedTasks, SpeechDataset, run_in_workers
from featstats_pl.data.reader import Reader, Task
from featstats_pl.ranks import Ranks
from featstats_pl.sources.shard import Shard
from featstats_pl.stats.tally import Skip


class Survey(NamedTuple):
    kept: dict[Shard, Array]  # for each whole shard, in order, a mask over its items
    lost: list[Skip]


def _survey_stage(reader: Reader, tasks: NumberedTasks) -> Iterator[tuple[int, Array | Skip]]:
    for number, task in tasks:
        yield number, reader.survey(task.shard)


def survey(reader: Reader, shards: list[Shard], ranks: Ranks, *, workers: int, start_method: str | None) -> Survey:
    """The ranks share the work, and all get it all."""
    mine = [Task(shard) for shard in shards[ranks.rank :: ranks.size]]
    nothing_to_read = not reader.filters and all(shard.count is not None for shard in shards)
    dataset = SpeechDataset(reader, SharedTasks(mine, start_method), _survey_stage)
    workers = 0 if nothing_to_read else min(workers, len(mine))
    gathered = ranks.all_gather(
        dict(run_in_workers(dataset, workers, start_method=start_method, in_order=False, pinned=False))
    )
    found = {shard: gathered[number % ranks.size][number // ranks.size] for number, shard in enumerate(shards)}
    lost = [one for one in found.values() if isinstance(one, Skip)]
    return Survey({shard: one for shard, one in found.items() if not isinstance(one, Skip)}, lost)
