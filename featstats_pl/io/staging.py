"""Replacing files atomically: one alone, or those of a folder all together.

Files are written aside first. Then a note of the renames is put in place, and they are carried out. If the process is
killed between two of them, whoever next opens the folder finishes the rest.
"""

import errno
import fcntl
import hashlib
import json
import logging
import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from featstats_pl.base.errors import FeatstatsError

log = logging.getLogger(__name__)

PRIVATE = ".featstats"  # in an output folder: the lock, files on their way in, and saved progress
SHARD_INDEXES = f"{PRIVATE}/shards"  # of a dump
PARTS = "parts"  # in an output folder: an output folder for each part of a job
renaming = threading.Lock()  # a signal waits for this


def with_its_parts(folder: Path) -> list[Path]:
    """An output folder, and then those of its parts."""
    return [folder, *sorted(folder.glob(f"{PARTS}/*"))]


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FeatstatsError(f"Cannot write to {folder}: {error.strerror or error}.") from None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The lock ends with this process, however that ends."""
    with writing_to(folder):
        (folder / PRIVATE).mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        descriptor = os.open(folder / PRIVATE / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise FeatstatsError(
                    f"Another run is already writing to {folder}. Wait, or use another output.dir."
                ) from None
            log.warning("%s cannot be locked (%s), so a second run there would go unnoticed.", folder, error.strerror)
        finish_interrupted(folder)
        yield
    finally:
        os.close(descriptor)


def _write(path: Path, content: bytes | Iterable[bytes]) -> str:
    """Returns its SHA-256."""
    hasher = hashlib.sha256()
    with open(path, "wb") as file:
        for piece in [content] if isinstance(content, bytes) else content:
            hasher.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
    return hasher.hexdigest()


def replace_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Readers see the old file or the new one, whole. For private files: it asks nobody whose the old one is."""
    with suppress(OSError):
        if isinstance(content, bytes) and path.stat().st_size == len(content) and path.read_bytes() == content:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{uuid.uuid4().hex}.new")
    try:
        _write(aside, content)
        os.replace(aside, path)
    finally:
        aside.unlink(missing_ok=True)


def stamp(path: Path) -> str | None:
    """Changes when the file is written. None where there is none."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


def is_private(name: str) -> bool:
    return PRIVATE in Path(name).parts


def _keep(path: Path) -> None:
    """Under a second name, whose suffix no reader takes."""
    names = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    try:
        os.link(path, kept, follow_symlinks=False)
    except OSError:  # not every file system has hard links
        shutil.copy2(path, kept, follow_symlinks=False)
    log.warning("%s had to make way, and is kept as %s.", path, kept.name)


def finish_interrupted(folder: Path) -> None:
    area = folder / PRIVATE / "staging"

    def make_way(name: str) -> None:
        """The stamp also shows an edit that was made since a killed process left the note."""
        if not is_private(name) and stamp(folder / name) not in (None, note.get("disposable", {}).get(name)):
            _keep(folder / name)

    with writing_to(folder):
        try:
            note = json.loads((area / "renames.json").read_text())
        except (FileNotFoundError, NotADirectoryError):
            return
        for name in note["remove"]:
            if ".." not in Path(name).parts and not os.path.isabs(name):
                with suppress(FileNotFoundError):
                    make_way(name)
                    (folder / name).unlink()
        for number, name in enumerate(note["replace"]):
            source = area / note.get("taken", {}).get(name, str(number))
            if source.exists() and not os.path.relpath(source, area.parent).startswith(".."):
                with suppress(FileNotFoundError):
                    make_way(name)
                    os.replace(source, folder / name)
        (area / "renames.json").unlink(missing_ok=True)


class Written(NamedTuple):
    """A private file that is whole and on disk."""

    path: Path
    sha256: str


class Staging:
    """Names are relative to `folder`, which the caller has claimed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digests: dict[str, str] = {}  # of the files so far, by name
        self._area = folder / PRIVATE / "staging"
        self._taken: dict[str, str] = {}

    def write(self, name: str, content: bytes | Iterable[bytes]) -> None:
        number = [*self.digests, name].index(name)
        self.digests[name] = _write(self._area / str(number), content)

    def take(self, name: str, file: Written) -> None:
        """It stays where it is until the renames, and so outlives a failure."""
        self._taken[name] = os.path.relpath(file.path, self._area)
        self.digests[name] = file.sha256

    def leave(self, name: str) -> None:
        """The file there has the staged bytes already, and so keeps its time."""
        (self._area / self._taken.get(name, str(list(self.digests).index(name)))).unlink()

    def commit(self, remove: list[str], disposable: dict[str, str | None]) -> None:
        """Each file that is replaced or removed is kept under another name, unless `disposable` holds its `stamp`."""
        for name in self.digests:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        note = {"format_version": 3, "remove": remove, "replace": list(self.digests), "disposable": disposable}
        note["taken"] = self._taken
        with renaming:
            replace_file(self._area / "renames.json", json.dumps(note).encode())
            finish_interrupted(self.folder)


@contextmanager
def staged(folder: Path) -> Iterator[Staging]:
    """Nothing changes in `folder` unless `commit` is reached."""
    area = folder / PRIVATE / "staging"
    shutil.rmtree(area, ignore_errors=True)
    try:
        with writing_to(folder):
            area.mkdir()
            yield Staging(folder)
    finally:
        if not (area / "renames.json").exists():
            shutil.rmtree(area, ignore_errors=True)
