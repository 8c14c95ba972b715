"""Arithmetic on one thread. Libraries round differently on more, and how many there are varies with the ranks."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController  # opening a result needs only NumPy

    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[Any]:
    """For NumPy's matrix products."""
    limit: AbstractContextManager[Any] = _libraries().limit(limits=1)
    return limit
