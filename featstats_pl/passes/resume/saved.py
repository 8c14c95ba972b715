"""Saved progress.

A record holds a task's key, the digest of its content, and its tally. Each rank appends one to its journal for every
task that it finishes. A record is used only if the plan still has its task, with that content, and no other record has
covered it. A crash at any point therefore loses work at worst.
"""

import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

from featstats_pl.data.task import Task
from featstats_pl.io.framed_log import frame, read_frame
from featstats_pl.io.staging import replace_file, writing_to
from featstats_pl.output.encoding import decode, encode
from featstats_pl.output.result import FORMAT_VERSION
from featstats_pl.passes.resume.row_store import RowStore
from featstats_pl.stats.tally import Tally

_OTHER_SETTINGS_KEPT = 2
_SYNC_SECONDS = 5.0


def task_record(contents: Mapping[str, str], tally: dict[str, Any], rows: dict[str, Any]) -> bytes:
    """`contents` are the tasks' digests by their keys. `rows` names their `file`, and how many `tasks` have any."""
    head = encode({"format_version": FORMAT_VERSION, "contents": contents, "rows": rows})
    body = zlib.compress(head + encode(tally), 1)  # with the head, so that zlib's checksum covers both
    return frame(head, body)


@dataclass(frozen=True)
class _Record:
    contents: dict[str, str]
    rows: dict[str, Any]
    head: bytes
    body: bytes

    def tally(self) -> Tally | None:
        """None if the record is damaged."""
        try:
            both = zlib.decompress(self.body)
        except zlib.error:
            return None
        return Tally.from_record(decode(both[len(self.head) :])) if both.startswith(self.head) else None


def _records(folder: Path) -> Iterator[_Record]:
    """Of each file, up to the first that is cut off or damaged."""
    for path in sorted(folder.glob("*.tasks")):
        with open(path, "rb") as file:
            while found := read_frame(file):
                head, body = found
                try:
                    fields = decode(head)
                    record = _Record(dict(fields["contents"]), fields["rows"], head, body)
                except (ValueError, KeyError, TypeError):
                    break
                if fields.get("format_version") == FORMAT_VERSION:
                    yield record


@dataclass
class SavedProgress:
    """For one choice of front end, filters and statistics."""

    folder: Path
    rows: RowStore
    needs_rows: bool
    skip_bad: bool

    def keys(self) -> set[str]:
        return {key for record in _records(self.folder) for key in record.contents}

    def _usable(self, tasks: list[Task], contents: Mapping[str, str]) -> Iterator[tuple[_Record, list[Task], Tally]]:
        open_tasks = {task.key: task for task in tasks if task.key in contents}
        for record in _records(self.folder):
            if not all(key in open_tasks and contents[key] == then for key, then in record.contents.items()):
                continue
            covered, tally = [open_tasks[key] for key in record.contents], record.tally()
            if tally is None or len({task.shard.source for task in covered}) > 1:
                continue
            if self.needs_rows and self.rows.saved_count(record.rows["file"], covered) < record.rows["tasks"]:
                continue
            if self.skip_bad or all(skip.kind == "empty" for skip in tally.skips):
                for task in covered:
                    del open_tasks[task.key]
                tally.contents = record.contents
                yield record, covered, tally

    def restore(self, tasks: list[Task], contents: Mapping[str, str], totals: Tally) -> None:
        """`contents` are the tasks' digests now. Those in `totals.contents` afterwards need no work."""
        with writing_to(self.folder):
            for record, covered, tally in self._usable(tasks, contents):
                self.rows.reuse(record.rows["file"], covered)
                totals.merge(tally, covered[0].shard.source)

    def other_settings_exist(self) -> bool:
        return any(folder != self.folder for folder in self.folder.parent.glob("*"))

    def tidy(self, tasks: list[Task], contents: Mapping[str, str]) -> None:
        """After a success, drops what is outdated. A small trial run must not cost a large one's work."""
        with writing_to(self.folder):
            others = sorted((one for one in self.folder.parent.glob("*") if one != self.folder), key=os.path.getmtime)
            for folder in others[:-_OTHER_SETTINGS_KEPT]:
                shutil.rmtree(folder, ignore_errors=True)

            keys = [key for record in _records(self.folder) for key in record.contents]
            if len(keys) <= len(tasks) or len(set(keys)) > 2 * len(tasks):
                return
            old, in_use = list(self.folder.glob("*.tasks")), set()

            def kept() -> Iterator[bytes]:
                for record, _, _ in self._usable(tasks, contents):
                    in_use.add(record.rows["file"])
                    yield frame(record.head, record.body)

            replace_file(self.folder / f"{uuid.uuid4().hex}.tasks", kept())
            for path in old + [path for path in self.folder.glob("*.rows") if path.stem not in in_use]:
                path.unlink()


class Journal:
    """One rank's writer. Its `name` is that of the file with its rows."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._file: FileIO | None = None
        self._synced = time.monotonic()

    def add(self, tally: Tally) -> None:
        """Of one task."""
        data = task_record(tally.contents, tally.record(), {"file": self._name, "tasks": int(tally.utterances > 0)})
        with writing_to(self._folder):
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = FileIO(self._folder / f"{self._name}.tasks", "a")
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def close(self) -> None:
        if self._file:
            with writing_to(self._folder):
                self._file.close()
