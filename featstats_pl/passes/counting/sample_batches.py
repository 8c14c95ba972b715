"""What workers send when the rank runs the front end: samples in a slot, and what is known of their utterances."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from featstats_pl.base.arrays import Float32
from featstats_pl.data.reader import End, Reader
from featstats_pl.data.workers import NumberedTasks
from featstats_pl.frontends.base import Chunk
from featstats_pl.kernels.jit import seconds_compiling
from featstats_pl.passes.counting.slots import Slots
from featstats_pl.stats.utterance import Utterance


class SampleBatch:
    """Some of a task's events, with its chunks' samples end to end in a slot.

    It is no tuple or dataclass, so Lightning neither casts nor copies what is in it.
    """

    def __init__(self, number: int) -> None:
        self.number = number  # of its task
        self.events: list[Utterance | End | None] = []  # None stands for the next chunk
        self.sizes: list[int] = []
        self.contexts: list[Any] = []
        self.slot: int | None = None
        self.oversized: Float32 | None = None  # a chunk that fits no slot comes alone, in the message
        self.compiling_seconds = 0.0

    @property
    def ends_task(self) -> bool:
        return isinstance(self.events[-1], End)


@dataclass(frozen=True)
class Packer:
    """The workers' last stage."""

    slots: Slots

    def __call__(self, reader: Reader, tasks: NumberedTasks) -> Iterator[SampleBatch]:
        worker = info.id if (info := get_worker_info()) else 0
        for number, task in tasks:
            batch, filled, compiling = SampleBatch(number), 0, seconds_compiling()
            for event in reader.events(task):
                if not isinstance(event, Chunk):
                    assert not isinstance(event, dict)
                    batch.events.append(event)
                    continue
                size = len(event.samples)
                if batch.sizes and filled + size > self.slots.samples:
                    yield batch
                    batch, filled = SampleBatch(number), 0
                if size > self.slots.samples:
                    batch.oversized = event.samples
                else:
                    if batch.slot is None:
                        batch.slot, memory = self.slots.take(worker)
                    memory[filled : filled + size] = event.samples
                filled += size
                batch.events.append(None)
                batch.sizes.append(size)
                batch.contexts.append(event.context)
            batch.compiling_seconds = seconds_compiling() - compiling
            yield batch
