"""Whether the shards of an earlier run are still as it wrote them."""

import os
import time
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from featstats_pl.base.errors import BadItem
from featstats_pl.data.content import DigestCache
from featstats_pl.io.blob import Blob
from featstats_pl.io.stamps import SETTLING_SECONDS, stamp_of


class FileDigests:
    """Of the files in an output folder, by their names there. They share the inputs' cache."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cache = DigestCache(folder)

    @cached_property
    def _cached(self) -> dict[str, str]:
        return self._cache.load()

    def of(self, name: str, known: str | None = None) -> str | None:
        path = os.path.abspath(self._folder / name)
        stamp = stamp_of([path])
        if stamp in self._cached:
            return self._cached[stamp]
        try:
            found = known or Blob.from_path(path).digest().hex()
        except BadItem:
            return None
        if stamp:
            self._cache.add(stamp, found)
        return found

    def note(self, written: Mapping[str, str]) -> None:
        """Saves the next run reading these files."""
        time.sleep(SETTLING_SECONDS)
        for name, known in written.items():
            self.of(name, known)
