"""Libraries round differently on other numbers of threads, and those vary with the ranks and the workers."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController  # opening a result needs only NumPy

    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[Any]:
    """For NumPy's matrix products."""
    limit: AbstractContextManager[Any] = _libraries().limit(limits=1)
    return limit


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """As in a data loader's worker."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def ask_mkl_for_the_same_bits() -> None:
    """For a model that needs all the threads. MKL reads this at its first call, and offers it only on Intel's CPUs."""
    with suppress(OSError):
        if "GenuineIntel" in Path("/proc/cpuinfo").read_text():
            os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
