"""Making a long listing in several processes.

For a manifest of lines, each runs the same reader over its own blocks. Any other reader has to see every entry, so it
stays in this process, and a second one packs what it finds.
"""

import fcntl
import gc
import heapq
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from multiprocessing.connection import Connection
from operator import itemgetter
from typing import Any

from featstats_pl.base.cores import allowed_cores
from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.io.text import Share
from featstats_pl.sources.entry import Entry, Request
from featstats_pl.sources.listing.packing import PackedEntries, Rows, batches, packer

LONG_BYTES = 32 << 20
LONG_BATCHES = 32  # a listing that ends before would not repay a second process
_MOST_PROCESSES = 4  # each reads the whole file, and every rank has as many
_GZIP_RATIO = 8

Reader = Callable[[Request], Iterator[Entry]]
Packer = Callable[[Rows], PackedEntries]
Work = Callable[[Connection], None]


def _usable_cores() -> int:
    return 1 if multiprocessing.current_process().daemon else allowed_cores()  # a daemon may have no children


def processes_for(manifest: str) -> int:
    if not os.path.isfile(manifest):
        return 1
    size = os.path.getsize(manifest) * (_GZIP_RATIO if manifest.endswith(".gz") else 1)
    return min(_usable_cores(), _MOST_PROCESSES) if size > LONG_BYTES else 1


def _run(work: Work, pipe: Connection, parents_ends: list[Connection]) -> None:
    for end in parents_ends:
        end.close()  # so that the pipe fails once the parent is gone
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.disable()  # listing makes no cycles, and looking for them would copy the parent's memory
    with suppress(ConnectionError, EOFError):
        try:
            work(pipe)
        except FeatstatsError as error:
            pipe.send((ConfigError if isinstance(error, ConfigError) else FeatstatsError)(str(error)))


@contextmanager
def _forked(works: list[Work], *, duplex: bool) -> Iterator[list[Connection]]:
    """A process for each, and the pipes to them."""
    context, pipes, processes = multiprocessing.get_context("fork"), list[Connection](), []
    try:
        for work in works:
            ours, theirs = context.Pipe(duplex)
            pipes.append(ours)
            with suppress(AttributeError, OSError):  # room for a few blocks, so that no process waits for another
                fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 1 << 20)
            (process := context.Process(target=_run, args=(work, theirs, pipes), daemon=True)).start()
            processes.append(process)
            theirs.close()
        yield pipes
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()


def _received(pipe: Connection) -> Iterator[Any]:
    """Up to a None."""
    try:
        while message := pipe.recv():
            if isinstance(message, FeatstatsError):
                raise message
            yield message
    except (EOFError, OSError):
        raise FeatstatsError("A process that was listing the data died. It may have run out of memory.") from None


def _list_share(read: Reader, request: Request, pipe: Connection) -> None:
    """Sends (block, batch) for the entries of its blocks."""
    share, pack = request.share, packer(request.wanted)
    for block, entries in groupby(read(request), lambda _: share.block):
        if block % share.count == share.index:
            for rows in batches(entries, request.wanted):
                pipe.send((block, pack(rows)))
    pipe.send(None)


def _pack_what_comes(pack: Packer, pipe: Connection) -> None:
    while True:
        pipe.send(pack(pipe.recv()))


def _packed_beside(found: Iterator[Rows], pack: Packer) -> Iterator[PackedEntries]:
    """Each batch is packed while the next is found."""
    if not (rows := next(found, None)):
        return
    with _forked([partial(_pack_what_comes, pack)], duplex=True) as (pipe,):
        packed = _received(pipe)
        while rows:
            with suppress(ConnectionError):  # receiving will say that it died
                pipe.send(rows)
            rows = next(found, None)
            yield next(packed)


def packed_batches(read: Reader, request: Request, count: int) -> Iterator[PackedEntries]:
    """In the reader's order, and the same for any `count` of processes that share a manifest's lines."""
    if count == 1:
        found, pack = batches(read(request), request.wanted), packer(request.wanted)
        yield from map(pack, islice(found, LONG_BATCHES) if _usable_cores() > 1 else found)
        yield from _packed_beside(found, pack)
        return
    requests = [replace(request, share=Share(index, count)) for index in range(count)]
    with _forked([partial(_list_share, read, one) for one in requests], duplex=False) as pipes:
        for _, batch in heapq.merge(*map(_received, pipes), key=itemgetter(0)):
            yield batch
