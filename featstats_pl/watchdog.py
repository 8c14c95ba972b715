"""Ending the process on any failure or signal: at once, with one message, and with nothing left behind.

It works from a thread, because the main one may be blocked in a collective or a read, where Python runs no handlers.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from featstats_pl.processes import descendants, end_processes
from featstats_pl.redact import redact
from featstats_pl.results.staging import renaming

TICK_SECONDS = 0.2
_GRACE_SECONDS = 2.0


class Failure(NamedTuple):
    status: int
    message: str
    rank: int | None = None  # where it happened, once it has been passed on


class Watchdog:
    def __init__(self) -> None:
        self.checks: list[Callable[[], Failure | None]] = []
        self.agree: Callable[[Failure], Failure] | None = None  # tells the other ranks
        self.before_message: Callable[[], None] = lambda: None
        self.children: list[subprocess.Popen[bytes]] = []  # ranks, which get a moment to end by themselves
        self.quiet_on_signal = False  # until the ranks can agree on who speaks
        self._failing = threading.Lock()
        self._signals = [number for number in (signal.SIGHUP,) if signal.getsignal(number) != signal.SIG_IGN]
        self._signals += [signal.SIGINT, signal.SIGTERM]

    def start(self) -> None:
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing)
        for number in self._signals:
            signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=self._leave_to_parent)
        threading.Thread(target=self._watch, args=(reading,), daemon=True).start()

    def _leave_to_parent(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN if number == signal.SIGINT else signal.SIG_DFL)

    def _watch(self, signals: int) -> None:
        while True:
            numbers = os.read(signals, 64) if select.select([signals], [], [], TICK_SECONDS)[0] else b""
            for number in set(numbers) & set(self._signals):
                message = f"Stopped by {signal.Signals(number).name}."
                self.fail(Failure(128 + number, "" if self.quiet_on_signal and not self.agree else message))
            for failure in filter(None, (check() for check in self.checks)):
                self.fail(failure)

    def fail(self, failure: Failure) -> NoReturn:
        """From any thread. The first caller decides; later ones wait here for the end."""
        self._failing.acquire()
        renaming.acquire()
        try:
            failure = self.agree(failure) if self.agree else failure
            self.before_message()
            if failure.message:
                print(f"Error: {redact(failure.message)}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        finally:
            try:
                self._end_descendants()
            finally:
                os._exit(failure.status)

    def _end_descendants(self) -> None:
        before = descendants()  # a rank that ends now takes its workers out of our tree
        deadline = time.monotonic() + (_GRACE_SECONDS if self.agree else 0)
        while time.monotonic() < deadline and any(child.poll() is None for child in self.children):
            time.sleep(0.02)
        # The main thread would otherwise report the death of its workers.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        end_processes({*before, *descendants()})
