"""An input is its content: a digest of what a task holds, taken while it is read, and a cache of such digests.

Saved progress and results record these digests and nothing of where or when the files lay. Whether they still hold is
asked of the cache first, by the files' stamp, and else of the bytes.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, Unreadable
from featstats_pl.io.staging import PRIVATE
from featstats_pl.sources.shard import Item, Signal

LOST = "0" * 32  # the digest of a shard that cannot be read to its end
_CACHE_FILE = "digests-3"  # the number is its format version
_LINE_BYTES = 66
_MOST_CACHED = 1 << 20  # lines


class Content:
    """The digest of one task. Audio counts as its encoded bytes, and stored features as their values."""

    def __init__(self, stamp: str | None, *, listed: bool) -> None:
        """The ids of a `listed` shard are no part of its content, since they may spell out where it lies."""
        self.stamp = stamp  # None once the digest is known to depend on more than the stamp shows
        self._listed = listed
        self._lost = False
        self._hasher = xxhash.xxh3_128()

    def add(self, item: Item, filtered_by: str | None) -> None:
        labels = None if self._listed else item.id, item.group, item.text_length is None
        self._hasher.update(ascii((item.position, filtered_by, labels)).encode())

    def open(self, item: Item) -> Signal:
        """In place of `item.open`."""
        if item.audio_digest is None:
            self.stamp = None if item.lies_outside else self.stamp
            return self._frames(item.open())  # type: ignore[arg-type]
        self._add_audio(item.audio_digest, item.lies_outside)
        return item.open()

    def read_through(self, item: Item) -> None:
        """In place of opening and decoding it."""
        try:
            if item.audio_digest is None:
                deque(self.open(item), maxlen=0)  # type: ignore[arg-type]
            else:
                self._add_audio(item.audio_digest, item.lies_outside)
        except BadItem as error:
            self.failed(error)

    def _add_audio(self, audio_digest: Callable[[], bytes], lies_outside: bool) -> None:
        if lies_outside:
            self.stamp = None
        self._hasher.update(audio_digest())

    def _frames(self, blocks: Iterator[Array]) -> Iterator[Array]:
        for block in blocks:
            self._hasher.update(f"{block.dtype.str}{block.shape}".encode())
            self._hasher.update(np.ascontiguousarray(block).data)
            yield block

    def failed(self, error: BadItem) -> None:
        """Damage shows in the bytes, and a missing file in the stamp. Any other failure may be gone next time."""
        if isinstance(error, Unreadable) and not error.missing_path:
            self._hasher.update(b"unreadable")
            self.stamp = None

    def lose(self, error: BadItem) -> None:
        self.failed(error)
        self._lost = True

    @property
    def digest(self) -> str:
        return LOST if self._lost else self._hasher.hexdigest()


class DigestCache:
    """Lines of a stamp and a digest, which any process appends. Without them, a check is only slower."""

    def __init__(self, output: str | os.PathLike[str]) -> None:
        self._path = Path(output, PRIVATE, _CACHE_FILE).absolute()

    def load(self) -> dict[str, str]:
        try:
            lines = self._path.read_bytes().decode("latin-1").splitlines()
        except OSError:
            return {}
        return {line[:32]: line[33:] for line in lines if len(line) == _LINE_BYTES - 1}

    def add(self, stamp: str, digest: str) -> None:
        """Only to an output folder that is there already, so a run that writes nothing leaves nothing."""
        with suppress(OSError), open(self._path, "ab", buffering=0) as file:
            if file.tell() > _MOST_CACHED * _LINE_BYTES:
                file.truncate(0)
            file.write(f"{stamp} {digest}\n".encode())
