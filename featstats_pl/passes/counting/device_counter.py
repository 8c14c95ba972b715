"""Counting features that lie on the rank's device, which also takes their sums.

A few rows for each chunk come back by asynchronous copy, and are counted a step or two later. So the host never waits
for the step that it has just started.
"""

import time
from collections import deque
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

import torch

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.data.reader import End
from featstats_pl.data.task import Task
from featstats_pl.frontends.base import FeatureBatch, PackedFrames
from featstats_pl.frontends.transfers import downloaded
from featstats_pl.kernels.jit import seconds_compiling
from featstats_pl.passes.counting.device_frontend import DeviceFeatures, DeviceFrontEnd
from featstats_pl.passes.counting.reports import Counted, Done, Tick
from featstats_pl.passes.counting.sample_batches import SampleBatch
from featstats_pl.passes.counting.task_counter import Counting, TaskCounter
from featstats_pl.stats.device_sums import BatchSums
from featstats_pl.stats.sums import FrameSums, is_finite
from featstats_pl.stats.utterance import Utterance

_MOST_IN_FLIGHT = 3

_Outputs = Iterator[tuple[str, tuple[Array | None, FrameSums | None]]]  # of one chunk: (name, (frames, sums))


class _Returning(NamedTuple):
    """One output of some chunks, on its way to the host."""

    lengths: list[int]
    sums: BatchSums | None
    frames: torch.Tensor | None

    def chunks(self) -> Iterator[tuple[Array | None, FrameSums | None]]:
        sums = self.sums.chunks() if self.sums else repeat(None)
        frames, start = None if self.frames is None else self.frames.numpy(), 0
        for length in self.lengths:
            yield (None if frames is None else frames[start : start + length], next(sums)) if length else (None, None)
            start += length


class _InFlight(NamedTuple):
    batch: SampleBatch
    task: Task
    samples: torch.Tensor | None
    parts: list[dict[str, _Returning] | BadItem]  # as in `DeviceFeatures`
    arrived: "torch.cuda.Event | None"
    seconds: float


class DeviceCounter:
    def __init__(self, counting: Counting, frontend: DeviceFrontEnd) -> None:
        self.counting = counting
        self.frontend = frontend
        self._in_flight: deque[_InFlight] = deque()
        self._counters: dict[int, TaskCounter] = {}
        self._seconds: dict[int, float] = {}
        self._tasks_ended = 0  # in this round

    def update(self, features: DeviceFeatures, tasks: list[Task]) -> Counted:
        """Starts this batch's sums, and counts those that have arrived. After the last of `tasks` it waits for all."""
        batch = features.batch
        frontend = self.frontend
        with frontend.blaming_the_gpu():
            parts = [part if isinstance(part, BadItem) else self.summed(part) for part in features.parts]
            arrived = torch.cuda.current_stream(frontend.device).record_event() if frontend.on_gpu else None
            seconds = time.perf_counter() - features.started
            frontend.give_slots_back(batch)
        self._in_flight.append(_InFlight(batch, tasks[batch.number], features.samples, parts, arrived, seconds))

        self._tasks_ended += batch.ends_task
        ends_round = self._tasks_ended == len(tasks)
        self._tasks_ended %= len(tasks)
        reports: list[Tick | Done] = []
        while self._in_flight and (ends_round or self._oldest_is_due()):
            reports += self._count(self._in_flight.popleft())
        return Counted(*reports)

    def _oldest_is_due(self) -> bool:
        arrived = self._in_flight[0].arrived
        with self.frontend.blaming_the_gpu():
            return not arrived or len(self._in_flight) > _MOST_IN_FLIGHT or bool(arrived.query())

    def summed(self, features: FeatureBatch) -> dict[str, _Returning]:
        return {name: self._returning(frames) for name, frames in features.items()}

    def _returning(self, frames: PackedFrames) -> _Returning:
        counting = self.counting
        values, lengths = frames
        filled = [length for length in lengths if length]
        if counting.pieces and values.is_floating_point():
            values = values.float()  # a dump's statistics are of the values as stored
        takes_sums = filled and counting.of_sums and not counting.by_codebook
        return _Returning(
            lengths,
            BatchSums.of(values, filled, counting.subsampled) if takes_sums else None,
            # A copy, because on the CPU a front end may give a view of the slot.
            downloaded(values) if counting.needs_frames else None,
        )

    def _count(self, flight: _InFlight) -> Iterator[Tick | Done]:
        started = time.perf_counter()
        compiling = seconds_compiling()
        batch = flight.batch
        number = batch.number
        if flight.arrived:
            with self.frontend.blaming_the_gpu():
                flight.arrived.synchronize()
        if number not in self._counters:
            self._counters[number] = TaskCounter(self.counting, number, flight.task)
        counter = self._counters[number]
        chunks = enumerate(_by_chunk(flight.parts))
        for event in batch.events:
            if isinstance(event, Utterance):
                counter.end_utterance(event)
            elif event is None:
                self._add(counter, flight, *next(chunks))
        seconds = self._seconds.pop(number, 0.0) + flight.seconds + time.perf_counter() - started
        seconds -= seconds_compiling() - compiling
        if isinstance(end := batch.events[-1], End):
            yield self._counters.pop(number).finish(end, seconds, batch.compiling_seconds)
        else:
            self._seconds[number] = seconds
            yield from filter(None, [counter.tick()])

    def _add(self, counter: TaskCounter, flight: _InFlight, place: int, outputs: _Outputs | BadItem) -> None:
        if isinstance(outputs, BadItem):
            counter.problem = outputs
            return
        for name, (frames, sums) in outputs:
            finite = sums.finite if sums else frames is None or is_finite(frames)
            if not finite and self.frontend.on_gpu:
                assert flight.samples is not None
                self.frontend.check_not_finite_on_cpu_too(flight.batch, flight.samples, place)
            counter.add(name, frames, sums)


def _by_chunk(parts: list[dict[str, _Returning] | BadItem]) -> Iterator[_Outputs | BadItem]:
    for part in parts:
        if isinstance(part, BadItem):
            yield part
        else:
            for outputs in zip(*(returning.chunks() for returning in part.values()), strict=True):
                yield zip(part, outputs, strict=True)
