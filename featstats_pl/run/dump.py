"""Joining pieces into the ordered shards that HuBERT's k-means and RepCodec read."""

import io
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from featstats_pl.arrays import Int64
from featstats_pl.data.reader import Task
from featstats_pl.digests import digest
from featstats_pl.errors import ConfigError, FeatstatsError, first_few
from featstats_pl.formats.writers import Files
from featstats_pl.run.pieces import read_piece
from featstats_pl.sources.shard import Shard

_COPY_BYTES = 8 << 20


def refuse_strays(folder: Path, prefix: str, shards: int) -> None:
    ours = {f"{prefix}{number}_{shards}.npy" for number in range(shards)}
    if strays := sorted(path.name for path in folder.glob("*.npy") if path.name not in ours):
        raise FeatstatsError(
            f"{folder} holds {first_few(strays)}, which a dump of {shards} shards would not replace. "
            "Readers take every .npy there, so remove them or use another output.dir."
        )


class DumpLayout:
    """Where each utterance stands in manifest order, and which output shard that is."""

    def __init__(self, counts: dict[Shard, int], outputs: int) -> None:
        self._counts, sizes = counts, Counter[int]()
        for shard, count in self._counts.items():
            sizes[shard.container] += count
        self._container_start, total = {}, 0
        for container, size in sizes.items():
            self._container_start[container], total = total, total + size
        if outputs > total:
            raise ConfigError(f"A dump of {outputs} shards needs as many entries, but there are {total}.")
        self.starts = [round(total / outputs * number) for number in range(outputs + 1)]  # fairseq's rule

    def places(self, shard: Shard) -> Int64:
        """[items]: each position's place in the whole order."""
        return self._container_start[shard.container] + shard.order(self._counts[shard])


class Dump:
    """The output shards `numbers` of a dump, and the pieces they are made from."""

    def __init__(self, layout: DumpLayout, numbers: range, folder: Path, prefix: str, progress: Path) -> None:
        self.layout, self.folder = layout, folder
        self.names = {number: f"{prefix}{number}_{len(layout.starts) - 1}" for number in numbers}
        self.pieces, self._receipt = progress / "pieces", progress / "dumped.json"

    def _state(self, tasks: list[Task]) -> str:
        files = [
            (self.folder / f"{name}{suffix}").stat() for name in self.names.values() for suffix in (".npy", ".len")
        ]
        stamps = [(file.st_size, file.st_mtime_ns) for file in files]
        return digest([task.key for task in tasks], self.layout.starts, stamps)

    def is_current(self, tasks: list[Task]) -> bool:
        """Whether an earlier run left these very shards."""
        try:
            return bool(json.loads(self._receipt.read_text())["state"] == self._state(tasks))
        except (OSError, ValueError):
            return False

    def finish(self, tasks: list[Task]) -> None:
        self._receipt.parent.mkdir(parents=True, exist_ok=True)
        self._receipt.write_text(json.dumps({"format_version": 1, "state": self._state(tasks)}))
        shutil.rmtree(self.pieces, ignore_errors=True)

    def files(self, tasks: list[Task], width: int, relative_to: Path) -> Files:
        """Each .npy streams from the pieces as it is written."""
        sources, columns = list[Path](), [np.empty((4, 0), np.int64)]
        for task in tasks:
            if (piece := read_piece(self.pieces, task.key)) is None:
                raise FeatstatsError(f"The features of {task.shard.name} are missing from {self.pieces}. Run it again.")
            positions, frames = piece.table.T
            place = self.layout.places(task.shard)[positions]
            columns.append(np.stack([place, frames, np.full_like(frames, len(sources)), frames.cumsum() - frames]))
            sources.append(piece.rows_file)
        table = np.concatenate(columns, axis=1)
        table = table[:, table[0].argsort()]
        files: Files = {}
        for number, name in self.names.items():
            start, stop = self.layout.starts[number : number + 2]
            rows = table[:, slice(*table[0].searchsorted([start, stop]))]
            lengths = np.zeros(stop - start, np.int64)
            lengths[rows[0] - start] = rows[1]
            path = os.path.relpath(self.folder / name, relative_to)
            files[f"{path}.len"] = "".join(f"{length}\n" for length in lengths.tolist()).encode()
            files[f"{path}.npy"] = _npy(rows[1:], sources, width)
        return files


def _npy(rows: Int64, sources: list[Path], width: int) -> Iterator[bytes]:
    """`rows` is [3, utterances]: frames, the piece, and the first row in it."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (int(rows[0].sum()), width)}
    np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
    yield start.getvalue()
    for run in np.split(rows, np.flatnonzero(np.diff(rows[1])) + 1, axis=1) if rows.size else ():
        with open(sources[run[1, 0]], "rb") as piece:
            for frames, _, first in run.T.tolist():
                piece.seek(first * width * 4)
                size = frames * width * 4
                yield from (piece.read(min(_COPY_BYTES, size - done)) for done in range(0, size, _COPY_BYTES))
