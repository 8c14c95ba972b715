"""Mapped files that may shrink.

Touching a page past a file's new end kills the process. `Blob` looks at the size between blocks, which makes most such
files bad items.
"""

import mmap
from weakref import WeakKeyDictionary

_size_needed: "WeakKeyDictionary[mmap.mmap, int]" = WeakKeyDictionary()


def map_file(descriptor: int, offset: int, size: int) -> mmap.mmap:
    """`offset` is a multiple of mmap.ALLOCATIONGRANULARITY. Raises OSError or ValueError if it cannot be mapped."""
    mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=offset)
    _size_needed[mapping] = offset + size
    return mapping


def has_shrunk(mapping: mmap.mmap) -> bool:
    try:
        return mapping in _size_needed and mapping.size() < _size_needed[mapping]
    except OSError:  # as for a file that was removed from a network file system
        return True
