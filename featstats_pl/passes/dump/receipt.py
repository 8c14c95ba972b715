"""What a finished dump was made of, so that a later run computes only the utterances that have changed."""

import io
import json
import os
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from featstats_pl.base.arrays import Int64
from featstats_pl.base.errors import BadItem
from featstats_pl.data.content import DigestCache
from featstats_pl.io.blob import Blob
from featstats_pl.io.staging import replace_file
from featstats_pl.io.stamps import SETTLING_SECONDS, stamp_of
from featstats_pl.output.result import FORMAT_VERSION
from featstats_pl.passes.dump.pieces import Piece


class FileDigests:
    """Of the files in an output folder, by their names there. They share the inputs' cache."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cache = DigestCache(folder)
        self._written: dict[str, str] = {}

    @cached_property
    def _cached(self) -> dict[str, str]:
        return self._cache.load()

    def writing(self, name: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
        hasher = xxhash.xxh3_128()
        for block in blocks:
            hasher.update(block)
            yield block
        self._written[name] = hasher.hexdigest()

    def of(self, name: str) -> str | None:
        path = os.path.abspath(self._folder / name)
        stamp = stamp_of([path])
        if stamp in self._cached:
            return self._cached[stamp]
        try:
            found = self._written.pop(name, None) or Blob.from_path(path).digest().hex()
        except BadItem:
            return None
        if stamp:
            self._cache.add(stamp, found)
        return found

    def of_written(self, names: list[str]) -> dict[str, str | None]:
        time.sleep(SETTLING_SECONDS)
        return {name: self.of(name) for name in names}


@dataclass
class Receipt:
    folder: Path  # of the dump
    state: str  # a digest of all that decides its bytes
    shards: list[str]  # their names without a suffix, in order
    files: dict[str, str | None]  # digests, by the names in `folder`
    placed: dict[str, Int64]  # by "task digest": [utterances, 2], its position and its line among those of the shards
    _rows: dict[str, tuple[list[tuple[Path, int]], Int64]] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        sizes = {key: len(rows) for key, rows in self.placed.items()}
        head = {"format_version": FORMAT_VERSION, "state": self.state, "shards": self.shards, "files": self.files}
        np.savez(
            file := io.BytesIO(),
            head=np.frombuffer(json.dumps({**head, "sizes": sizes}).encode(), np.uint8),
            placed=np.concatenate([np.empty((0, 2), np.int64), *self.placed.values()]),
        )
        replace_file(path, file.getvalue())

    @classmethod
    def load(cls, path: Path, folder: Path) -> "Receipt | None":
        """None if it is absent or damaged, which a zip file's checksums show."""
        try:
            with open(path, "rb") as stream, np.load(stream) as file:
                head = json.loads(file["head"].tobytes())
                parts = np.split(file["placed"], np.cumsum(list(head["sizes"].values()), dtype=np.int64))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        return cls(folder, head["state"], head["shards"], head["files"], dict(zip(head["sizes"], parts, strict=False)))

    def _rows_of(self, output: str) -> tuple[list[tuple[Path, int]], Int64]:
        """(the .npy files with the sizes of their headers, [lines, 3]: frames, the file, the first row in it)."""
        if output not in self._rows:
            sources, tables = [], []
            for number, name in enumerate(self.shards):
                frames = np.array((self.folder / output / f"{name}.len").read_text().split(), np.int64)
                tables.append(np.stack([frames, np.full_like(frames, number), frames.cumsum() - frames], axis=1))
                with open(path := self.folder / output / f"{name}.npy", "rb") as file:
                    np.lib.format.read_magic(file)
                    np.lib.format.read_array_header_1_0(file)
                    sources.append((path, file.tell()))
            self._rows[output] = sources, np.concatenate(tables)
        return self._rows[output]

    def piece(self, output: str, key: str, content: str) -> Piece | None:
        placed = self.placed.get(f"{key} {content}")
        if placed is None:
            return None
        sources, rows = self._rows_of(output)
        table = np.concatenate([placed[:, :1], rows[placed[:, 1]]], axis=1)
        used, table[:, 2] = np.unique(table[:, 2], return_inverse=True)
        return Piece([sources[number] for number in used], table)
