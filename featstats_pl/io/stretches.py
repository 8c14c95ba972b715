"""Cutting one large file into stretches that several workers can read at once."""

import os
from itertools import pairwise

import numpy as np

from featstats_pl.base.arrays import Int64
from featstats_pl.io.fetch import is_command

STRETCH_BYTES = 32 << 20  # changing it makes saved progress inside a file useless
CHANGED = "it changed while it was being read"


def is_local_file(place: str) -> bool:
    return not is_command(place) and os.path.isfile(place)


def is_seekable_archive(place: str) -> bool:
    """A local zip, or a tar that is not compressed."""
    try:
        with open(place if is_local_file(place) else os.devnull, "rb") as file:
            head = file.read(262)
    except OSError:
        return False
    return head.startswith(b"PK") or head.endswith(b"ustar")


def is_worth_cutting(place: str, size: float) -> bool:
    return size >= 2 * STRETCH_BYTES and is_local_file(place)


def local_version(descriptor: int) -> str:
    """An index holds only while this stays the same."""
    status = os.fstat(descriptor)
    return f"{status.st_size} {status.st_mtime_ns}"


def cut(counts: Int64, sizes: Int64) -> list[tuple[range, float]]:
    """(positions, bytes) for stretches of about equal size, from pieces of `counts` items and `sizes` bytes each."""
    positions, offsets = (np.concatenate([[0], np.cumsum(values[counts > 0])]) for values in (counts, sizes))
    total = int(offsets[-1])
    parts = max(1, round(total / STRETCH_BYTES))
    edges = np.unique([*np.searchsorted(offsets, [total * part // parts for part in range(parts)]), len(offsets) - 1])
    stretches = [(range(positions[a], positions[b]), float(offsets[b] - offsets[a])) for a, b in pairwise(edges)]
    return stretches if len(stretches) > 1 else []
