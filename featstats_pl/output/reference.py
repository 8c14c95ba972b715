"""Statistics to use or compare with: our result, or another toolkit's files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.output.formats.containers import fields_of
from featstats_pl.output.formats.readers import Fields, Statistics
from featstats_pl.output.formats.table import FORMATS
from featstats_pl.output.formats.writers import VARIANCE_FLOOR
from featstats_pl.output.result import STATS_FILE, StoredResult, holds_result
from featstats_pl.stats.moments import Moments

_CAIMAN_FILES = ("melmeans.pt", "melvars.pt")
_CAIMAN_COUNT = "meln.pt"
FOREIGN = "caiman files"  # as a result's command, for any toolkit's files: nothing is known of how they were made


def holds_statistics(folder: str | os.PathLike[str]) -> bool:
    """Whether it holds our result or CAIMAN's files."""
    return holds_result(Path(folder)) or any(Path(folder, name).exists() for name in _CAIMAN_FILES)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused afterwards
            yield
    except FileNotFoundError:
        raise FeatstatsError(f"{path.parent} holds no {path.name}.") from None
    except OSError as error:
        raise FeatstatsError(f"{path}: cannot be read: {error.strerror or error}.") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise FeatstatsError(f"{path} cannot be read as statistics: {str(error).rstrip('.')}.") from None


def _fields_of_file_and_companions(path: Path) -> Fields:
    paths, fields = [path], {}
    if path.name in (*_CAIMAN_FILES, _CAIMAN_COUNT):
        paths = [path.with_name(name) for name in _CAIMAN_FILES]
        paths += filter(Path.exists, [path.with_name(_CAIMAN_COUNT)])
    for one in paths:
        with _naming(one):
            fields.update(fields_of(one))
    return fields


def _moments(found: Statistics) -> Moments:
    return Moments.from_record({"frames": found.frames or 1, "mean": found.mean, "var": found.var})


def _read(path: Path, fields: Fields) -> Statistics:
    with _naming(path):
        for row in FORMATS.values():
            if all(fields.get(name) is not None for name in row.fields):
                found = row.read(fields)
                _moments(found)  # checks them
                return found
        held = first_few(ascii(name)[:40] for name, value in fields.items() if value is not None)
        raise ValueError(
            f"it is damaged, or in none of the formats {', '.join(FORMATS)}" + (f". It holds {held}" if held else "")
        )


def _agree(first: Statistics, second: Statistics) -> bool:
    """As far as float32, sums of squares and the floor on the variance allow."""
    if first.mean.shape != second.mean.shape:
        return False
    return bool(
        (abs(first.mean - second.mean) <= 1e-4 * np.sqrt(first.var) + 1e-6 * abs(first.mean)).all()
        and (abs(first.var - second.var) <= 1e-4 * first.var + 1e-6 * first.mean**2 + 2 * VARIANCE_FLOOR).all()
    )


def _foreign(found: Statistics) -> StoredResult:
    return StoredResult.of_moments(
        _moments(found), command=FOREIGN, settings={} if found.frames else {"counted": False}
    )


def _load_folder(folder: Path) -> StoredResult:
    names = [row.file for row in FORMATS.values() if row.per_bin and (folder / row.file).exists()]
    if not names and (folder / _CAIMAN_FILES[1]).exists():
        names = [_CAIMAN_FILES[0]]  # to say that it is missing
    if not names or holds_result(folder):
        return StoredResult.load(folder)
    found = {name: _read(folder / name, _fields_of_file_and_companions(folder / name)) for name in names}
    # CAIMAN's count is a float32, so any other is better.
    best = max(names, key=lambda name: (found[name].frames is not None, name not in _CAIMAN_FILES))
    if others := [name for name in names if not _agree(found[best], found[name])]:
        raise FeatstatsError(
            f"{folder} is ambiguous: the statistics in {best} differ from those in {first_few(others)}. "
            "Give the path of the file to use."
        )
    return _foreign(found[best])


def _load_file(path: Path) -> StoredResult:
    fields = _fields_of_file_and_companions(path)
    return StoredResult.load(path) if "format_version" in fields else _foreign(_read(path, fields))


def load_statistics(folder: str | os.PathLike[str]) -> StoredResult:
    """A whole result, from an output folder, another toolkit's file, or a folder that holds one under its usual name.

    Another toolkit's has the command `FOREIGN`. Without a count, it has one frame, and `settings["counted"]` is False.
    """
    path = Path(folder)
    if path.is_file():
        result = StoredResult.load(path) if path.name == STATS_FILE and holds_result(path.parent) else _load_file(path)
    elif not path.exists() and (path.suffix or path.name in (row.file for row in FORMATS.values())):
        raise FeatstatsError(f"{path} does not exist, so it holds no {STATS_FILE} or other statistics.")
    else:
        result = _load_folder(path)
    if result.part:
        raise FeatstatsError(
            f"{folder} holds only part {result.part[0]} of {result.part[1]}. Run `featstats merge` first."
        )
    return result


def chosen_moments(result: StoredResult, output: str | None = None, group: str | None = None) -> Moments:
    """Those of one named output, of one group, or of both."""
    if result.outputs or output not in (None, result.output):
        if output not in result.outputs:
            problem = "These statistics have named outputs" if output is None else f"There is no output '{output}'"
            choices = f"Set output to one of: {first_few(result.outputs, 20)}" if result.outputs else "None is named"
            raise FeatstatsError(f"{problem}. {choices}.")
        result = result.outputs[str(output)]
    if group is None:
        return result.moments
    if str(group) not in result.groups:
        choices = (
            f"The groups are {first_few(result.groups, 10)}" if result.groups else "Set stats.group_by to get some"
        )
        raise FeatstatsError(f"These statistics have no group '{group}'. {choices}.")
    return result.groups[str(group)]
