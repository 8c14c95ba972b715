"""Contexts, streams and events. The GPU is as slow as can be: nothing ends until the host waits for it."""

import contextlib
import os
import types
import zlib

import torch

state = types.SimpleNamespace(
    count=0, current=0, pid=None, contexts=set(), streams={}, default={}, locked={}, plans=set(), last_error=None
)


class Violation(BaseException):
    """What a real GPU would get wrong silently. No `except Exception` can swallow it."""


def touch(device=None):
    index = index_of(device)
    if state.pid not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if index >= state.count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    state.pid = os.getpid()
    state.contexts.add(index)
    return index


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return state.current if index is None else index


class Stream:
    def __init__(self, device=None, **_):
        self.index = touch(device)
        self.issued = self.done = 0
        self.after = {}
        self.reading = []
        self.device = torch.device("cuda", self.index)

    def issue(self):
        self.issued += 1
        return self, self.issued

    def finish(self, upto, after):
        self.done = max(self.done, upto)
        for number, source, checksum in self.reading:
            if number <= upto and zlib.crc32(source.data) != checksum:
                raise Violation("page-locked memory was rewritten while a non_blocking copy was reading it")
        self.reading = [one for one in self.reading if one[0] > upto]
        for other, number in after.items():
            other.finish(number, {})

    def synchronize(self):
        self.finish(self.issued, self.after)

    def record_event(self, event=None):
        return (event or Event()).record(self)

    def wait_event(self, event):
        self.after[event.stream] = max(event.number, self.after.get(event.stream, 0))

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    def record(self, stream=None):
        self.stream = stream or current_stream()
        self.number, self.after = self.stream.issued, dict(self.stream.after)
        return self

    def query(self):
        return self.stream.done >= self.number

    def synchronize(self):
        self.stream.finish(self.number, self.after)


def default_stream(device=None):
    index = touch(device)
    return state.default.get(index) or state.default.setdefault(index, Stream(index))


def current_stream(device=None):
    return state.streams.get(touch(device)) or default_stream(device)


@contextlib.contextmanager
def on_device(device):
    before, state.current = state.current, index_of(device)
    try:
        yield
    finally:
        state.current = before


@contextlib.contextmanager
def on_stream(stream):
    before, state.streams[stream.index] = state.streams.get(stream.index), stream
    try:
        with on_device(stream.index):
            yield
    finally:
        state.streams[stream.index] = before
