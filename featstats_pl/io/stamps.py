"""Telling, without reading them, that files are still as they were. As in git's index, this is only ever a cache."""

import os
import stat
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import xxhash

from featstats_pl.base.errors import Unreadable
from featstats_pl.io import remote
from featstats_pl.io.fetch import is_command

LOOKUP_THREADS = 32  # each look-up of a URL is a round trip
_SECOND = 10**9
# A file that changed within the last tick of its file system's clock could change again and keep its times.
SETTLING_SECONDS = 0.02
_COARSE_SECONDS = 2  # where times are whole seconds
_ABSENT = ()


def _local_state(path: str, now: int) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return _ABSENT
    except (OSError, ValueError):
        return None
    changed = status.st_ctime_ns
    tick = _SECOND * (SETTLING_SECONDS if changed % _SECOND else _COARSE_SECONDS)
    if abs(now - changed) < tick or not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns, changed, status.st_ino


def _remote_state(url: str) -> tuple[Any, ...] | None:
    with suppress(Unreadable):
        return remote_state(url, remote.info(url))
    return None


def remote_state(url: str, info: remote.RemoteInfo) -> tuple[Any, ...] | None:
    """None without an ETag or the like."""
    return (remote.identity(url), *info) if info.version else None


def stamp_of_states(states: list[Any]) -> str | None:
    return None if None in states else xxhash.xxh3_128_hexdigest(ascii(states).encode())


def stamp_of(places: Iterable[str]) -> str | None:
    """Changes whenever one of the files or URLs may have. None if that cannot be told, as for a command.

    Take it before reading them, so that a change during the read shows next time.
    """
    now = time.time_ns()
    states: list[Any] = []
    urls = []
    for place in dict.fromkeys(places):
        if is_command(place):
            return None
        if remote.is_url(place):
            urls.append(place)
        else:
            states += place, _local_state(place, now)
    if urls:
        with ThreadPoolExecutor(LOOKUP_THREADS) as pool:
            states += pool.map(_remote_state, urls)
    return stamp_of_states(states)
