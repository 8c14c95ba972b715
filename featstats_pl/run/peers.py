"""Heartbeats, progress and the news of a failure, through the job's key-value store. None of it is a collective."""

import json
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from featstats_pl.ranks import PATIENCE
from featstats_pl.run.layout import Layout
from featstats_pl.run.progress import Progress
from featstats_pl.watchdog import TICK_SECONDS, Failure, Watchdog

_BEAT_SECONDS = 0.25
LOST_AFTER_SECONDS = 60.0  # generous: the user's code may hold the GIL for long, and a closed connection shows at once
_FAREWELL_SECONDS = 2.0


class Peers:
    def __init__(self, layout: Layout, run_id: str, progress: Progress, watchdog: Watchdog) -> None:
        self.layout, self.progress, self.watchdog = layout, progress, watchdog
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # A connection of our own: the process group's is locked while it waits.
        store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=LOST_AFTER_SECONDS))
        self._store = dist.PrefixStore(f"featstats/{run_id}", store)
        self._stopping, self.beats = threading.Event(), 0
        self._ring: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
        self._threads = [threading.Thread(target=target, daemon=True) for target in (self._beat, self._hold_on_to_next)]
        self._say_alive()

    def start(self) -> None:
        """After every rank has made its `Peers`."""
        self.watchdog.agree, self.watchdog.checks = self.agree_on, [*self.watchdog.checks, self.check]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Every rank must call this."""
        self._stopping.set()
        dist.send(torch.zeros(1), (self.layout.rank - 1) % self.layout.size, self._ring)
        for thread in self._threads:
            thread.join()

    def _hold_on_to_next(self) -> None:
        """Nothing is sent until the end, but the wait fails as soon as that rank's process is gone."""
        rank = (self.layout.rank + 1) % self.layout.size
        try:
            dist.recv(torch.zeros(1), rank, self._ring)
        except RuntimeError:
            time.sleep(2 * TICK_SECONDS)  # its parent may know more
            self.watchdog.fail(self.lost(rank))

    def _say_alive(self) -> None:
        self.beats, self._ticks_since_beat = self.beats + 1, 0
        state = [self.beats, self.progress.stage, self.progress.done, self.progress.seconds]
        self._store.set(f"beat/{self.layout.rank}", json.dumps(state))

    def _beat(self) -> None:
        # Rank 0 watches all others, and rank 1 watches it. Silence is counted in beats, so a suspended job lives.
        watched = {0: range(1, self.layout.size), 1: range(1)}.get(self.layout.rank, range(0))
        heard = dict.fromkeys(watched, (0, 0))  # rank: (its last beat, ours when we first saw that)
        try:
            while not self._stopping.wait(_BEAT_SECONDS):
                self._say_alive()
                if self._store.check(["failure"]):
                    self.watchdog.fail(Failure(*json.loads(self._store.get("failure"))))
                states = (
                    [json.loads(state) for state in self._store.multi_get([f"beat/{rank}" for rank in watched])]
                    if watched
                    else []
                )
                for rank, state in zip(watched, states, strict=True):
                    if state[0] != heard[rank][0]:
                        heard[rank] = state[0], self.beats
                    elif (self.beats - heard[rank][1]) * _BEAT_SECONDS > LOST_AFTER_SECONDS:
                        self.watchdog.fail(self.lost(rank))
                current = [state for state in states if state[1] == self.progress.stage]
                self.progress.set_others(sum(state[2] for state in current), sum(state[3] for state in current))
        except RuntimeError:
            self.watchdog.fail(self.lost(0))

    def lost(self, rank: int) -> Failure:
        return Failure(
            1, f"Rank {rank} no longer answers: its process or node is lost. Run the same command to continue."
        )

    def agree_on(self, failure: Failure) -> Failure:
        """The job's first failure. Its message is left out where another process of this node prints it."""
        rank, local_rank = self.layout.rank, self.layout.local_rank
        ours = failure if failure.rank is not None else failure._replace(rank=rank)
        first: list[Failure] = []

        def exchange() -> None:
            with suppress(RuntimeError):
                first.append(Failure(*json.loads(self._store.compare_set("failure", "", json.dumps(ours)))))
                self._store.add("told", 1)
                while rank == 0 and self._store.add("told", 0) < self.layout.size:  # the store may end with rank 0
                    time.sleep(0.05)

        thread = threading.Thread(target=exchange, daemon=True)  # a store on a lost node never answers
        thread.start()
        thread.join(_FAREWELL_SECONDS)
        if not first:
            return failure if rank == 1 or local_rank == 0 else failure._replace(message="")
        on_this_node = first[0].rank in range(rank - local_rank, rank - local_rank + self.layout.local_size)
        speaks = first[0].rank == rank or (local_rank == 0 and not on_this_node)
        return first[0] if speaks else first[0]._replace(message="")

    def check(self) -> Failure | None:
        """The watchdog asks at each tick, because our own thread hangs if the store's node has vanished."""
        self._ticks_since_beat += 1
        stuck = self._ticks_since_beat * TICK_SECONDS > LOST_AFTER_SECONDS and not self._stopping.is_set()
        return self.lost(0) if stuck else None
