"""Numba compilation for the few inner loops: on first call, and kept in Numba's cache where there is room for one."""

import hashlib
import logging
import mmap
import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.registry import cpu_target

Function = TypeVar("Function", bound=Callable[..., Any])
log = logging.getLogger("featstats_pl")

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
# Numba notices an edit only in a kernel's own file, but kernels also use the helpers in this folder.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()[:12]
_kernels: list["_Kernel"] = []


class _Kernel:
    def __init__(self, function: Any) -> None:
        function.__qualname__ += f"_{_SOURCES}"  # which names its files in the cache
        self.function = function
        self.seconds_compiling = 0.0
        try:
            self._use(cache=True)
        except RuntimeError:  # no folder is writable
            self._use(cache=False)
        _kernels.append(self)

    def _use(self, *, cache: bool) -> None:
        self.cached = cache
        self._dispatcher = numba.njit(cache=cache, **_OPTIONS)(self.function)

    def __call__(self, *arguments: Any) -> Any:
        started = time.perf_counter()
        known = len(self._dispatcher.overloads)
        try:
            result = self._dispatcher(*arguments)
        except (OSError, EOFError, pickle.UnpicklingError):  # no kernel raises these: the cache is full or cut short
            self._use(cache=False)
            known = 0
            result = self._dispatcher(*arguments)
        if len(self._dispatcher.overloads) > known:
            self.seconds_compiling += time.perf_counter() - started
        return result


class _Announcer(event.Listener):  # type: ignore[misc]
    """Explains the wait, once for a process and the workers forked from it."""

    def __init__(self) -> None:
        self._said = mmap.mmap(-1, 2)  # shared; a byte for each of the two remarks

    def on_start(self, compiling: Any) -> None:
        function = getattr(compiling.data["dispatcher"], "py_func", None)  # other libraries compile too
        for kernel in _kernels:
            if kernel.function is function and not self._said[kernel.cached]:
                self._said[kernel.cached] = 1
                remedy = "To keep them for later runs, set NUMBA_CACHE_DIR to a new, writable folder with room."
                log.info(
                    "Compiling the kernels for this CPU. %s", "Later runs reuse them." if kernel.cached else remedy
                )

    def on_end(self, compiling: Any) -> None:
        pass


def _forget_seconds() -> None:
    for kernel in _kernels:
        kernel.seconds_compiling = 0.0


event.register("numba:compile", _Announcer())
os.register_at_fork(after_in_child=_forget_seconds)


def seconds_compiling() -> float:
    """The time that this process has spent so far on compiling kernels or loading them."""
    return sum(kernel.seconds_compiling for kernel in _kernels)


def prepare_for_forking() -> None:
    """Loads the part of Numba that its first kernel would, so that workers share one copy."""
    cpu_target.target_context.refresh()


def compiled(function: Function) -> Function:
    """For a function that Python calls. A cache that is read-only, full or cut short only costs time."""
    return cast(Function, _Kernel(function))


def inner(function: Function) -> Function:
    """For a function that only compiled code calls, and that allocates nothing. It counts no references to arrays."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))
