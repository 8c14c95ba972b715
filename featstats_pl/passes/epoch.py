"""A schedule's rounds as one stream of steps, with each task counted exactly once over all ranks and workers."""

import heapq
import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.data.reader import Task
from featstats_pl.data.workers import SharedTasks, SpeechDataset, run_in_workers
from featstats_pl.passes.bottleneck import describe_speed
from featstats_pl.passes.counting.device import DeviceCounter
from featstats_pl.passes.counting.placement import place_frontend
from featstats_pl.passes.counting.sample_batches import SampleBatch
from featstats_pl.passes.counting.task_counter import Counting, Done, Tick, Timing
from featstats_pl.passes.job import Round, Run, Schedule
from featstats_pl.stats.tally import Tally

_STEP_SECONDS = 0.25  # Lightning's own work for a step costs more than taking one message

Message = Tick | Done | SampleBatch


class Step:
    """What Lightning takes for a batch: all that the workers deliver in a short while.

    It is no collection, so Lightning neither casts nor moves what is in it. And it is read only as it is used, so a
    finished task is saved at once, though Lightning fetches a step ahead.
    """

    def __init__(self, stream: Iterator[Message]) -> None:
        self._stream = stream

    def messages(self) -> Iterator[Message]:
        deadline = time.monotonic() + _STEP_SECONDS
        for message in self._stream:
            yield message
            if time.monotonic() > deadline:
                return


def deal(tasks: list[Task], ranks: int) -> list[list[int]]:
    """Task numbers for each rank, about equal in weight. Large tasks come first, so that the workers end together."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for number in sorted(range(len(tasks)), key=lambda number: -int(math.log2(tasks[number].weight + 1))):
        load, rank = loads[0]
        hands[rank].append(number)
        heapq.heapreplace(loads, (load + tasks[number].weight, rank))
    return hands


class Epoch:
    """Iterate over it once, and give each `Step` to `step`."""

    def __init__(self, run: Run, schedule: Schedule) -> None:
        self.run, self.schedule, self.steps, self.timing = run, schedule, 0, Timing()
        self._placed = place_frontend(run.pipeline.frontend, run.job.config.data.frontend_on, run.device, run.ranks)
        self._counting = Counting.of(run.job.config, run.pipeline.reader, schedule.pieces)
        self._stream, self._ended, self._workers = self._all_rounds(), False, 0

    def __iter__(self) -> Iterator[Step]:
        while not self._ended:
            yield Step(self._stream)

    def close(self) -> None:
        self._stream.close()

    def _all_rounds(self) -> Generator[Message, None, None]:
        for one in self.schedule.rounds():
            yield from self._round(one)
        self._ended = True

    def _round(self, this: Round) -> Iterator[Message]:
        run, ranks, start_method = self.run, self.run.ranks, self.run.job.config.data.start_method
        mine = deal(this.tasks, ranks.size)[ranks.rank] if this.shared else list(range(len(this.tasks)))
        self._tasks = [this.tasks[number] for number in mine]
        self._finished: list[int] = []
        self._so_far: dict[int, tuple[float, float]] = {}  # of the tasks under way: the share done, and its seconds
        self._workers = run.workers if this.shared else 0
        workers = min(self._workers, len(mine))
        run.progress.begin(this.label, sum(task.weight for task in this.tasks) * (1 if this.shared else ranks.size))
        with ExitStack() as stack:
            self._device, last_stage = None, self._counting.in_worker
            reader = run.pipeline.reader
            if self._placed:
                counter = DeviceCounter(self._counting, self._tasks, self._placed, workers, start_method)
                self._device, last_stage = stack.enter_context(closing(counter)), counter.packer  # type: ignore[assignment]
                reader = counter.reader_for_workers
            dataset = SpeechDataset(reader, SharedTasks(self._tasks, start_method), last_stage)
            messages: Any = run_in_workers(dataset, workers, start_method=start_method, in_order=False, pinned=False)
            yield from stack.enter_context(closing(messages))
            self._take(self._device.drain() if self._device else ())
        self._check_counted_once(this, [mine[number] for number in self._finished])
        run.progress.end()

    def step(self, step: Step) -> None:
        self.steps += 1
        for message in step.messages():
            if self.run.ranks.lifeline:
                self.run.ranks.lifeline.check()
            if isinstance(message, SampleBatch):
                assert self._device is not None
                self._take(self._device.step(message))
            else:
                self._take([message])

    def _take(self, messages: Iterable[Tick | Done]) -> None:
        for message in messages:
            task, before = self._tasks[message.number], self._so_far.pop(message.number, (0.0, 0.0))
            if rows := self.schedule.rows:
                rows.add(task, message.rows)
            if isinstance(message, Done):
                now = 1.0, message.tally.seconds
                _check_all_items_arrived(task, message.tally)
                self.timing.add(message.timing)
                if rows:
                    rows.finish(task, keep=message.tally.utterances > 0)
                self.schedule.finished(task, message.tally)
                self._finished.append(message.number)
            else:
                now = self._so_far[message.number] = message.progress, message.seconds
            self.run.progress.advance((now[0] - before[0]) * task.weight, now[1] - before[1])

    def _check_counted_once(self, this: Round, finished: list[int]) -> None:
        reported = self.run.ranks.all_gather(finished) if this.shared else [finished]
        times = np.bincount(np.array([n for numbers in reported for n in numbers], int), minlength=len(this.tasks))
        if (times != 1).any():
            names = first_few(this.tasks[number].shard.name for number in np.flatnonzero(times != 1))
            raise FeatstatsError(f"These shards were not counted exactly once, so nothing is written: {names}.")

    def check_finished(self) -> None:
        if not self._ended:
            raise FeatstatsError("The Trainer stopped before the data ended, so nothing is written.")

    def speed_in_words(self) -> str:
        return describe_speed(self.run, self.timing, self._workers, self._placed.device if self._placed else None)

    def metrics(self, tally: Tally) -> dict[str, float]:
        seconds = time.perf_counter() - self.run.started
        counts = {"utterances": tally.utterances, "frames": tally.frames, "skipped": len(tally.skips)}
        return (
            counts
            | {"filtered": tally.filtered, "hours": tally.seconds / 3600, "wall_seconds": seconds}
            | {"times_real_time": self.run.progress.metrics()["times_real_time"]}
        )


def _check_all_items_arrived(task: Task, tally: Tally) -> None:
    if task.count not in (None, tally.items) and not any(skip.whole_shard for skip in tally.skips):
        raise FeatstatsError(
            f"{task.shard.name}: {task.count:,} utterances were planned, but {tally.items:,} were counted, skipped or "
            "filtered. Did it change during the run?"
        )
