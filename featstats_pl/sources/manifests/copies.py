"""Counting once what a folder or glob reaches twice: through a link, or as a converted copy beside its original."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from featstats_pl.audio.decode import open_audio
from featstats_pl.base.errors import BadItem, ConfigError
from featstats_pl.io.fetch import fetch
from featstats_pl.io.text import printable
from featstats_pl.sources.entry import Entry
from featstats_pl.sources.paths import AUDIO_SUFFIXES
from featstats_pl.sources.stores.segments import as_float

_FORMATS = "|".join(suffix[1:] for suffix in AUDIO_SUFFIXES)
_ENDING = re.compile(rf"(\.({_FORMATS}))+$", re.IGNORECASE)
_FOLDER_OF_A_FORMAT = re.compile(rf"(?<=/)({_FORMATS})s?/", re.IGNORECASE)
_CODEC_DELAY_SECONDS = 0.2


def _is_copy(first: str, second: str) -> bool:
    """Of two files whose names differ only in their format. Raises if they may hold one sound, coded differently."""
    try:
        audios = [open_audio(fetch(path)) for path in (first, second)]
        lengths = [audio.length or sum(map(len, audio.blocks())) for audio in audios]
        seconds = [length / audio.sample_rate for length, audio in zip(lengths, audios, strict=True)]
        if not all(lengths) or abs(seconds[0] - seconds[1]) > _CODEC_DELAY_SECONDS:
            return False
        one, other = (as_float(next(audio.blocks(), np.empty(0))) for audio in audios)
    except BadItem:  # reading will name it, or skip it
        return False
    count = min(len(one), len(other))
    if lengths[0] == lengths[1] and seconds[0] == seconds[1] and np.array_equal(one[:count], other[:count]):
        return True
    raise ConfigError(
        printable(
            f"{first} and {second} are equally long, so one may be a converted copy. Give a glob for one format, "
            f"such as '**/*.{first.rpartition('.')[2]}'. To count both, give a source for each."
        )
    )


@lru_cache(maxsize=64)
def _around_a_name(folder: str, dotted: str) -> tuple[str, str, str]:
    """From a file's folder, and its name from the first dot on. Many files share both.

    Gives (the folder without formats, `dotted` without formats, the path with a zero in place of the stem).
    """
    kept = _ENDING.sub("", dotted)
    return _FOLDER_OF_A_FORMAT.sub("", folder + "/"), kept, sys.intern(f"{folder}/\0{dotted[len(kept) :]}")


def each_file_once(entries: Iterator[Entry], passed_over: Counter[str]) -> Iterator[Entry]:
    """A list's lines have no inode, and all count."""
    inodes: dict[int, None] = {}  # unlike a set, the garbage collector need not go through it again and again
    spellings: dict[str, dict[str, str]] = defaultdict(dict)  # of the first file, by its plain folder and its stem
    for entry in entries:
        if entry.inode in inodes:
            passed_over["that count under another name"] += 1
            continue
        if entry.inode:
            inodes[entry.inode] = None
            folder, _, name = entry.path.rpartition("/")
            head, dot, rest = name.partition(".")
            plain_folder, kept, own = _around_a_name(folder, dot + rest)
            stem = head + kept
            first = spellings[plain_folder].setdefault(stem, own)
            if first != own and stem != name and _is_copy(first.replace("\0", stem), entry.path):
                passed_over["that are copies in another format"] += 1
                continue
        yield entry
