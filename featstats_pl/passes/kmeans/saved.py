"""The saved progress of k-means: the centroids after each pass, and what each rank has of the pass under way."""

import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from featstats_pl.base.arrays import Array
from featstats_pl.io.staging import PRIVATE, replace_file, writing_to
from featstats_pl.output.result import FORMAT_VERSION

Arrays = dict[str, Array]

_SHARE_OF_TIME = 0.02  # the most that is spent on saving within a pass


class SavedClustering:
    def __init__(self, output: Path, key: str) -> None:
        """`key` stands for all that decides the centroids, the data's content too."""
        self._folder = output / PRIVATE / "kmeans" / f"{key}.{FORMAT_VERSION}"
        self._own_name = uuid.uuid4().hex
        self._next_save = 0.0

    def forget(self, *, own_too: bool) -> None:
        """What other data or settings left."""
        for folder in self._folder.parent.glob("*"):
            if own_too or folder != self._folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _write(self, name: str, arrays: Arrays) -> None:
        with writing_to(self._folder):
            content = save({key: np.asarray(one, order="C") for key, one in arrays.items()})
            replace_file(self._folder / name, content)

    def _read(self, pattern: str) -> Iterator[Arrays]:
        for path in sorted(self._folder.glob(pattern)):
            try:
                yield load_file(path)
            except (SafetensorError, OSError):
                continue  # its work is done again

    def between_passes(self) -> Arrays | None:
        return next(self._read("state"), None)

    def save_between_passes(self, arrays: Arrays) -> None:
        self._write("state", arrays)
        for path in self._folder.glob("pass-*"):
            path.unlink(missing_ok=True)

    def within_pass(self, number: int) -> Iterator[Arrays]:
        """Each lists its `tasks`, and no two share one."""
        seen = set[int]()
        for arrays in self._read(f"pass-{number}.*"):
            if seen.isdisjoint(tasks := arrays["tasks"].tolist()):
                seen.update(tasks)
                yield arrays

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save_within_pass(self, number: int, arrays: Arrays) -> None:
        started = time.monotonic()
        self._write(f"pass-{number}.{self._own_name}", arrays)
        self._next_save = started + (time.monotonic() - started) / _SHARE_OF_TIME
