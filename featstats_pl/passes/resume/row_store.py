"""Utterances' rows on their way from a task to the result: a file for each rank, which is part of saved progress."""

import os
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from featstats_pl.cluster.ranks import Ranks
from featstats_pl.data.task import Task
from featstats_pl.io.staging import PRIVATE, writing_to
from featstats_pl.output.details import Block, Details, read_block
from featstats_pl.stats.utterances import Rows

_MESSAGE_BYTES = 1 << 20


class RowStore:
    """In `progress` if the run saves any. A task's rows count only once a block says that they are all there."""

    def __init__(self, output: Path, progress: Path | None) -> None:
        self.name, self._output, self._progress = uuid.uuid4().hex, output, progress
        self._file: IO[bytes] | None = None
        self._open: dict[str, list[int]] = defaultdict(list)  # the offsets of unfinished tasks' blocks
        self._kept: dict[str, list[tuple[Task, list[int]]]] = defaultdict(list)  # by the file's name
        self._saved: dict[str, dict[str, list[int]]] = {}
        self._gathered, self._has_gathered = output / PRIVATE / "gathered.rows", False

    def _append(self, block: Block) -> int:
        with writing_to(self._output):
            if self._file is None and self._progress:
                self._progress.mkdir(parents=True, exist_ok=True)
                self._file = open(self._progress / f"{self.name}.rows", "w+b")  # noqa: SIM115
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._file.tell()
            self._file.write(block.encoded())
            self._file.flush()
        return offset

    def add(self, task: Task, rows: list[tuple[str, Rows]]) -> None:
        """`rows` are by output."""
        for output, some in rows:
            self._open[task.key].append(self._append(Block.of_rows(some, output=output, task=task.key)))

    def finish(self, task: Task, *, keep: bool) -> None:
        if (offsets := self._open.pop(task.key, None)) and keep:
            self._append(Block({"kind": "end", "task": task.key}))
            self._kept[self.name].append((task, offsets))

    def _index(self, name: str) -> dict[str, list[int]]:
        if name not in self._saved and self._progress:
            self._saved[name] = {}
            begun: dict[str, list[int]] = defaultdict(list)
            if (path := self._progress / f"{name}.rows").exists():
                with open(path, "rb") as file:
                    while (offset := file.tell()) >= 0 and (block := read_block(file)):
                        if block.head["kind"] == "end":
                            self._saved[name][block.head["task"]] = begun.pop(block.head["task"], [])
                        else:
                            begun[block.head["task"]].append(offset)
        return self._saved[name]

    def saved_count(self, name: str | None, tasks: list[Task]) -> int:
        """How many of the tasks have rows in the file that an earlier run wrote under this name."""
        return sum(task.key in self._index(name) for task in tasks) if name else 0

    def reuse(self, name: str | None, tasks: list[Task]) -> None:
        for task in tasks:
            if name and (offsets := self._index(name).get(task.key)):
                self._kept[name].append((task, offsets))

    def _placed_blocks(self, rank: int) -> Iterator[bytes]:
        """With each row's place in the manifests as they are now, which saved progress does not fix."""
        for name, kept in self._kept.items():
            with ExitStack() as stack:
                own = self._file if name == self.name else None
                file = own or stack.enter_context(open(Path(self._progress or "", f"{name}.rows"), "rb"))
                for task, offset in ((task, offset) for task, offsets in kept for offset in offsets):
                    file.seek(offset)
                    if block := read_block(file):
                        yield _placed(block, task, rank).encoded()

    def gather(self, ranks: Ranks) -> Details | None:
        """Every rank must call it. Rank 0 gets all rows in one file, a few at a time."""
        if not any(ranks.all_gather(bool(self._kept))):
            return None
        blocks, self._has_gathered = self._placed_blocks(ranks.rank), ranks.is_first
        with writing_to(self._output), open(self._gathered if ranks.is_first else os.devnull, "wb") as file:
            if ranks.is_first:
                file.writelines(blocks)
            while ranks.broadcast(any(messages := ranks.gather(_message(blocks)))):
                file.writelines(messages)
        return Details(((self._gathered, 0),))

    def close(self) -> None:
        if self._file:
            with writing_to(self._output):
                self._file.close()
        if self._has_gathered:
            self._gathered.unlink(missing_ok=True)


def _placed(block: Block, task: Task, rank: int) -> Block:
    shard, rows = task.shard, block.values.copy()
    rows["order"] = shard.order(shard.count)[rows["position"]] if shard.count else rows["position"]
    # The user's loader is a shard on each rank.
    head = {
        **block.head,
        "container": [shard.container if shard.key else rank],
        "name": shard.name,
        "source": shard.source,
        "shard": shard.key,
    }
    return Block(head, rows.tobytes() + block.body[rows.nbytes :])


def _message(blocks: Iterator[bytes]) -> bytearray:
    message = bytearray()
    while len(message) < _MESSAGE_BYTES and (block := next(blocks, None)):
        message += block
    return message
