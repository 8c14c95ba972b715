"""Saved progress.

A record holds the keys of some tasks and their tally. Each rank appends a record to its journal for every finished
task. When the journal holds a unit's worth, their merged tally goes to the rank's unit file and the journal starts
again, so the size stays small. A record is used only if the plan still has all of its tasks and no other record has
covered one of them. A crash at any point therefore loses work at worst.
"""

import os
import shutil
import struct
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Any

from featstats_pl.data.reader import Task
from featstats_pl.results.encoding import decode, encode
from featstats_pl.results.staging import PRIVATE, writing_to
from featstats_pl.stats.tally import Tally

FORMAT_VERSION = 1
UNITS = 64  # about this many for a whole plan: a changed shard costs one unit's work again
_OTHER_SETTINGS_KEPT = 2
_SYNC_SECONDS = 5.0
_LENGTH = struct.Struct("<Q")

Collect = Callable[[str, Tally], None]  # (the source's name, the tally)


def _framed(keys: list[str], tally: Tally) -> bytes:
    payload = zlib.compress(encode({"format_version": FORMAT_VERSION, "tasks": keys, "tally": tally.record()}), 1)
    return _LENGTH.pack(len(payload)) + payload


def _records(path: Path) -> Iterator[tuple[dict[str, Any], bytes]]:
    """(record, its bytes), up to the first that is cut off or fails zlib's checksum."""
    with open(path, "rb") as file:
        while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
            payload = file.read(min(_LENGTH.unpack(header)[0], path.stat().st_size))
            try:
                record = decode(zlib.decompress(payload))
            except (zlib.error, ValueError):
                return
            if record["format_version"] <= FORMAT_VERSION:
                yield record, header + payload


def _still_holds(tally: Tally) -> bool:
    """What could not be fetched is tried again, unless it is a file that is still absent."""
    unread = (skip.missing_path for skip in tally.skips if skip.kind == "unreadable")
    return all(path is not None and not os.path.exists(path) for path in unread)


@dataclass
class SavedProgress:
    """For one choice of front end, filters and statistics, which `settings_key` stands for."""

    output: Path
    settings_key: str
    skip_bad: bool

    @property
    def folder(self) -> Path:
        return self.output / PRIVATE / "progress" / self.settings_key

    def _files(self) -> list[Path]:
        return [*sorted(self.folder.glob("*.units")), *sorted(self.folder.glob("*.journal"))]

    def _usable(self, tasks: list[Task]) -> Iterator[tuple[list[str], str, Tally, bytes]]:
        open_tasks = {task.key: task.shard.source for task in tasks if task.shard.stamp is not None}
        for path in self._files():
            for record, raw in _records(path):
                sources = {open_tasks.get(key) for key in record["tasks"]}
                if len(sources) > 1 or None in sources:
                    continue
                tally = Tally.from_record(record["tally"])
                if _still_holds(tally) and (self.skip_bad or all(skip.kind == "empty" for skip in tally.skips)):
                    for key in record["tasks"]:
                        del open_tasks[key]
                    yield record["tasks"], str(sources.pop()), tally, raw

    def restore(self, tasks: list[Task], collect: Collect) -> set[str]:
        """Returns the keys of the tasks that need no work."""
        covered: set[str] = set()
        with writing_to(self.folder):
            for keys, source, tally, _ in self._usable(tasks):
                collect(source, tally)
                covered.update(keys)
        return covered

    def other_settings_exist(self) -> bool:
        return any(folder != self.folder for folder in self.folder.parent.glob("*"))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def tidy(self, tasks: list[Task]) -> None:
        """After a success: one file with what is still of use. A small trial run must not cost a large one's work."""
        with writing_to(self.folder):
            others = sorted((one for one in self.folder.parent.glob("*") if one != self.folder), key=os.path.getmtime)
            for folder in others[:-_OTHER_SETTINGS_KEPT]:
                shutil.rmtree(folder, ignore_errors=True)
            old, packed = self._files(), self.folder / "packing"
            saved = {key for path in old for record, _ in _records(path) for key in record["tasks"]}
            if not old or len(saved) > 2 * len(tasks):
                return
            with open(packed, "wb") as file:
                file.writelines(raw for *_, raw in self._usable(tasks))
            packed.replace(self.folder / f"{uuid.uuid4().hex}.units")
            for path in old:
                path.unlink()


@dataclass
class _Unit:
    keys: list[str] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)


class Journal:
    """One rank's writer. Tallies reach `collect` a unit at a time, and the rest on `close`."""

    def __init__(self, saved: SavedProgress, planned_tasks: int, collect: Collect) -> None:
        self.folder, self.collect = saved.folder, collect
        self._name, self._unit_size = uuid.uuid4().hex, -(-planned_tasks // UNITS)
        self._units: dict[str, _Unit] = defaultdict(_Unit)  # by source, so that removing one leaves the others whole
        self._files: dict[str, FileIO] = {}
        self._waiting, self._synced = 0, time.monotonic()

    def _append(self, suffix: str, data: bytes) -> None:
        with writing_to(self.folder):
            if suffix not in self._files:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._files[suffix] = FileIO(self.folder / f"{self._name}.{suffix}", "a")
            while data:
                data = data[self._files[suffix].write(data) :]
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                for file in self._files.values():
                    os.fsync(file.fileno())
                self._synced = time.monotonic()

    def add(self, task: Task, tally: Tally) -> None:
        if task.shard.stamp is None or not _still_holds(tally):
            self.collect(task.shard.source, tally)
            return
        unit = self._units[task.shard.source]
        unit.keys.append(task.key)
        unit.tally.merge(tally)
        self._waiting += 1
        if self._waiting < self._unit_size:
            self._append("journal", _framed([task.key], tally))
        else:
            self._seal()

    def _seal(self) -> None:
        for source, unit in self._units.items():
            self._append("units", _framed(unit.keys, unit.tally))
            self.collect(source, unit.tally)
        self._units.clear()
        self._waiting = 0
        if "journal" in self._files:
            with writing_to(self.folder):
                self._files["journal"].truncate(0)

    def close(self) -> None:
        self._seal()
        with writing_to(self.folder):
            for file in self._files.values():
                file.close()
