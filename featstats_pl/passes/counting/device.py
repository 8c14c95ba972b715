"""The second arrangement: workers only decode, and the rank's device runs the front end and takes the sums.

A few rows for each chunk come back by asynchronous copy, and are counted a step or two later. So the host never waits
for the step that it has just started.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.cluster.failure import DeviceFailure, first_line
from featstats_pl.data.reader import End, Task
from featstats_pl.frontends.base import Chunk, FeatureBatch, FrontEnd, PackedFrames
from featstats_pl.frontends.transfers import downloaded
from featstats_pl.kernels.jit import seconds_compiling
from featstats_pl.passes.counting.sample_batches import Packer, SampleBatch
from featstats_pl.passes.counting.slots import SLOTS_FOR_A_WORKER, Slots
from featstats_pl.passes.counting.task_counter import Counting, Done, TaskCounter, Tick
from featstats_pl.stats.device_sums import BatchSums
from featstats_pl.stats.sums import LARGEST, ChunkSums
from featstats_pl.stats.utterance import Utterance

_SLOW_BATCH_SAMPLES = 1 << 19  # for a model on the CPU, so that progress shows
_MOST_IN_FLIGHT = 3

_Outputs = Iterator[tuple[str, tuple[Array | None, ChunkSums | None]]]  # of one chunk: (name, (frames, sums))


class _Returning(NamedTuple):
    """One output of some chunks, on its way to the host."""

    lengths: list[int]
    sums: BatchSums | None
    frames: torch.Tensor | None

    def chunks(self) -> Iterator[tuple[Array | None, ChunkSums | None]]:
        sums = self.sums.chunks() if self.sums else repeat(None)
        frames, start = None if self.frames is None else self.frames.numpy(), 0
        for length in self.lengths:
            yield (None if frames is None else frames[start : start + length], next(sums)) if length else (None, None)
            start += length


class _InFlight(NamedTuple):
    batch: SampleBatch
    samples: torch.Tensor | None  # kept for the CPU to check a chunk whose features are not finite
    parts: list[dict[str, _Returning] | BadItem]  # one for all its chunks, or after a fault one for each
    arrived: "torch.cuda.Event | None"
    seconds: float


class DeviceCounter:
    """An item is bad only if the CPU finds it so. Any other failure on a GPU ends the pass."""

    def __init__(
        self, counting: Counting, tasks: list[Task], frontend: FrontEnd, workers: int, start_method: str | None
    ) -> None:
        """`frontend` is the reader's, or a copy of it on a GPU."""
        assert counting.reader.frontend is not None
        self.counting = counting
        self.tasks = tasks
        self.frontend = frontend
        self.device = frontend.device
        self.reader_for_workers = replace(counting.reader, frontend=counting.reader.frontend.without_weights())
        self._on_cpu = counting.reader.frontend
        on_gpu = self.device.type == "cuda"
        samples = _SLOW_BATCH_SAMPLES if frontend.large and not on_gpu else frontend.batch_samples
        self._slots = Slots(workers, samples, start_method)
        self.packer = Packer(self._slots)
        self._copy_stream = torch.cuda.Stream(self.device) if on_gpu else None
        self._copies: deque[tuple[int, torch.cuda.Event]] = deque()  # (slot, the end of the copy from it)
        self._in_flight: deque[_InFlight] = deque()
        self._counters: dict[int, TaskCounter] = {}
        self._seconds: dict[int, float] = {}

    def step(self, batch: SampleBatch) -> Iterator[Tick | Done]:
        started = time.perf_counter()
        with self._blaming_the_gpu():
            samples = self._on_device(batch) if batch.sizes else None
            parts = [] if samples is None else self.compute(samples, batch.sizes, batch.contexts)
            arrived = torch.cuda.current_stream(self.device).record_event() if self._copy_stream else None
            self._in_flight.append(_InFlight(batch, samples, parts, arrived, time.perf_counter() - started))
            self._give_slots_back(batch.slot)
        while self._in_flight and self._oldest_is_due():
            yield from self._count(self._in_flight.popleft())

    def drain(self) -> Iterator[Tick | Done]:
        while self._in_flight:
            yield from self._count(self._in_flight.popleft())

    def close(self) -> None:
        if self._copy_stream:
            with suppress(RuntimeError):  # of a GPU whose failure is already on its way to the user
                self._copy_stream.synchronize()
        self._slots.close()

    def _oldest_is_due(self) -> bool:
        arrived = self._in_flight[0].arrived
        with self._blaming_the_gpu():
            return not arrived or len(self._in_flight) > _MOST_IN_FLIGHT or bool(arrived.query())

    def _failure(self, what: str) -> DeviceFailure:
        return DeviceFailure(
            f"The GPU {self.device} failed: {what}. The audio is not at fault. Run the same command to continue, "
            "with more free memory or on another GPU, or set data.frontend_on: workers."
        )

    @contextmanager
    def _blaming_the_gpu(self) -> Iterator[None]:
        """Its errors come late, from whichever call next talks to it."""
        try:
            yield
        except RuntimeError as error:
            if self.device.type != "cuda":
                raise
            raise self._failure(first_line(error)) from None

    def _on_device(self, batch: SampleBatch) -> torch.Tensor:
        if batch.slot is None:
            return torch.from_numpy(batch.oversized).to(self.device)
        samples = self._slots.tensor(batch.slot, sum(batch.sizes), self.device)
        if self._copy_stream:
            with torch.cuda.stream(self._copy_stream):
                samples = samples.to(self.device, non_blocking=True)
            self._copies.append((batch.slot, copied := self._copy_stream.record_event()))
            (compute_stream := torch.cuda.current_stream(self.device)).wait_event(copied)
            samples.record_stream(compute_stream)
        return samples

    def _give_slots_back(self, newest: int | None) -> None:
        if newest is not None and not self._copy_stream:
            self._slots.give_back(newest)
        while self._copies:
            owners = [slot // SLOTS_FOR_A_WORKER for slot, _ in self._copies]
            if len(set(owners)) == len(owners) and not self._copies[0][1].query():
                return
            slot, copied = self._copies.popleft()
            copied.synchronize()  # waits only if a worker would run out of slots
            self._slots.give_back(slot)

    def compute(
        self, samples: torch.Tensor, sizes: list[int], contexts: list[Any]
    ) -> list[dict[str, _Returning] | BadItem]:
        """All that the device does for a batch."""
        try:
            return [self._all_returning(self.frontend.features_of_batch(samples, sizes, contexts))]
        except Exception as error:
            if self.device.type != "cuda" and not isinstance(error, BadItem):
                raise
            problem = error if isinstance(error, BadItem) else first_line(error)  # its traceback holds GPU memory
        if len(sizes) > 1:
            alone = zip(samples.split(sizes), contexts, strict=True)  # to find whose it is
            return [self.compute(chunk, [len(chunk)], [context])[0] for chunk, context in alone]
        if self.device.type != "cuda" and isinstance(problem, BadItem):
            return [problem]
        try:
            on_cpu = self._on_cpu.features_of_batch(samples.cpu(), sizes, contexts)
        except BadItem as error:
            return [error]
        if any(frames.lengths[0] for frames in on_cpu.values()):
            raise self._failure(str(problem))
        return [self._all_returning(on_cpu)]  # too short for a frame

    def _all_returning(self, batch: FeatureBatch) -> dict[str, _Returning]:
        return {name: self._returning(frames) for name, frames in batch.items()}

    def _check_not_finite_on_cpu_too(self, flight: _InFlight, place: int) -> None:
        assert flight.samples is not None
        with self._blaming_the_gpu():
            samples = flight.samples.split(flight.batch.sizes)[place].cpu().numpy()
        with suppress(BadItem):
            features = self._on_cpu.features(Chunk(samples, flight.batch.contexts[place]))
            if all(map(_is_finite, features.values())):
                raise self._failure("it gave values that are not finite, and the CPU does not")

    def _returning(self, frames: PackedFrames) -> _Returning:
        (values, lengths), counting = frames, self.counting
        filled = [length for length in lengths if length]
        values = values.float() if counting.pieces else values  # a dump's statistics are of the values as stored
        return _Returning(
            lengths,
            BatchSums.of(values, filled, counting.subsampled) if filled and counting.of_sums else None,
            # A copy, because on the CPU a front end may give a view of the slot.
            downloaded(values) if counting.needs_frames else None,
        )

    def _count(self, flight: _InFlight) -> Iterator[Tick | Done]:
        started, batch, number = time.perf_counter(), flight.batch, flight.batch.number
        compiling = seconds_compiling()
        if flight.arrived:
            with self._blaming_the_gpu():
                flight.arrived.synchronize()
        if number not in self._counters:
            self._counters[number] = TaskCounter(self.counting, number, self.tasks[number])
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
            finite = sums.finite if sums else frames is None or _is_finite(frames)
            if not finite and self.device.type == "cuda":
                self._check_not_finite_on_cpu_too(flight, place)
            counter.add(name, frames, sums)


def _is_finite(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((abs(values) < np.float64(LARGEST)).all())


def _by_chunk(parts: list[dict[str, _Returning] | BadItem]) -> Iterator[_Outputs | BadItem]:
    for part in parts:
        if isinstance(part, BadItem):
            yield part
        else:
            for outputs in zip(*(returning.chunks() for returning in part.values()), strict=True):
                yield zip(part, outputs, strict=True)
