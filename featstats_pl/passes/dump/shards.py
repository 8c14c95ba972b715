"""A dump's shards: which are as they should be, and writing the others."""

import os
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.task import Task
from featstats_pl.io.staging import SHARD_INDEXES, Written, replace_file
from featstats_pl.passes.dump.file_digests import FileDigests
from featstats_pl.passes.dump.formats import DUMP_FORMATS, Shape, ShardFile
from featstats_pl.passes.dump.holdings import Holdings
from featstats_pl.passes.dump.joining import DumpLines, Joiner
from featstats_pl.passes.dump.labels import LABEL, DumpLabels
from featstats_pl.passes.dump.layout import DumpLayout, shard_stems
from featstats_pl.passes.dump.pieces import (
    HELD,
    INDEX,
    KNOWN,
    NO_PIECE,
    WHERE,
    add_to_index,
    index_record,
    new_piece,
    read_index,
    remove_piece,
    task_tag,
)
from featstats_pl.passes.job import Job


@dataclass(eq=False)
class OutputShard:
    output: str
    names: list[str]  # of its files in the dump's folder. The first holds its frames
    index: Path
    span: range  # of the job's lines

    @property
    def lines(self) -> slice:
        return slice(self.span.start, self.span.stop)


class Dump:
    """A job's shards, for each output of the front end. `contents` are the digests of the tasks, by their keys."""

    def __init__(self, layout: DumpLayout, job: Job, prepared: PreparedData, progress: Path) -> None:
        self.layout = layout
        self.job = job
        self.prepared = prepared
        self.format = DUMP_FORMATS[job.config.dump.format]
        self.outputs = prepared.reader.outputs
        self.folder = Path(job.config.output.dir)
        self.pieces = progress / "pieces"
        self.label_folder = progress / "labels"
        self.digests = FileDigests(self.folder)
        self._progress = progress
        stems = shard_stems(job)
        self.first_place = layout.starts[min(stems)]
        self.shards: list[OutputShard] = []
        for output in self.outputs:
            for number, stem in stems.items():
                names = [os.path.join(output, stem + suffix) for suffix in self.format.suffixes]
                start, stop = (place - self.first_place for place in layout.starts[number : number + 2])
                index = job.folder / SHARD_INDEXES / (names[0] + INDEX)
                self.shards.append(OutputShard(output, names, index, range(start, stop)))
        self._written: dict[str, str] = {}  # digests, by the files' names

    @cached_property
    def _progress_name(self) -> str:
        """Unlike its folder's, it is another once saved progress has been dropped."""
        if not (file := self._progress / "name").exists():
            replace_file(file, uuid.uuid4().hex.encode())
        return file.read_bytes().decode("latin-1")

    def record(self, shard: OutputShard, held: Array, state: str, files: Mapping[str, str | None]) -> None:
        """`state` stands for all that decides the shard's bytes. `files` are their digests, by their names."""
        replace_file(shard.index, index_record(held, state=state, files=files, progress=self._progress_name))

    @cached_property
    def _intact(self) -> dict[OutputShard, str]:
        """The states of those that an earlier run left here, and that are still as it wrote them."""
        notes = {shard: read_index(shard.index)[1] for shard in self.shards}
        return {
            shard: noted["state"]
            for shard, noted in notes.items()
            if noted and all(self.digests.of(name) == noted["files"].get(name, "") for name in shard.names)
        }

    def _holdings(self, output: str) -> Holdings:
        shards = {self.folder / shard.names[0]: shard.index for shard in self._intact if shard.output == output}
        return Holdings(self.pieces / output, shards, self._progress_name)

    def _found(self, holdings: Holdings, task: Task, contents: Mapping[str, str]) -> tuple[Array, Int64] | None:
        return holdings.of_task(task_tag(task.key, contents[task.key]), self.layout.positions(task))

    def take_stock(self, tasks: list[Task], contents: Mapping[str, str]) -> list[Task]:
        """Before any piece is written. Returns the tasks whose frames need not be computed again."""
        for output in self.outputs:
            holdings = self._holdings(output)
            replace_file(self.pieces / output / KNOWN, holdings.values.tobytes())
            tasks = [task for task in tasks if self._found(holdings, task, contents)]
        return tasks

    def lines_of(self, task: Task) -> Array:
        """[positions]: where they stand among the job's lines."""
        lines: Array = self.layout.places(task.shard)[self.layout.positions(task)] - self.first_place
        return lines

    def _lines(self, output: str, tasks: list[Task], contents: Mapping[str, str]) -> DumpLines:
        holdings, count = self._holdings(output), self.shards[-1].span.stop
        lines = DumpLines(np.zeros(count, HELD), np.full(count, NO_PIECE), holdings.pieces)
        for task in tasks:
            found = self._found(holdings, task, contents)
            if found is None:
                raise FeatstatsError(f"The features of {task.shard.name} are missing from {self.pieces}. Run it again.")
            own = self.lines_of(task)
            lines.held[own], lines.sources[own] = found
        return lines

    def _label_table(self, tasks: list[Task], labels: DumpLabels, lines: DumpLines) -> Array:
        """LABEL [lines]."""
        table = np.zeros(len(lines.held), LABEL)
        for number, task in enumerate(tasks):
            own = labels.of_task(number)
            table[self.layout.places(task.shard)[own["position"]] - self.first_place] = own
            needed = self.lines_of(task)
            if ((lines.held["frames"][needed] > 0) & (table["size"][needed] == 0)).any():
                raise FeatstatsError(f"The labels of {task.shard.name} could not be read. Run it again.")
        return table

    def _shape(self, output: str, held: Array) -> Shape:
        """With the frames of all lines. A shard without any gets the others' type and width."""
        held, frontend = held[held["frames"] > 0], self.prepared.frontend
        widths = np.unique(held["width"]).tolist() or [frontend.width(output) if frontend else 0]
        if len(widths) > 1:
            raise FeatstatsError(f"A dump holds frames of one width, but some have {widths[0]} and others {widths[1]}.")
        dtypes = [np.dtype(name.decode()) for name in np.unique(held["dtype"])]
        common = np.result_type(*dtypes) if dtypes else np.dtype("<f4" if self.job.config.stats.of_values else "<i2")
        return Shape(int(held["frames"].sum()), widths[0], common.str if common.kind in "iu" else "<f4")

    def state(self, held: Array, labels: Array, shape: Shape) -> str:
        """Of a shard's lines, whichever tasks they came from."""
        columns = [held["frames"], held["values"]]
        if self.format.labelled:
            counted = held["frames"] > 0
            columns = [one[counted] for one in (*columns, held["seconds"], labels["digest"])]
        hasher = xxhash.xxh3_128(f"{shape.width} {shape.dtype * (not self.format.labelled)}".encode())
        for column in columns:
            hasher.update(column.tobytes())
        return hasher.hexdigest()

    def join(
        self, tasks: list[Task], contents: Mapping[str, str], labels: DumpLabels | None
    ) -> dict[str, Written | None]:
        """Writes the shards that change. Returns the files by their names in the job's folder; None if it stays."""
        files: dict[str, Written | None] = {name: None for shard in self.shards for name in shard.names}
        for output in self.outputs:
            files |= self._join(output, tasks, contents, labels)
        return {os.path.relpath(self.folder / name, self.job.folder): file for name, file in files.items()}

    def _join(
        self, output: str, tasks: list[Task], contents: Mapping[str, str], labels: DumpLabels | None
    ) -> dict[str, Written]:
        lines = self._lines(output, tasks, contents)
        table = self._label_table(tasks, labels, lines) if labels else np.empty(0, LABEL)
        shape = self._shape(output, lines.held)
        changed: dict[OutputShard, str] = {}
        for shard in (shard for shard in self.shards if shard.output == output):
            own = shard.lines
            state = self.state(lines.held[own], table[own], shape)
            if self._intact.get(shard) == state:
                self._keep(shard, lines.held[own], state)
                lines.sources[own] = NO_PIECE
            else:
                changed[shard] = state
        self._make_room(output, list(changed), lines)

        def label_of(line: int) -> bytes:
            return labels.read(table[line]) if labels else b""

        files: dict[str, Written] = {}
        joiner = Joiner(lines, [shard.span for shard in changed], self.pieces / output)
        for shard, state in changed.items():
            held = lines.held[shard.lines]  # a view, which follows the joiner
            own_shape = shape._replace(frames=int(held["frames"].sum()))
            written = [joiner.write(shard.span, self.format, own_shape, label_of)]
            written += [_lengths_file(held, self.pieces / output) for _ in shard.names[1:]]
            by_name = dict(zip(shard.names, written, strict=True))
            files |= {name: file.written for name, file in by_name.items()}
            digests = {name: file.hasher.hexdigest() for name, file in by_name.items()}
            self.record(shard, held, state, digests)  # which holds once these files are in place
            self._written |= digests
        return files

    def _keep(self, shard: OutputShard, held: Array, state: str) -> None:
        """Its bytes stay, though its utterances may now belong to other tasks."""
        old, notes = read_index(shard.index)
        old, held = old[old["frames"] > 0], held.copy()
        for column in WHERE:
            held[column][held["frames"] > 0] = old[column]
        self.record(shard, held, state, notes["files"])

    def _make_room(self, output: str, changed: list[OutputShard], lines: DumpLines) -> None:
        """Outdated shards become pieces. So they are given up as the new ones grow, and never lie beside those."""
        folder = self.pieces / output
        for shard in (shard for shard in changed if shard in self._intact):
            data, piece = self.folder / shard.names[0], new_piece(folder)
            os.replace(shard.index, piece.with_suffix(INDEX))
            os.replace(data, piece)
            for name in shard.names[1:]:
                (self.folder / name).unlink()
            lines.pieces[:] = [piece if one == data else one for one in lines.pieces]
        # Which values the tasks gave must outlast the pieces that say so.
        given = lines.held.copy()
        given["size"] = 0
        (piece := new_piece(folder)).touch()
        add_to_index(piece, given)
        needed = set(np.unique(lines.sources).tolist())
        for number, piece in enumerate(lines.pieces):
            if number not in needed and piece.parent == folder:
                remove_piece(piece)

    def finish(self) -> None:
        """Once the shards are in place. From then on they stand in for the pieces."""
        for folder in (self.pieces, self.label_folder):
            shutil.rmtree(folder, ignore_errors=True)
        self.digests.note(self._written)


def _lengths_file(held: Array, folder: Path) -> ShardFile:
    lengths = ShardFile(new_piece(folder))
    with lengths.file:
        lengths.write("".join(f"{length}\n" for length in held["frames"].tolist()).encode())
        lengths.file.flush()
        os.fsync(lengths.file.fileno())
    return lengths
