"""A dump that lacks shards, as after a stop while they were replaced or a part that failed, is not read as whole."""

import glob
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.io.staging import SHARD_INDEXES, with_its_parts

_SHARD_NAME = re.compile(r"(.*?)\d+_(\d{1,6})(\.npy|\.km|\.tar)")


def _holds_a_dump(folder: Path) -> bool:
    """Of ours, or one of its named outputs. Elsewhere a name such as 19_198.npy may be a speaker's and a book's."""
    for top, output in ((folder, ""), (folder.parent, folder.name)):
        if any(os.path.isdir(home / SHARD_INDEXES / output) for home in with_its_parts(top)):
            return True
    return False


def _missing_shards(folder: str) -> list[str]:
    names = set(os.listdir(folder))
    dumps = {match.groups() for match in map(_SHARD_NAME.fullmatch, names) if match}
    expected = (f"{prefix}{number}_{count}{suffix}" for prefix, count, suffix in dumps for number in range(int(count)))
    return sorted(set(expected) - names)


def refuse_partial_dump(pattern: str) -> None:
    """`pattern` is one of a source's paths. Shards that it would not match anyway may be missing."""
    pattern = os.path.expanduser(pattern)
    folder, wanted = (pattern, "*") if os.path.isdir(pattern) else os.path.split(pattern)
    folder = folder or os.curdir
    if not (glob.has_magic(wanted) and os.path.isdir(folder)) or not _holds_a_dump(Path(folder).absolute()):
        return
    if missing := [name for name in _missing_shards(folder) if fnmatchcase(name, wanted)]:
        raise FeatstatsError(
            f"The dump in {folder} lacks {first_few(missing)}. Run that `featstats dump` again. "
            "To read only some shards, list them as the source's path."
        )
