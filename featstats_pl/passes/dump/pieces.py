"""A piece is one task's share of a dump: raw float32 rows, and an index that appears once they are all on disk."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array, Float32, Int64
from featstats_pl.io.staging import writing_to
from featstats_pl.output.result import FORMAT_VERSION


class PieceWriter:
    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self.key = folder, key
        self._index: list[tuple[int, int]] = []  # (position, frames)
        self._frames = self._kept_bytes = 0
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{key}.json").unlink(missing_ok=True)
            self._file = open(folder / f"{key}.rows", "wb")  # noqa: SIM115

    def write(self, features: Array) -> Float32:
        """Returns the values as stored, which are the ones to take statistics of."""
        with writing_to(self.folder), np.errstate(over="ignore"):
            stored = np.ascontiguousarray(features, "<f4")
            self._file.write(stored.data)
        self._frames += len(stored)
        return stored

    def end_utterance(self, position: int, *, keep: bool) -> None:
        with writing_to(self.folder):
            if keep:
                self._index.append((position, self._frames))
                self._kept_bytes = self._file.tell()
            self._file.seek(self._kept_bytes)
        self._frames = 0

    def finish(self, content: str, *, keep: bool) -> None:
        """`content` is the digest of the task."""
        size, index = (self._kept_bytes, self._index) if keep else (0, [])
        with writing_to(self.folder):
            with self._file:
                self._file.truncate(size)
                os.fsync(self._file.fileno())
            write_index(self.folder, self.key, content, size, index)


def write_index(folder: Path, key: str, content: str, size: int, index: list[Any]) -> None:
    """One that is cut off is no valid JSON, and so counts as absent."""
    record = {"format_version": FORMAT_VERSION, "content": content, "bytes": size, "index": index}
    (folder / f"{key}.json").write_text(json.dumps(record))


class Piece(NamedTuple):
    sources: list[tuple[Path, int]]  # files of rows, each with the bytes before its first
    table: Int64  # [utterances, 4]: position, frames, the source, the first row in it


def read_piece(folder: Path, key: str, content: str) -> Piece | None:
    """None unless it is whole, and of that content."""
    rows_file = folder / f"{key}.rows"
    try:
        record = json.loads((folder / f"{key}.json").read_text())
        if (record["content"], record["bytes"]) != (content, rows_file.stat().st_size):
            return None
    except (OSError, ValueError):
        return None
    positions, frames = np.array(record["index"], np.int64).reshape(-1, 2).T
    return Piece([(rows_file, 0)], np.stack([positions, frames, 0 * frames, frames.cumsum() - frames], axis=1))
