"""Finding files: the patterns in a config, and folders."""

import glob
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath

from braceexpand import braceexpand

from featstats_pl.base import limits
from featstats_pl.base.errors import ConfigError, FeatstatsError, Unreadable, first_few
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.config.source import SourceConfig
from featstats_pl.io import remote
from featstats_pl.io.fetch import Command, looks_like_command
from featstats_pl.io.text import printable

VIDEO_SUFFIXES = tuple(f".{suffix}" for suffix in "mkv mov m4v avi flv wmv mpg mpeg mts m2ts ogv 3gp".split())  # noqa: SIM905
AUDIO_SUFFIXES = VIDEO_SUFFIXES + tuple(
    f".{suffix}"
    for suffix in "wav wave flac mp3 ogg oga opus m4a m4b mp4 aac webm mka wma amr sph nist wv1 wv2 aif aiff aifc au "  # noqa: SIM905
    "caf w64 rf64 wv ape mp2 ac3 spx".split()
)
HEADERLESS_SUFFIXES = (".pcm", ".raw")
LIST_SUFFIXES = (".txt", ".lst", ".list", ".txt.gz", ".lst.gz", ".list.gz")
_MAGIC = {
    "webdataset": rb".{257}ustar[\0 ]",
    "parquet": rb"PAR1[\0-\x1f]|ARROW1\0|\xff{4}..\0\0\x10\0\0\0",
    "files": rb"fLaC[\0\x80]|RIFF.{4}WAVE|OggS\0|NIST_1A|ID3[\2-\4]",
    "npy": rb"\x93NUMPY",
    "ark": rb"[!-~]+ (\0B[\4A-Z]|RIFF.{4}WAVE)",
}
_MOST_BRACES = 64
_NEMO_BRACES = re.compile(r"_OP_(.+?)_CL_")
_DUMP_SHARD = re.compile(r"(.*?)(\d{1,6})(_\d{2,6}\.(?:npy|km|tar))")
_FILE_SUFFIX = re.compile(r"\.[a-zA-Z]\w{0,11}$")


def has_suffix(place: str, suffixes: tuple[str, ...]) -> bool:
    return redact(place).lower().endswith(suffixes)


def format_of(place: str) -> str | None:
    """The source type, or `ark`, that a local file's first bytes show, whatever its name."""
    if not os.path.isfile(place):
        return None
    with suppress(OSError, zlib.error), open(place, "rb") as file:
        head = file.read(4096)
        if head.startswith(b"\x1f\x8b"):
            head = zlib.decompressobj(wbits=31).decompress(head, 512)
        return next((name for name, magic in _MAGIC.items() if re.match(magic, head, re.DOTALL)), None)
    return None


def is_companion(path: str) -> bool:
    """macOS writes these beside real files, under the same suffix."""
    return path.rpartition("/")[2].startswith("._") or "__MACOSX/" in path


def in_order(paths: Collection[str]) -> list[str]:
    """Sorted, but with a dump's 2_12.npy before its 10_12.npy: labels made from it must keep the manifest's order."""
    ordered = sorted(paths)
    if not any("10_" in path for path in ordered):
        return ordered
    present = set(ordered)

    def key(path: str) -> str:
        match = _DUMP_SHARD.fullmatch(path) if "_" in path[-11:] else None
        return f"{match[1]}{match[2]:0>6}{match[3]}" if match and f"{match[1]}0{match[3]}" in present else path

    return sorted(ordered, key=key)


def _brace_count(pattern: str) -> float:
    """At least as many as it expands to, found without expanding it."""
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)
    if pattern.count("{") > _MOST_BRACES or any(len(end) > 18 for ends in ranges for end in ends):
        return math.inf
    sizes = [abs(int(last) - int(first)) + 1 for first, last in ranges]
    sizes += [abs(ord(last) - ord(first)) + 1 for first, last in re.findall(r"\{(\D)\.\.(\D)", pattern)]
    return math.prod(sizes + [group.count(",") + 1 for group in pattern.split("{")[1:]])


def _expand_braces(pattern: str) -> list[str]:
    if _brace_count(pattern) > limits.BRACE_EXPANSION:
        raise ConfigError(f"{redact(pattern):.200} expands to over {limits.BRACE_EXPANSION:,} paths.")
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        raise ConfigError(f"{redact(pattern)} has a brace without its partner.") from None


def _remote_matches(url: str) -> list[str]:
    if "*" in url.partition("?")[0]:
        return in_order(remote.glob(url))
    if url.startswith("http"):  # which has no folders
        return [url]
    if url.endswith("/"):
        return in_order(remote.glob(url + "**"))
    if not _FILE_SUFFIX.search(url):
        with suppress(Unreadable):  # one may be allowed to read an object, and not to list
            return in_order(remote.glob(url + "/**")) or [url]
    return [url]


