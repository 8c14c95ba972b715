"""The pass's data loader: a schedule's tasks, each read exactly once over all ranks and workers."""

import heapq
import math
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, nullcontext

import numpy as np
import torch

from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.base.threads import one_torch_thread
from featstats_pl.data.task import Task
from featstats_pl.data.workers import LastStage, SharedTasks, SpeechDataset, run_in_workers
from featstats_pl.passes.counting.device_frontend import DeviceFrontEnd
from featstats_pl.passes.counting.reports import Counted, Done, Timing
from featstats_pl.passes.counting.sample_batches import SampleBatch
from featstats_pl.passes.counting.task_counter import Counting
from featstats_pl.passes.forward_only import plain_arithmetic
from featstats_pl.passes.schedules.base import Round, Schedule
from featstats_pl.stats.tally import Tally


def deal(tasks: list[Task], ranks: int) -> list[list[int]]:
    """Task numbers for each rank, about equal in weight. Large tasks come first, so that the workers end together."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for number in sorted(range(len(tasks)), key=lambda number: -int(math.log2(tasks[number].weight + 1))):
        load, rank = loads[0]
        hands[rank].append(number)
        heapq.heapreplace(loads, (load + tasks[number].weight, rank))
    return hands


class StatsLoader:
    """It has no length or sampler, so Lightning repeats and drops nothing, and takes a rank without data.

    Lightning fetches one batch ahead. So an empty one follows wherever a batch must be counted before we go on.
    """

    def __init__(
        self, schedule: Schedule, counting: Counting, frontend: DeviceFrontEnd | None, device: torch.device
    ) -> None:
        """With a `frontend` on the rank, the workers send samples. Without, they run it and send tallies."""
        self.schedule = schedule
        self.counting = counting
        self.frontend = frontend
        self.device = device
        self.timing = Timing()
        self.workers = 0
        self.tasks: list[Task] = []  # this rank's in the round under way. Batches name them by their numbers
        self._finished: list[int] = []
        self._so_far: dict[int, tuple[float, float]] = {}  # of the tasks under way: the share done, and its seconds
        self._ended = False
        self._batches = self._all_rounds()

    def __iter__(self) -> Iterator[SampleBatch | Counted]:
        yield Counted()  # Lightning fetches the first before on_validation_start
        while True:
            with plain_arithmetic(self.device):  # without workers, the front end runs in here
                batch = next(self._batches, None)
            if batch is None:
                return
            yield batch

    def close(self) -> None:
        self._batches.close()

    def _all_rounds(self) -> Generator[SampleBatch | Counted, None, None]:
        ranks = self.schedule.ranks
        progress = self.schedule.progress
        for this in self.schedule.rounds():
            mine = deal(this.tasks, ranks.size)[ranks.rank] if this.shared else list(range(len(this.tasks)))
            self.tasks = [this.tasks[number] for number in mine]
            self.workers = self.schedule.workers if this.shared else 0
            self._finished = []
            progress.begin(this.label, sum(task.weight for task in this.tasks) * (1 if this.shared else ranks.size))
            as_a_worker = this.shared and not self.workers and not self.frontend
            with one_torch_thread() if as_a_worker else nullcontext():
                yield from self._from_workers(min(self.workers, len(mine)))
            self._check_counted_once(this, [mine[number] for number in self._finished])
            progress.end()
        self._ended = True

    def _from_workers(self, workers: int) -> Iterator[SampleBatch | Counted]:
        start_method = self.schedule.job.config.data.start_method
        lifeline = self.schedule.ranks.lifeline
        with ExitStack() as stack:
            reader = self.counting.reader
            last_stage: LastStage = self.counting.in_worker
            if self.frontend:
                reader = self.frontend.reader_for_workers
                last_stage = stack.enter_context(self.frontend.receiving(workers, start_method))
            dataset = SpeechDataset(reader, SharedTasks(self.tasks, start_method), last_stage)
            batches = run_in_workers(dataset, workers, start_method=start_method, in_order=False, pinned=False)
            for batch in stack.enter_context(closing(batches)):
                if lifeline:
                    lifeline.check()
                yield batch
                if batch.ends_task:
                    yield Counted()  # so that it is saved now, however long the next batch takes

    def finished_tasks(self, batch: Counted) -> Iterator[tuple[Task, Tally]]:
        """Takes note of a batch's progress and rows, and gives the tasks that it completes."""
        rows = self.schedule.rows
        for report in batch.reports:
            task = self.tasks[report.number]
            share_before, seconds_before = self._so_far.pop(report.number, (0.0, 0.0))
            if rows:
                rows.add(task, report.rows)
            if isinstance(report, Done):
                share, seconds = 1.0, report.tally.seconds
                _check_all_items_arrived(task, report.tally)
                if rows:
                    rows.finish(task, keep=report.tally.utterances > 0)
                self.timing.add(report.timing)
                self._finished.append(report.number)
                yield task, report.tally
            else:
                share, seconds = self._so_far[report.number] = report.progress, report.seconds
            self.schedule.progress.advance((share - share_before) * task.weight, seconds - seconds_before)

    def _check_counted_once(self, this: Round, finished: list[int]) -> None:
        reported = self.schedule.ranks.all_gather(finished) if this.shared else [finished]
        times = np.bincount(np.array([n for numbers in reported for n in numbers], int), minlength=len(this.tasks))
        if (times != 1).any():
            names = first_few(this.tasks[number].shard.name for number in np.flatnonzero(times != 1))
            raise FeatstatsError(f"These shards were not counted exactly once, so nothing is written: {names}.")

    def check_ended(self) -> None:
        if not self._ended:
            raise FeatstatsError("The Trainer stopped before the data ended, so nothing is written.")


def _check_all_items_arrived(task: Task, tally: Tally) -> None:
    if task.count not in (None, tally.items) and not any(skip.whole_shard for skip in tally.skips):
        raise FeatstatsError(
            f"{task.shard.name}: {task.count:,} utterances were planned, but {tally.items:,} were counted, skipped or "
            "filtered. Did it change during the run?"
        )
