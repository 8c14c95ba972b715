"""Ending a command on any failure or signal: at once, with one message, and with nothing left behind.

It works from a thread, because the main one may be blocked in a read, where Python runs no handlers.
"""

import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from featstats_pl.base.processes import descendants, end_processes
from featstats_pl.base.redaction.secrets import redact_message
from featstats_pl.cluster.failure import Failure
from featstats_pl.io.staging import renaming

if TYPE_CHECKING:
    from featstats_pl.cluster.lifeline import Lifeline


def for_the_terminal(text: str) -> str:
    """Without credentials, and without the control characters that names in the data may hold."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", redact_message(text))


class Watchdog:
    def __init__(self, speaks: bool, at_the_end: Callable[[Failure], None]) -> None:
        self.speaks = speaks  # one process on each node does
        self._at_the_end = at_the_end
        self.before_message: Callable[[], None] = lambda: None
        self.lifeline: Lifeline | None = None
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

    def listen_to(self, lifeline: "Lifeline | None") -> None:
        if lifeline:
            self.lifeline, lifeline.on_failure = lifeline, self.fail

    def _leave_to_parent(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN if number == signal.SIGINT else signal.SIG_DFL)

    def _watch(self, signals: int) -> None:
        while True:
            for number in set(os.read(signals, 64)) & set(self._signals):
                self.fail(Failure.of_signal(number))

    def fail(self, failure: Failure) -> NoReturn:
        """From any thread. The first caller decides; later ones wait here for the end."""
        self._failing.acquire()
        renaming.acquire()
        try:
            failure = self.lifeline.announce(failure) if self.lifeline else failure
            self.before_message()
            if self.speaks or (self.lifeline and (self.lifeline.rank, failure.lost_rank) == (1, 0)):
                print(f"Error: {for_the_terminal(failure.message)}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        finally:
            try:
                with suppress(OSError):  # nobody may be reading any more
                    self._at_the_end(failure)
                # The main thread would otherwise report the death of its workers.
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                end_processes(descendants())
            finally:
                os._exit(failure.status)
