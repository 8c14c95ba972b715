"""The one channel between the ranks, and the one way in which a lost rank is noticed.

A thread on every rank sends rank 0 a beat over gloo, four times a second, and gets a reply. Progress, failures and the
values that ranks exchange ride on these. So a rank can wait for the others as long as they live, a dead process shows
at once as a closed connection, and a failure anywhere ends every wait.
"""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from featstats_pl.cluster.failure import Failure

SILENCE = timedelta(minutes=5)  # after which a rank is given up. Generous, since the user's code may hold the GIL
_BEAT_SECONDS = 0.25
_FAREWELL_SECONDS = 3.0


class _Beat(NamedTuple):
    failure: Failure | None
    offer: list[Any]  # empty, or the value to exchange; in a reply, the answer
    status: Any = None


class _Exchange(NamedTuple):
    value: Any
    answer: Callable[[list[Any]], Any]
    last: bool


class Lifeline:
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(), dist.get_world_size()
        self.failure: Failure | None = None  # the job's first, once the ranks have agreed on it
        self.on_failure: Callable[[Failure], None] = lambda failure: None
        self.status: Callable[[], Any] = lambda: None
        self.on_statuses: Callable[[list[Any]], None] = lambda others: None  # called on rank 0
        self._own_failure: Failure | None = None
        self._request: _Exchange | None = None
        self._offers: dict[int, Any] = {}
        self._outcome: Any = None
        self._urgent, self._answered = threading.Event(), threading.Event()
        dist.barrier(group)  # ranks may come hours apart, and silence counts only from here
        threading.Thread(target=self._run, daemon=True).start()

    def exchange(self, value: Any, answer: Callable[[list[Any]], Any], *, last: bool = False) -> tuple[Any, list[Any]]:
        """Waits for every rank's value. Returns (`answer` of them, on rank 0 the values). `last` ends the thread."""
        self._answered.clear()
        self.check()
        self._request = _Exchange(value, answer, last)
        self._urgent.set()
        self._answered.wait()
        self.check()
        outcome: tuple[Any, list[Any]] = self._outcome
        self._outcome = None
        return outcome

    def check(self) -> None:
        if self.failure:
            raise self.failure.as_error()

    def announce(self, failure: Failure) -> Failure:
        """From any thread. Returns the job's first failure, which may be another."""
        self._own_failure = self._own_failure or failure
        self._urgent.set()
        for _ in range(round(_FAREWELL_SECONDS / 0.01)):
            if self.failure:
                break
            threading.Event().wait(0.01)
        return self.failure or failure

    def _run(self) -> None:
        try:
            failure = self._beat()
        except Exception as error:  # or the main thread would wait for ever
            failure = Failure.of(error)
        if failure:
            self.failure = failure
            self._answered.set()
            self.on_failure(failure)

    def _beat(self) -> Failure | None:
        offered = None
        while True:
            self._urgent.wait(_BEAT_SECONDS)
            request = self._request
            beat = _Beat(
                self._own_failure, [request.value] if request and request is not offered else [], self.status()
            )
            offered = request
            reply = self._lead(beat, request) if self.rank == 0 else self._follow(beat)
            if reply.failure:
                return reply.failure
            if reply.offer and request:
                self._outcome, self._offers = (reply.offer[0], self._in_order()), {}
                self._request = offered = None
                self._urgent.clear()
                self._answered.set()
                if request.last:
                    return None

    def _in_order(self) -> list[Any]:
        return [self._offers[rank] for rank in sorted(self._offers)]

    def _follow(self, beat: _Beat) -> _Beat:
        try:
            self._send(pickle.dumps(beat), 0)
            return self._receive(0)
        except RuntimeError:
            return _Beat(Failure.of_lost(0), [])

    def _lead(self, own: _Beat, request: _Exchange | None) -> _Beat:
        beats, lost = {0: own}, []
        for rank in range(1, self.size):
            try:
                beats[rank] = self._receive(rank)
            except RuntimeError:
                lost.append(Failure.of_lost(rank))
        self._offers |= {rank: beat.offer[0] for rank, beat in beats.items() if beat.offer}
        failures = [*lost, *(beat.failure for beat in beats.values() if beat.failure)]
        complete = request and len(self._offers) == self.size
        # A signal is the better message: it also kills workers, which then look like the cause.
        first = max(failures, key=lambda failure: failure.status > 128, default=None)
        reply = _Beat(first, [request.answer(self._in_order())] if request and complete else [])
        pickled = pickle.dumps(reply)
        for rank in beats.keys() - {0}:
            try:
                self._send(pickled, rank)
            except RuntimeError:
                reply = _Beat(reply.failure or Failure.of_lost(rank), [])
        with suppress(OSError):  # a progress line that cannot be printed
            self.on_statuses([beat.status for rank, beat in beats.items() if rank])
        return reply

    def _send(self, pickled: bytes, rank: int) -> None:
        for tensor in (torch.tensor([len(pickled)]), torch.frombuffer(bytearray(pickled), dtype=torch.uint8)):
            self.group.send([tensor], rank, 0).wait(SILENCE)

    def _receive(self, rank: int) -> _Beat:
        self.group.recv([size := torch.zeros(1, dtype=torch.int64)], rank, 0).wait(SILENCE)
        self.group.recv([data := torch.empty(int(size), dtype=torch.uint8)], rank, 0).wait(SILENCE)
        beat: _Beat = pickle.loads(data.numpy().data)
        return beat
