"""One forward-only epoch over a list of tasks, on every rank and worker, with each task counted exactly once."""

import heapq
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from featstats_pl.data.dataset import SharedTasks, SpeechDataset, run_in_workers
from featstats_pl.data.pipeline import Pipeline
from featstats_pl.data.reader import Task
from featstats_pl.errors import FeatstatsError, first_few
from featstats_pl.run.device import DeviceRunner, pack
from featstats_pl.run.session import Session, exact_arithmetic
from featstats_pl.run.summing import Done, Sums, Tick, Timing
from featstats_pl.run.warm_up import load_kernels
from featstats_pl.stats.tally import Tally

OnDone = Callable[[Task, Tally], None]


def deal(tasks: list[Task], ranks: int) -> list[list[int]]:
    """Task numbers for each rank, about equal in weight. Large tasks come first, so that the workers end together."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for number in sorted(range(len(tasks)), key=lambda number: -int(math.log2(tasks[number].weight + 1))):
        load, rank = loads[0]
        hands[rank].append(number)
        heapq.heapreplace(loads, (load + tasks[number].weight, rank))
    return hands


class Engine:
    def __init__(self, pipeline: Pipeline, session: Session, sums: Sums) -> None:
        self.pipeline, self.session, self.sums = pipeline, session, sums
        self.workers = pipeline.workers(session.ranks_on_node)
        self.timing, self.seconds = Timing(), 0.0  # this rank's, over all its epochs
        frontend, wish = pipeline.frontend, pipeline.config.data.frontend_on
        self.on_device = frontend is not None and (
            wish == "device" or (wish == "auto" and (session.device.type == "cuda" or frontend.large))
        )
        if frontend and self.on_device:
            frontend.to(session.device)

    def run(self, tasks: list[Task], on_done: OnDone, label: str) -> None:
        """Every rank calls this with the same tasks. `on_done` gets those that fell to this rank."""
        mine = deal(tasks, self.session.ranks.size)[self.session.ranks.rank]
        self.session.progress.begin(label, sum(task.weight for task in tasks))
        finished = self.run_own([tasks[number] for number in mine], on_done, self.workers)
        reported = self.session.ranks.all_gather([mine[number] for number in finished])
        self.session.progress.end()
        times = np.bincount(np.array([number for numbers in reported for number in numbers], int), minlength=len(tasks))
        if (times != 1).any():
            names = first_few(tasks[number].shard.name for number in np.flatnonzero(times != 1))
            raise FeatstatsError(f"These shards were not counted exactly once, so nothing is written: {names}.")

    def run_own(self, tasks: list[Task], on_done: OnDone, workers: int) -> list[int]:
        """Returns the numbers of the tasks that finished."""
        session, reader, start_method = self.session, self.pipeline.reader, self.pipeline.config.data.start_method
        finished: list[int] = []
        seen: dict[int, tuple[float, float]] = {}
        runner = DeviceRunner(self.sums, reader, tasks, session.device) if self.on_device else None

        def take(messages: Iterable[Tick | Done]) -> None:
            for message in messages:
                task, before = tasks[message.number], seen.pop(message.number, (0.0, 0.0))
                if isinstance(message, Done):
                    now = 1.0, message.tally.seconds
                    self._account_for(task, message)
                    on_done(task, message.tally)
                    finished.append(message.number)
                else:
                    now = seen[message.number] = message.progress, message.seconds
                session.progress.advance((now[0] - before[0]) * task.weight, now[1] - before[1])

        def step(batch: Any) -> None:
            take(runner.step(batch) if runner else [batch])

        if tasks:
            load_kernels(self.pipeline)
        dataset = SpeechDataset(reader, SharedTasks(tasks, start_method), pack if runner else self.sums)
        pinned = self.on_device and session.device.type == "cuda"
        batches = run_in_workers(
            dataset, min(workers, len(tasks)), start_method=start_method, in_order=False, pinned=pinned
        )
        session.ranks.barrier()  # Lightning's own barriers are less patient
        started = time.perf_counter()
        with exact_arithmetic(session.device):
            session.loop(batches, step)
            take(runner.drain() if runner else [])
        self.seconds += time.perf_counter() - started
        return finished

    def _account_for(self, task: Task, done: Done) -> None:
        tally, lost = done.tally, any(skip.whole_shard for skip in done.tally.skips)
        if not lost and (tally.items != done.items or task.count not in (None, done.items)):
            raise FeatstatsError(
                f"{task.shard.name}: {done.items if task.count is None else task.count:,} utterances were planned, but "
                f"{tally.items:,} were counted, skipped or filtered. Did it change during the run?"
            )
        self.timing.reading += done.timing.reading
        self.timing.decoding += done.timing.decoding
        self.timing.computing += done.timing.computing
