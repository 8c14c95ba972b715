"""Copies between the host and a GPU. Page-locked memory lets the host go on meanwhile; without it they only wait."""

import logging
from contextlib import suppress
from functools import cache

import numpy as np
import torch

from featstats_pl.base.arrays import Array, Int64

log = logging.getLogger(__name__)


@cache
def _say_once_that_locking_failed() -> None:
    log.warning(
        "Memory cannot be page-locked here, so copies to and from the GPU are slower. The result is the same. "
        "Lower data.num_workers, or raise `ulimit -l` (docker run --ulimit memlock=-1)."
    )


def page_lock(memory: Array, device: torch.device) -> bool:
    """Whether it could be locked. If so, call `page_unlock` before it is freed."""
    if int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)) == 0:
        return True
    # CUDA keeps the error for whoever asks next, and torch asks after each kernel. So this kernel takes the blame.
    with suppress(RuntimeError):
        torch.ones(1, device=device)
    _say_once_that_locking_failed()
    return False


def page_unlock(memory: Array) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)


def pinned_if_possible(values: torch.Tensor) -> torch.Tensor:
    try:
        return values.pin_memory()
    except RuntimeError:
        _say_once_that_locking_failed()
        return values


def uploaded(vectors: list[Int64], device: torch.device) -> list[torch.Tensor]:
    """The vectors on the device, by one copy."""
    staged = torch.from_numpy(np.concatenate(vectors, dtype=np.int64))
    if device.type == "cuda":
        staged = pinned_if_possible(staged)
    together = staged.to(device, non_blocking=True)
    return list(together.split_with_sizes([len(vector) for vector in vectors]))


def downloaded(values: torch.Tensor) -> torch.Tensor:
    """A copy on the host. Read it only once the device has got this far."""
    try:
        return values.to("cpu", non_blocking=True, copy=True)  # torch page-locks the memory for it
    except RuntimeError:
        on_host = values.to("cpu", copy=True)
        _say_once_that_locking_failed()
        return on_host
