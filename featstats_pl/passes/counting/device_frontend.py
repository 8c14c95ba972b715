"""The front end on the rank's device, fed from the slots that its workers fill."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from featstats_pl.base.errors import BadItem
from featstats_pl.cluster.failure import DeviceFailure, first_line
from featstats_pl.data.reader import Reader
from featstats_pl.frontends.base import Chunk, FeatureBatch, FrontEnd
from featstats_pl.passes.counting.sample_batches import Packer, SampleBatch
from featstats_pl.passes.counting.slots import SLOTS_FOR_A_WORKER, Slots
from featstats_pl.stats.sums import is_finite

_SLOW_BATCH_SAMPLES = 1 << 19  # for a model on the CPU, so that progress shows


class DeviceFeatures(NamedTuple):
    """A batch's features, which the device may still be computing."""

    batch: SampleBatch
    samples: torch.Tensor | None  # kept for the CPU to check a chunk whose features are not finite
    parts: list[FeatureBatch | BadItem]  # one for all its chunks, or after a fault one for each
    started: float  # by time.perf_counter


class DeviceFrontEnd:
    """An item is bad only if the CPU finds it so. Any other failure on a GPU ends the pass."""

    def __init__(self, reader: Reader, placed: FrontEnd) -> None:
        """`placed` is the reader's front end, or a copy of it on a GPU."""
        assert reader.frontend is not None
        self.device = placed.device
        self.on_gpu = self.device.type == "cuda"
        self.reader_for_workers = replace(reader, frontend=reader.frontend.without_weights())
        self._placed = placed
        self._centroids = reader.centroids
        self._on_cpu = reader.frontend
        self._copy_stream = torch.cuda.Stream(self.device) if self.on_gpu else None
        self._copies: deque[tuple[int, torch.cuda.Event]] = deque()  # (slot, the end of the copy from it)

    @contextmanager
    def receiving(self, workers: int, start_method: str | None) -> Iterator[Packer]:
        """Gives the workers' last stage. Each round has new slots, since page-locked ones do not survive a fork."""
        slow = self._placed.large and not self.on_gpu
        self._slots = Slots(workers, _SLOW_BATCH_SAMPLES if slow else self._placed.batch_samples, start_method)
        try:
            yield Packer(self._slots)
        finally:
            if self._copy_stream:
                with suppress(RuntimeError):  # of a GPU whose failure is already on its way to the user
                    self._copy_stream.synchronize()
            self._copies.clear()
            self._slots.close()

    def __call__(self, batch: SampleBatch) -> DeviceFeatures:
        started = time.perf_counter()
        if not batch.sizes:
            return DeviceFeatures(batch, None, [], started)
        with self.blaming_the_gpu():
            samples = self._on_device(batch)
            return DeviceFeatures(batch, samples, self.features(samples, batch.sizes, batch.contexts), started)

    def _on_device(self, batch: SampleBatch) -> torch.Tensor:
        if batch.slot is None:
            return torch.from_numpy(batch.oversized).to(self.device)
        samples = self._slots.tensor(batch.slot, sum(batch.sizes), self.device)
        if self._copy_stream:
            with torch.cuda.stream(self._copy_stream):
                samples = samples.to(self.device, non_blocking=True)
            copied = self._copy_stream.record_event()
            self._copies.append((batch.slot, copied))
            compute_stream = torch.cuda.current_stream(self.device)
            compute_stream.wait_event(copied)
            samples.record_stream(compute_stream)
        return samples

    def features(self, samples: torch.Tensor, sizes: list[int], contexts: list[Any]) -> list[FeatureBatch | BadItem]:
        try:
            return [self._labelled(self._placed.features_of_batch(samples, sizes, contexts))]
        except Exception as error:
            if not self.on_gpu and not isinstance(error, BadItem):
                raise
            problem = error if isinstance(error, BadItem) else first_line(error)  # its traceback holds GPU memory
        if len(sizes) > 1:
            alone = zip(samples.split(sizes), contexts, strict=True)  # to find whose it is
            return [self.features(chunk, [len(chunk)], [context])[0] for chunk, context in alone]
        if not self.on_gpu and isinstance(problem, BadItem):
            return [problem]
        try:
            on_cpu = self._labelled(self._on_cpu.features_of_batch(samples.cpu(), sizes, contexts))
        except BadItem as error:
            return [error]
        if any(frames.lengths[0] for frames in on_cpu.values()):
            raise self._failure(str(problem))
        return [on_cpu]  # too short for a frame

    def _labelled(self, features: FeatureBatch) -> FeatureBatch:
        return self._centroids.labelled(features) if self._centroids else features

    def give_slots_back(self, newest: SampleBatch) -> None:
        """Once its features have been summed or copied: on the CPU they may be a view of the slot."""
        if newest.slot is not None and not self.on_gpu:
            self._slots.give_back(newest.slot)
        while self._copies:
            owners = [slot // SLOTS_FOR_A_WORKER for slot, _ in self._copies]
            if len(set(owners)) == len(owners) and not self._copies[0][1].query():
                return
            slot, copied = self._copies.popleft()
            copied.synchronize()  # waits only if a worker would run out of slots
            self._slots.give_back(slot)

    def check_not_finite_on_cpu_too(self, batch: SampleBatch, samples: torch.Tensor, place: int) -> None:
        """Of the chunk with the number `place`."""
        with self.blaming_the_gpu():
            chunk = Chunk(samples.split(batch.sizes)[place].cpu().numpy(), batch.contexts[place])
        with suppress(BadItem):
            if all(map(is_finite, self._on_cpu.features(chunk).values())):
                raise self._failure("it gave values that are not finite, and the CPU does not")

    def _failure(self, what: str) -> DeviceFailure:
        return DeviceFailure(
            f"The GPU {self.device} failed: {what}. The audio is not at fault. Run the same command to continue, "
            "with more free memory or on another GPU, or set data.frontend_on: workers."
        )

    @contextmanager
    def blaming_the_gpu(self) -> Iterator[None]:
        """Its errors come late, from whichever call next talks to it."""
        try:
            yield
        except RuntimeError as error:
            if not self.on_gpu:
                raise
            raise self._failure(first_line(error)) from None
