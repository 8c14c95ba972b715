"""Handling signals for a while, inside a program that is not ours."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def ending_signals(on_sigterm: Callable[..., None] | None = None) -> Iterator[None]:
    """Afterwards, SIGINT and SIGTERM have the handlers that they had. Only the main thread can set any."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
            if on_sigterm:
                signal.signal(signal.SIGTERM, on_sigterm)
        yield