def _refuse_dead_links(paths: Iterable[str]) -> None:
    """Among paths that are not taken for data. Whatever its name, one may be a folder on a mount that is gone."""
    for path in paths:
        if os.path.islink(path) and not os.path.exists(path):
            raise FeatstatsError(f"{printable(path)} is a link to nothing. Restore what it points to, or remove it.")


def _local_matches(pattern: str) -> list[str]:
    found = glob.glob(pattern, recursive=True)
    for folders in filter(glob.has_magic, map(str, PurePath(pattern).parents)):
        on_the_way = set(glob.glob(folders, recursive=True))
        _refuse_dead_links(sorted(on_the_way.difference(map(os.path.normpath, found))))
    return in_order(found)


def _matches(place: str) -> list[str]:
    if isinstance(place, Command) or os.path.exists(place):
        return [place]
    try:
        found = _remote_matches(place) if remote.is_url(place) else _local_matches(place)
    except RecursionError:
        raise FeatstatsError(f"{place}: its folders are too deep for a pattern. Give the folder itself.") from None
    return [path for path in found if not is_companion(path)]


def _globs(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    pattern = _NEMO_BRACES.sub(r"{\1}", pattern)
    return _expand_braces(pattern) if "{" in pattern else [pattern]


def expand(patterns: list[str], source: SourceConfig | None = None, key: str = "") -> list[list[str]]:
    """Brace ranges and globs to places, in order: a list for each path or glob. Every local one exists.

    What a `source` spells as a command becomes one. What a glob finds never does.
    """
    globs = [
        Command(place, source, key) if source and looks_like_command(place) else place
        for pattern in patterns
        for place in _globs(os.path.expanduser(pattern))
    ]
    matches = [_matches(place) for place in globs]
    if missing := [redact(place) for place, found in zip(globs, matches, strict=True) if not found]:
        raise FeatstatsError(f"Input not found: {first_few(missing)}. Paths are relative to {os.getcwd()}.")
    return matches


def data_among(matches: list[str], suffixes: tuple[str, ...], passed_over: Counter[str] | None = None) -> list[str]:
    """One glob's matches, less notes beside the data (`speech/*`) and what a matched folder holds (`speech/**`)."""
    if len(matches) == 1:
        return matches
    folders = {os.path.normpath(path) for path in matches if os.path.isdir(path)}
    data = [path for path in matches if has_suffix(path, suffixes) or os.path.normpath(path) in folders] or matches
    others = sorted(set(matches).difference(data))
    _refuse_dead_links(others)

    def outside_folders(paths: list[str]) -> list[str]:
        return [path for path in paths if not folders or folders.isdisjoint(map(str, PurePath(path).parents))]

    if passed_over is not None:
        passed_over.update(printable(os.path.splitext(redact(path))[1].lower()) for path in outside_folders(others))
    return outside_folders(data)


def lies_in(path: str, folder: str) -> bool:
    """Or is that folder."""
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(os.path.realpath(folder), ""))


def _inode(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _children(folder: str, visited: set[tuple[int, int]]) -> tuple[Iterator[os.DirEntry[str]], Collection[str]]:
    """(in order, their names)."""
    try:
        if (inode := _inode(folder)) in visited:
            return iter(()), ()
        visited.add(inode)
        with os.scandir(folder) as scan:
            shown = {one.name: one for one in scan if not one.name.startswith(".") and one.name != "__MACOSX"}
    except OSError as error:
        name = folder if len(folder) < 400 else f"{folder[:200]}..."
        raise FeatstatsError(f"{printable(name)}: cannot be listed: {error.strerror}.") from None
    return (shown[name] for name in in_order(shown)), shown


def walk_with_neighbours(
    folder: str, suffixes: tuple[str, ...], ignore: str | None = None, passed_over: Counter[str] | None = None
) -> Iterator[tuple[str, Collection[str]]]:
    """(file, the names in its folder), in sorted order, through links, without hidden files or the folder `ignore`."""
    visited = {_inode(ignore)} if ignore and os.path.isdir(ignore) else set()
    open_folders = [_children(folder, visited)]
    while open_folders:
        children, names = open_folders[-1]
        for child in children:
            if os.path.isdir(child) if child.is_symlink() else child.is_dir():
                open_folders.append(_children(child.path, visited))
                break
            if child.name.lower().endswith(suffixes):
                yield child.path, names
                continue
            if child.is_symlink():
                _refuse_dead_links([child.path])
            if passed_over is not None:
                passed_over[printable(os.path.splitext(child.name)[1].lower())] += 1
        else:
            open_folders.pop()


def walk(
    folder: str, suffixes: tuple[str, ...], ignore: str | None = None, passed_over: Counter[str] | None = None
) -> Iterator[str]:
    return (path for path, _ in walk_with_neighbours(folder, suffixes, ignore, passed_over))
