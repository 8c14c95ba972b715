"""The one all-reduce: over NCCL where a trial at the start shows that it works, and over gloo otherwise."""

import logging
import socket
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from featstats_pl.base.arrays import Float64
from featstats_pl.cluster.failure import first_line
from featstats_pl.cluster.ranks import PATIENCE, Ranks

log = logging.getLogger(__name__)

_NCCL_SECONDS = 60
_CLEANING_SECONDS = 10


class AllReduce:
    """Every rank must make it, and then call it alike."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks = ranks
        self._device = device
        self.backend = backend_for(ranks.all_gather(_gpu_name(device))) if ranks.size > 1 else "gloo"
        if self.backend == "nccl":
            trial = np.zeros((ranks.size, 1))
            trial[ranks.rank] = np.pi
            if sum_over_nccl(trial, ranks, device) is None:
                self.backend = "gloo"

    def __call__(self, rows: Float64) -> Float64:
        """The sum over the ranks of [ranks, ...], in which each has filled only its own row."""
        if self.backend == "nccl":
            total = sum_over_nccl(rows, self._ranks, self._device)
            if total is not None:
                return total
        if self._ranks.lifeline:
            self._ranks.barrier()  # which, unlike gloo, notices a rank that has failed
            dist.all_reduce(torch.from_numpy(rows), group=self._ranks.lifeline.group)
        return rows


def _gpu_name(device: torch.device) -> str | None:
    if device.type != "cuda" or not dist.is_nccl_available():
        return None
    return f"{socket.gethostname()} {getattr(torch.cuda.get_device_properties(device), 'uuid', device.index)}"


def backend_for(gpus: list[str | None]) -> str:
    """From every rank's GPU, so that all choose alike. NCCL needs one for each rank."""
    return "nccl" if None not in gpus and len(set(gpus)) == len(gpus) else "gloo"


def sum_over_nccl(rows: Float64, ranks: Ranks, device: torch.device) -> Float64 | None:
    """None on every rank if it failed on any, which the log then says."""
    group: Any = None
    problem = None
    checksum = None
    ranks.barrier()  # the time limit counts from here
    try:
        group = dist.new_group(backend="nccl", timeout=PATIENCE)  # at its own time limit, torch kills the process
        tensor = torch.from_numpy(rows).to(device)
        _within(_NCCL_SECONDS, lambda: _sum_in_place(tensor, group, device))
        total: Float64 = tensor.cpu().numpy()
        if not np.array_equal(total[ranks.rank], rows[ranks.rank], equal_nan=True):
            problem = "it gave a wrong sum"
        checksum = zlib.crc32(total.tobytes())
    except (RuntimeError, ValueError, TimeoutError) as error:
        problem = first_line(error)
    problems = [f"rank {rank}: {said}" for rank, said in enumerate(ranks.all_gather(problem)) if said]
    if not problems and len(set(ranks.all_gather(checksum))) > 1:  # each has checked its own row
        problems = ["the ranks got different sums"]
    if group is not None:
        with suppress(RuntimeError, TimeoutError):
            _within(_CLEANING_SECONDS, lambda: _close(group, device, broken=bool(problems)))
    if not problems:
        return total
    if ranks.is_first:
        log.warning(
            "NCCL does not work here (%s), so the ranks use gloo. The result is the same. NCCL needs about 1 GB of "
            "/dev/shm (docker run --shm-size), and NCCL_DEBUG=WARN makes it say more.",
            problems[0],
        )
    return None


def _sum_in_place(tensor: torch.Tensor, group: Any, device: torch.device) -> None:
    with torch.cuda.device(device):
        work = dist.all_reduce(tensor, group=group, async_op=True)
        while not work.is_completed():  # `wait` would make the pass's stream wait too, perhaps for ever
            time.sleep(0.002)
        work.wait()


def _close(group: Any, device: torch.device, *, broken: bool) -> None:
    with torch.cuda.device(device):
        if broken and hasattr(group, "abort"):  # older torch has none
            group.abort()
        dist.destroy_process_group(group)


def _within(seconds: float, work: Callable[[], None]) -> None:
    """Runs it in a thread that can be left behind: where NCCL fails on one rank, it may hang on the others."""
    errors: list[BaseException] = []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        raise TimeoutError(f"no answer in {seconds} s")
    if errors:
        raise errors[0]
