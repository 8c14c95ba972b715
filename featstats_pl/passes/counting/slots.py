"""Memory that workers write samples into and the rank's device copies from. It is reused, and lies outside /dev/shm."""

import mmap
import multiprocessing
import os
import tempfile
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

from featstats_pl.base.arrays import Float32
from featstats_pl.frontends.transfers import page_lock, page_unlock

# One is filled, one waits in Lightning's look-ahead, and one is copied to the device. With fewer the pass would hang.
SLOTS_FOR_A_WORKER = 3


class Slots:
    """A worker takes its own in turn, and the rank gives them back in the same order."""

    def __init__(self, workers: int, samples: int, start_method: str | None) -> None:
        context = multiprocessing.get_context(start_method)
        self.samples, self._free = samples, [context.Semaphore(SLOTS_FOR_A_WORKER) for _ in range(max(workers, 1))]
        self._bytes, self._taken = len(self._free) * SLOTS_FOR_A_WORKER * samples * 4, 0
        self._descriptor = -1  # a forked worker inherits the mapping; a spawned one needs a file to map
        if workers and context.get_start_method() != "fork":
            self._descriptor = _nameless_file()
            os.ftruncate(self._descriptor, self._bytes)
        self._map()

    def _map(self) -> None:
        self._memory = np.frombuffer(mmap.mmap(self._descriptor, self._bytes), np.float32).reshape(-1, self.samples)
        self._page_locked: dict[int, bool] = {}  # of the slots that were tried

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_memory": None, "_descriptor": reduction.DupFd(self._descriptor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _descriptor=state["_descriptor"].detach())
        self._map()

    def take(self, worker: int) -> tuple[int, Float32]:
        """In a worker: (the slot, its memory [samples]), once it is free."""
        self._free[worker].acquire()
        slot, self._taken = worker * SLOTS_FOR_A_WORKER + self._taken % SLOTS_FOR_A_WORKER, self._taken + 1
        return slot, self._memory[slot]

    def tensor(self, slot: int, size: int, device: torch.device) -> torch.Tensor:
        """On the rank. For a GPU the slot is page-locked when first used, which is after the workers were forked."""
        if device.type == "cuda" and slot not in self._page_locked:
            self._page_locked[slot] = page_lock(self._memory[slot], device)
        return torch.from_numpy(self._memory[slot, :size])

    def give_back(self, slot: int) -> None:
        self._free[slot // SLOTS_FOR_A_WORKER].release()

    def close(self) -> None:
        for slot, locked in self._page_locked.items():
            if locked:
                page_unlock(self._memory[slot])
        if self._descriptor >= 0:
            os.close(self._descriptor)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("featstats-slots")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
