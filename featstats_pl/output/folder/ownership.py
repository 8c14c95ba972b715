"""Which files are ours: a record of each that we wrote, with its digest. Only those that still match are given up."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.io.staging import PRIVATE, Staging, is_private, stamp
from featstats_pl.output.folder.owned_file import CENTROIDS, DUMP, EXPORT, RECORD, OwnedFile
from featstats_pl.output.formats.writers import Refused
from featstats_pl.output.result import STATS_FILE, holds_result

FORMAT_VERSION = 3
_OF_SHARDS = (".npy", ".len", ".km", ".tar")


def read_record(folder: Path) -> dict[str, OwnedFile]:
    """By name, relative to the folder. Without a sound record nothing is ours, so nothing is lost."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise FeatstatsError(f"{folder} was written by a newer release. Upgrade featstats_pl to write there.")
        if record["format_version"] < FORMAT_VERSION:
            from featstats_pl.migrations.ledger import entries_of_ledger

            return entries_of_ledger(folder, record["files"])
        return {name: OwnedFile(**entry) for name, entry in record["files"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _sha256(path: Path) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            hasher.update(piece)
    return hasher.hexdigest()


def _inode(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


class Ownership:
    """Of the files in `folder`, by their names relative to it. `inputs` are the run's own, which never move."""

    def __init__(self, folder: Path, inputs: Iterable[str] = ()) -> None:
        self.folder = folder
        self._inputs = inputs
        self._records: dict[Path, dict[str, OwnedFile]] = {}
        self._absorbed: list[str] = []
        self.entries = dict(self.record_in(folder))
        for below in [os.path.dirname(name) for name in self.entries if name.endswith(f"/{STATS_FILE}")]:
            # `export` and `report` may have added to a result of ours in there, with a record of their own.
            added = self.record_in(folder / below)
            if added and STATS_FILE not in added:
                self.entries |= {f"{below}/{name}": entry for name, entry in added.items()}
                self._absorbed += [f"{below}/{RECORD}", f"{below}/{PRIVATE}/lock"]

    def record_in(self, folder: Path) -> dict[str, OwnedFile]:
        folder = Path(os.path.abspath(folder))
        if folder not in self._records:
            self._records[folder] = read_record(folder)
        return self._records[folder]

    def _entries_of(self, name: str) -> Iterator[OwnedFile]:
        """A named output's files are in the record above it, and a shard may be in that of the part that wrote it."""
        path = Path(os.path.abspath(self.folder / name))
        if name in self.entries:
            yield self.entries[name]
        homes = list(path.parents)[:3]
        if path.suffix in _OF_SHARDS:
            homes += [part for home in homes[:2] for part in home.glob("parts/*")]
        for home in homes:
            if entry := self.record_in(home).get(os.path.relpath(path, home)):
                yield entry

    def _digest(self, name: str) -> str | None:
        """Of the file there, if it is a plain one."""
        path = self.folder / name
        return None if path.is_symlink() or not path.is_file() else _sha256(path)

    def is_unchanged(self, name: str, digest: str | None = None) -> bool:
        """Whether the file there is the very one that we wrote. `digest` is its own, if that is known."""
        path = self.folder / name
        digests = {entry.digest for entry in self._entries_of(name)} - {None}
        if not digests or path.is_symlink() or not path.is_file():
            return False
        return stamp(path) in digests or (digest or _sha256(path)) in digests

    @cached_property
    def _input_inodes(self) -> set[tuple[int, int] | None]:
        return set(map(_inode, self._inputs)) - {None}

    def is_input(self, name: str) -> bool:
        path = self.folder / name
        places = [path, path.parent] if path.suffix in _OF_SHARDS else [path]  # a dump is given as its folder
        return path.exists() and any(_inode(place) in self._input_inodes for place in places)

    def present(self, role: str) -> set[str]:
        return {name for name, entry in self.entries.items() if entry.role == role and (self.folder / name).exists()}

    def strangers(self, names: Iterable[str]) -> list[str]:
        """Those of the names that hold a file which we never wrote."""
        if not self.entries and holds_result(self.folder):  # ours, but copied without the record
            return []
        return [name for name in names if os.path.lexists(self.folder / name) and not any(self._entries_of(name))]

    def _refuse_immovable(self, names: Iterable[str]) -> None:
        for name in names:
            path = self.folder / name
            if self.is_input(name):
                raise Refused(f"{path} is an input, and would be overwritten. Use another output folder.")
            if path.is_dir():
                raise Refused(f"Cannot write {path}: a folder has that name.")
            if os.path.lexists(path.parent) and not path.parent.is_dir():
                raise Refused(f"Cannot write {path}: {path.parent} is not a folder.")

    def refuse_clashes(self, names: Iterable[str]) -> None:
        """While stopping costs nothing. A model may be reading another tool's file, so it keeps even its name."""
        names = list(dict.fromkeys(names))
        self._refuse_immovable(names)
        if strangers := self.strangers(names):
            raise Refused(
                f"{self.folder} holds {first_few(map(os.path.normpath, strangers))}, which featstats did not write, "
                "and would replace. Move what you need out of it, or use another output folder."
            )

    def commit(self, staging: Staging, roles: Mapping[str, str] | None = None, outdates: str | None = None) -> None:
        """Put the staged files in place, and record them. Our others whose names start with `outdates` go."""
        written = dict(staging.digests)
        self._refuse_immovable(written)
        entries = {name: OwnedFile(digest, (roles or {}).get(name)) for name, digest in written.items()}
        stamps = {name: stamp(self.folder / name) for name in (*written, *self.entries)}
        disposable = []
        for name in written:
            if (digest := self._digest(name)) == written[name]:
                staging.leave(name)
            elif not is_private(name) and self.is_unchanged(name, digest):
                disposable.append(name)
        remove = list(self._absorbed)
        for name, entry in self.entries.items():
            if name in written or stamps[name] is None:
                continue
            if outdates is None or not name.startswith(outdates) or entry.role in (DUMP, CENTROIDS):
                entries[name] = entry
            elif self.is_input(name):
                continue  # it leaves the record, and is the user's from now on
            elif entry.role == EXPORT:
                if os.path.join(os.path.dirname(name), STATS_FILE) in written:
                    remove.append(name)  # it would contradict the new result. Not being disposable, it is kept
                else:
                    entries[name] = entry
            elif is_private(name) or self.is_unchanged(name):
                remove.append(name)
                disposable.append(name)
            else:
                entries[name] = entry
        files = {name: entries[name]._asdict() for name in sorted(entries)}
        staging.write(RECORD, json.dumps({"format_version": FORMAT_VERSION, "files": files}, indent=1).encode())
        if self._digest(RECORD) == staging.digests[RECORD]:
            staging.leave(RECORD)
        staging.commit(remove, {name: stamps[name] for name in disposable})
        for emptied in sorted({parent for name in remove for parent in list(Path(name).parents)[:-1]}, reverse=True):
            with suppress(OSError):
                (self.folder / emptied).rmdir()
