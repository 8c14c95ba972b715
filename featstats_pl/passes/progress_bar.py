"""The progress bar, or plain lines when standard error is not a terminal."""

import os
import sys
import threading
import time
from typing import Any, ClassVar

from tqdm import tqdm

from featstats_pl.cluster.ranks import Ranks

_FIRST_LINE_SECONDS, _LINE_SECONDS = 2.0, 30.0


class Progress:
    """Work is in the plan's weights. Only the shown one draws; it is told how far the other ranks are."""

    _drawing: ClassVar[set["Progress"]] = set()

    def __init__(self, ranks: Ranks, shown: bool) -> None:
        self.shown, self.stage, self._started = shown and ranks.is_first, 0, time.monotonic()
        self.done = self.seconds = 0.0
        self._others, self._total = (0.0, 0.0), 0.0
        self._label: str | None = None
        self._bar: Any = None
        self._lock = threading.Lock()
        self._drawing.add(self)
        if ranks.lifeline:
            ranks.lifeline.status = lambda: (self.stage, self.done, self.seconds)
            ranks.lifeline.on_statuses = self._set_others

    def begin(self, label: str, total: float | None) -> None:
        with self._lock:
            self.stage, self.done, self.seconds, self._others = self.stage + 1, 0.0, 0.0, (0.0, 0.0)
            self._label, self._total, self._started = label, total or 0.0, time.monotonic()
            self._next_draw = self._started + (0 if sys.stderr.isatty() else _FIRST_LINE_SECONDS)
        self._draw()

    def advance(self, work: float, seconds: float) -> None:
        self.done, self.seconds = self.done + work, self.seconds + seconds
        self._draw()

    def _set_others(self, statuses: list[tuple[int, float, float] | None]) -> None:
        current = [status for status in statuses if status and status[0] == self.stage]
        self._others = sum(status[1] for status in current), sum(status[2] for status in current)
        self._draw()

    def metrics(self) -> dict[str, float]:
        """Of the stage under way, over all ranks."""
        audio, done = self.seconds + self._others[1], self.done + self._others[0]
        share = {"share_done": done / self._total} if self._total else {}
        return {**share, "times_real_time": audio / max(time.monotonic() - self._started, 1e-3)}

    def _draw(self) -> None:
        with self._lock:
            if not self.shown or self._label is None or (now := time.monotonic()) < self._next_draw:
                return
            elapsed, audio = max(now - self._started, 1e-3), self.seconds + self._others[1]
            share = min(1.0, (self.done + self._others[0]) / self._total) if self._total else None
            rate = f"{audio / 3600:,.1f} h of audio, {audio / elapsed:,.0f}x real time" if audio else ""
            if share and not audio:
                rate = f"{60 * share / elapsed:.0%} a minute"
            left = f"{tqdm.format_interval(elapsed * (1 - share) / share)} left" if share else ""
            words = ", ".join(filter(None, (rate, f"{tqdm.format_interval(elapsed)} gone", left)))
            if sys.stderr.isatty():
                self._next_draw = now + 0.1
                self._draw_bar(share, words)
            else:
                self._next_draw = now + _LINE_SECONDS
                percent = "" if share is None else f"{share:.0%}, "
                print(f"{self._label}: {percent}{words}", file=sys.stderr, flush=True)

    def _draw_bar(self, share: float | None, words: str) -> None:
        if self._bar is None:
            layout = "{desc}{postfix}" if share is None else "{desc} {percentage:3.0f}%|{bar}|{postfix}"
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80  # some terminals give no size
            self._bar = tqdm(desc=self._label, total=1.0, leave=False, bar_format=layout, ncols=columns, nrows=2)
        self._bar.n = share or 0
        self._bar.set_postfix_str(words)

    def end(self) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.close()
            self._bar = self._label = None

    def close(self) -> None:
        self.end()
        self._drawing.discard(self)

    @classmethod
    def clear_all(cls) -> None:
        """Before a last message."""
        for progress in list(cls._drawing):
            progress.end()
