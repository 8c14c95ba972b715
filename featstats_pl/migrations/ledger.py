"""The ledger of format versions 1 and 2: the names of our files, without digests, and without a dump's shards."""

import os
import re
from pathlib import Path

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.io.staging import PRIVATE, stamp
from featstats_pl.output.folder.owned_file import DUMP, EXPORT, RECORD, OwnedFile
from featstats_pl.output.folder.verify import format_problems
from featstats_pl.output.formats.table import FORMATS
from featstats_pl.output.result import StoredResult

_FORMAT_OF = {file: name for name, row in FORMATS.items() for file in row.files}


def _untouched(path: Path, ledger: Path) -> bool:
    """Our files were written before the ledger, and then renamed, which moves the inode's time alone.

    In a plain copy both times are the same, and their order among the files says nothing.
    """
    status = path.lstat()
    return status.st_mtime_ns <= ledger.stat().st_mtime_ns and status.st_mtime_ns < status.st_ctime_ns


def _of_format(path: Path, name: str) -> OwnedFile:
    """Its content shows whether it was edited, in a copy too."""
    try:
        result = StoredResult.load(path.parent)
    except FeatstatsError:
        return OwnedFile(None, EXPORT)
    is_right = not any(format_problems(name, result, path.parent))
    return OwnedFile(stamp(path) if is_right else None, None if name in result.formats else EXPORT)


def _outputs(folder: Path) -> list[str]:
    try:
        return list(StoredResult.load(folder).outputs)
    except FeatstatsError:
        return []


def _shards(folder: Path) -> list[Path]:
    if not any(folder.glob(f"{PRIVATE}/progress/*/dumped.json")):
        return []
    is_part = folder.parent.name == "parts"
    top = folder.parent.parent if is_part else folder
    pattern = re.compile(rf"(.*\D)?{re.escape(folder.name)}\.(npy|len)" if is_part else r".*\d_\d+\.(npy|len)")
    places = [top, *(top / output for output in _outputs(folder))]
    return [path for place in places if place.is_dir() for path in place.iterdir() if pattern.fullmatch(path.name)]


def entries_of_ledger(folder: Path, names: list[str]) -> dict[str, OwnedFile]:
    """A file that may have been edited gets no digest, so it is kept. A list may have been, whatever its times say."""
    ledger = folder / RECORD
    entries = {}
    for name in names:
        path = folder / name
        if not path.is_file():
            continue
        if path.name in _FORMAT_OF:
            entries[name] = _of_format(path, _FORMAT_OF[path.name])
        else:
            trusted = path.parent.name != "findings" and _untouched(path, ledger)
            entries[name] = OwnedFile(stamp(path) if trusted else None)
    for path in _shards(folder):
        entries[os.path.relpath(path, folder)] = OwnedFile(stamp(path) if _untouched(path, ledger) else None, DUMP)
    return entries
