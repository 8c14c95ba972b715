"""Joining pieces into the ordered shards that HuBERT's k-means and RepCodec read."""

import io
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from featstats_pl.base.arrays import Int64
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import ConfigError, FeatstatsError, first_few
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.task import Task
from featstats_pl.output.formats.writers import Files
from featstats_pl.passes.dump.pieces import Piece, read_piece
from featstats_pl.passes.dump.receipt import FileDigests, Receipt
from featstats_pl.passes.job import Job
from featstats_pl.sources.shard import Shard
from featstats_pl.stats.tally import Tally

_COPY_BYTES = 8 << 20


def refuse_strays(job: Job, outputs: tuple[str, ...]) -> None:
    shards = job.dump_shards
    ours = {f"{job.config.dump.prefix}{number}_{shards}.npy" for number in range(shards)}
    for folder in (Path(job.config.output.dir, output) for output in outputs):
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
    """A job's output shards, for each output of the front end, and the pieces they are made from.

    `contents` are the digests of the tasks, by their keys.
    """

    def __init__(self, layout: DumpLayout, job: Job, prepared: PreparedData, progress: Path) -> None:
        self.layout = layout
        self.job = job
        self.prepared = prepared
        self.outputs = prepared.reader.outputs
        numbers = [job.part[0]] if job.part else range(job.dump_shards)
        self.names = {number: f"{job.config.dump.prefix}{number}_{job.dump_shards}" for number in numbers}
        self.folder = Path(job.config.output.dir)
        self.pieces = progress / "pieces"
        self._receipt_file = progress / "dumped.npz"
        self._digests = FileDigests(self.folder)

    def paths(self) -> list[Path]:
        names = [f"{name}{suffix}" for name in self.names.values() for suffix in (".npy", ".len")]
        return [self.folder / output / name for output in self.outputs for name in names]

    @cached_property
    def _finished(self) -> Receipt | None:
        """Of the shards that an earlier run left here, if they are still as it wrote them."""
        receipt = Receipt.load(self._receipt_file, self.folder)
        return (
            receipt if receipt and all(self._digests.of(name) == then for name, then in receipt.files.items()) else None
        )

    def _state(self, tasks: list[Task], contents: Mapping[str, str]) -> str:
        tasks_now = [(task.key, contents.get(task.key)) for task in tasks]
        return digest(tasks_now, self.layout.starts, self.names, self.prepared.plan.order)

    def _piece(self, output: str, task: Task, content: str) -> Piece | None:
        fresh = read_piece(self.pieces / output, task.key, content)
        return self._finished.piece(output, task.key, content) if self._finished and not fresh else fresh

    def has_pieces(self, task: Task, content: str) -> bool:
        return all(self._piece(output, task, content) for output in self.outputs)

    def is_current(self, tasks: list[Task], contents: Mapping[str, str]) -> bool:
        """Whether an earlier run left these very shards."""
        return self._finished is not None and self._finished.state == self._state(tasks, contents)

    def finish(self, tasks: list[Task], contents: Mapping[str, str]) -> None:
        """Once the shards are in place. From then on they stand in for the pieces."""
        first = self.layout.starts[min(self.names)]
        placed = {}
        for task in tasks:
            places = self.layout.places(task.shard)
            positions = np.arange(len(places)) if task.positions is None else task.positions
            placed[f"{task.key} {contents[task.key]}"] = np.stack([positions, places[positions] - first], axis=1)
        files = self._digests.of_written([os.path.relpath(path, self.folder) for path in self.paths()])
        receipt = Receipt(self.folder, self._state(tasks, contents), list(self.names.values()), files, placed)
        receipt.save(self._receipt_file)
        vars(self).pop("_finished", None)
        shutil.rmtree(self.pieces, ignore_errors=True)

    def files(self, tasks: list[Task], tally: Tally) -> Files:
        """Each .npy streams from the pieces as it is written."""
        files: Files = {}
        for output in self.outputs:
            moments, frontend = tally.by_output.get(output, Tally()).moments, self.prepared.frontend
            width = len(moments.mean) if moments else frontend.width(output) if frontend else 0
            files |= self._files_of(output, tasks, tally.contents, width)
        return files

    def _files_of(self, output: str, tasks: list[Task], contents: Mapping[str, str], width: int) -> Files:
        sources, columns = list[tuple[Path, int]](), [np.empty((4, 0), np.int64)]
        for task in tasks:
            piece = self._piece(output, task, contents[task.key])
            if piece is None:
                raise FeatstatsError(f"The features of {task.shard.name} are missing from {self.pieces}. Run it again.")
            positions, frames, source, first_row = piece.table.T
            place = self.layout.places(task.shard)[positions]
            columns.append(np.stack([place, frames, source + len(sources), first_row]))
            sources += piece.sources
        table = np.concatenate(columns, axis=1)
        table = table[:, table[0].argsort()]

        files: Files = {}
        for number, name in self.names.items():
            start, stop = self.layout.starts[number : number + 2]
            rows = table[:, slice(*table[0].searchsorted([start, stop]))]
            lengths = np.zeros(stop - start, np.int64)
            lengths[rows[0] - start] = rows[1]
            path = os.path.relpath(self.folder / output / name, self.job.folder)
            files[f"{path}.len"] = "".join(f"{length}\n" for length in lengths.tolist()).encode()
            blocks = _npy(rows[1:], sources, width)
            files[f"{path}.npy"] = self._digests.writing(os.path.join(output, f"{name}.npy"), blocks)
        return files


def _npy(rows: Int64, sources: list[tuple[Path, int]], width: int) -> Iterator[bytes]:
    """`rows` is [3, utterances]: frames, the source, and the first row in it."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (int(rows[0].sum()), width)}
    np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
    yield start.getvalue()
    for run in np.split(rows, np.flatnonzero(np.diff(rows[1])) + 1, axis=1) if rows.size else ():
        path, header_size = sources[run[1, 0]]
        with open(path, "rb") as piece:
            for frames, _, first in run.T.tolist():
                piece.seek(header_size + first * width * 4)
                size = frames * width * 4
                yield from (piece.read(min(_COPY_BYTES, size - done)) for done in range(0, size, _COPY_BYTES))
