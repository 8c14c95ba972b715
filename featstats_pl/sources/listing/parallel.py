"""Listing a long manifest in several processes. Each runs the same reader over its own blocks of lines."""

import fcntl
import gc
import heapq
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from multiprocessing.connection import Connection
from operator import itemgetter

from featstats_pl.base.cores import allowed_cores
from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.io.text import Share
from featstats_pl.sources.entry import Entry, Request
from featstats_pl.sources.listing.packing import PackedEntries, batches

LONG_BYTES = 32 << 20
_MOST_PROCESSES = 4  # each reads the whole file, and every rank has as many
_GZIP_RATIO = 8

Reader = Callable[[Request], Iterator[Entry]]


def processes_for(manifest: str) -> int:
    if not os.path.isfile(manifest) or multiprocessing.current_process().daemon:  # which may have no children
        return 1
    size = os.path.getsize(manifest) * (_GZIP_RATIO if manifest.endswith(".gz") else 1)
    return min(allowed_cores(), _MOST_PROCESSES) if size > LONG_BYTES else 1


def _work(read: Reader, request: Request, pipe: Connection, parents_ends: list[Connection]) -> None:
    """Sends (block, batch) for the entries of its blocks, then None or what went wrong."""
    for end in parents_ends:
        end.close()  # so that sending fails once the parent is gone
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.disable()  # listing makes no cycles, and looking for them would copy the parent's memory
    share = request.share
    with suppress(BrokenPipeError):
        try:
            for block, entries in groupby(read(request), lambda _: share.block):
                if block % share.count == share.index:
                    for batch in batches(entries, request):
                        pipe.send((block, batch))
            pipe.send(None)
        except FeatstatsError as error:
            pipe.send((ConfigError if isinstance(error, ConfigError) else FeatstatsError)(str(error)))


def _received(pipe: Connection) -> Iterator[tuple[int, PackedEntries]]:
    try:
        while message := pipe.recv():
            if isinstance(message, FeatstatsError):
                raise message
            yield message
    except (EOFError, OSError):
        raise FeatstatsError("A process that was listing the manifest died. It may have run out of memory.") from None


def packed_batches(read: Reader, request: Request, count: int) -> Iterator[PackedEntries]:
    """In the manifest's order, and the same for any `count` of processes."""
    if count == 1:
        yield from batches(read(request), request)
        return
    context, pipes, processes = multiprocessing.get_context("fork"), list[Connection](), []
    try:
        for index in range(count):
            ours, theirs = context.Pipe(duplex=False)
            pipes.append(ours)
            with suppress(AttributeError, OSError):  # room for a few blocks, so that no process waits for another
                fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 1 << 20)
            arguments = read, replace(request, share=Share(index, count)), theirs, pipes
            (process := context.Process(target=_work, args=arguments, daemon=True)).start()
            processes.append(process)
            theirs.close()
        for _, batch in heapq.merge(*map(_received, pipes), key=itemgetter(0)):
            yield batch
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()
