"""The one data set class. Training and the pass differ in its tasks and its last stage."""

import gc
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from featstats_pl.base.compat import unordered_loading
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.base.processes import descendants, end_processes, terminate_with_descendants
from featstats_pl.data.envelopes import InEnvelopes, opened
from featstats_pl.data.reader import Reader
from featstats_pl.data.task import Task
from featstats_pl.kernels.jit import prepare_for_forking

NumberedTasks = Iterable[tuple[int, Task]]
LastStage = Callable[[Reader, NumberedTasks], Iterator[Any]]

_LONGEST_START_SECONDS = 60


class SpeechDataset(IterableDataset[Any]):
    def __init__(self, reader: Reader, tasks: NumberedTasks, last_stage: LastStage) -> None:
        self.reader, self.tasks, self.last_stage = reader, tasks, last_stage

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.last_stage(self.reader, self.tasks)
        except FeatstatsError as error:
            yield error  # raised in a worker, torch would wrap it in a traceback


class SharedTasks:
    """Each task goes to whichever worker asks first, so none idles while work is left."""

    def __init__(self, tasks: Sequence[Task], start_method: str | None) -> None:
        self._tasks, self._taken = tasks, multiprocessing.get_context(start_method).Value("q", 0)

    def __iter__(self) -> Iterator[tuple[int, Task]]:
        while True:
            with self._taken.get_lock():
                number = self._taken.value
                self._taken.value += 1
            if number >= len(self._tasks):
                return
            yield number, self._tasks[number]


def _exit_without(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    end_processes(descendants())
    os._exit(1)


def _start_worker(ready_pids: Any, number: int) -> None:
    gc.freeze()  # or collecting would touch, and so copy, the objects that it shares with the rank
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the rank answers Ctrl-C, and ends its workers
    # torch only looks for its parent between messages, and a shard can take minutes.
    threading.Thread(target=_exit_without, args=(os.getppid(),), daemon=True).start()
    ready_pids[number] = os.getpid()


def _end_workers(workers: Iterable[BaseProcess], ready_pids: Any) -> None:
    """Each only once it has started. Until then it has the rank's signal handlers or none, and SIGTERM would be taken
    for a signal to the rank, or for a crash, and be reported in place of the real failure."""
    deadline = time.monotonic() + _LONGEST_START_SECONDS
    for worker in sorted(workers, key=lambda worker: worker.pid not in ready_pids):
        while worker.is_alive() and worker.pid not in ready_pids and time.monotonic() < deadline:
            time.sleep(0.01)
        if worker.is_alive() and worker.pid:
            terminate_with_descendants(worker.pid)


def _unchanged(message: Any) -> Any:
    return message


def run_in_workers(
    dataset: SpeechDataset, workers: int, *, start_method: str | None, in_order: bool, pinned: bool
) -> Generator[Any, None, None]:
    """All that the last stage yields, from `workers` processes, or from this one if that is 0."""
    messages: Iterable[Any] = dataset
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        if workers:
            prepare_for_forking()
            ready_pids = multiprocessing.RawArray("q", workers)
            loader = DataLoader(
                InEnvelopes(dataset),
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=workers,
                worker_init_fn=partial(_start_worker, ready_pids),
                multiprocessing_context=start_method,
                pin_memory=pinned,
                generator=torch.Generator(),  # or it would draw its seed from the user's random state
                **({} if in_order else unordered_loading()),
            )
            others = set(multiprocessing.active_children())
            messages = opened(iter(loader), workers)
            started = set(multiprocessing.active_children()) - others
    try:
        for message in messages:
            if isinstance(message, FeatstatsError):
                raise message
            yield message
    finally:
        if workers and not in_order:  # after a failure torch would wait for each one's next message
            _end_workers(started, ready_pids)
