"""Sources where one file is one utterance: `files`, `safetensors`, `npy`, `torch` and `hdf5`."""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePath

from featstats_pl.base.errors import BadItem, FeatstatsError
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.fetch import fetch, is_command, looks_like_command
from featstats_pl.io.remote import is_url
from featstats_pl.io.text import lines
from featstats_pl.sources.addresses import array_entry, audio_entry, is_address, is_inside_a_file
from featstats_pl.sources.entry import DEFAULT_KEY, Entry, Request, integer
from featstats_pl.sources.manifests.copies import each_file_once
from featstats_pl.sources.manifests.tables import table_entries
from featstats_pl.sources.paths import (
    AUDIO_SUFFIXES,
    HEADERLESS_SUFFIXES,
    LIST_SUFFIXES,
    VIDEO_SUFFIXES,
    format_of,
    has_suffix,
    walk,
    walk_with_neighbours,
)
from featstats_pl.sources.resolver import Resolver, names_in
from featstats_pl.sources.rows.delimited import is_wav2letter
from featstats_pl.sources.stores.array_files import open_arrays
from featstats_pl.sources.stores.members import File
from featstats_pl.sources.stores.tensors import as_frames, load_npy
from featstats_pl.sources.suffixes import DATA_SUFFIXES

NPZ_SUFFIXES = (".npz",)


def data_suffixes(
    usual: tuple[str, ...], source: SourceConfig, has_any: Callable[[tuple[str, ...]], bool]
) -> tuple[str, ...]:
    """What a folder or glob is searched for. Beside .npy files, an .npz is most often their statistics."""
    if source.sample_rate:
        return usual + HEADERLESS_SUFFIXES
    if usual == NPY.suffixes and (source.key not in (None, DEFAULT_KEY) or not has_any(usual)):
        return NPZ_SUFFIXES
    return usual


def _on_disk(path: str, absolute: str | None = None) -> Entry:
    entry = Entry(path, absolute or os.path.abspath(path))
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            status = os.stat(path)
            entry.link_target = os.path.realpath(path)
    except OSError:  # a broken link, which reading will name
        return entry
    entry.size = status.st_size
    entry.inode = status.st_ino and hash((status.st_dev, status.st_ino))
    return entry


def _in_folder(folder: str, usual: tuple[str, ...], request: Request) -> Iterator[tuple[Entry, Collection[str]]]:
    """(a file, the names beside it)."""
    suffixes = data_suffixes(usual, request.source, lambda wanted: any(walk(folder, wanted, request.ignore)))
    spelled, absolute = os.path.join(folder, ""), os.path.join(os.path.abspath(folder), "")
    for path, neighbours in walk_with_neighbours(folder, suffixes, request.ignore, request.passed_over):
        yield _on_disk(path, absolute + path.removeprefix(spelled)), neighbours


def is_table(list_file: str) -> bool:
    """Whether a list's lines hold more than a path, as `a.wav|text` does."""
    if has_suffix(list_file, (".csv", ".tsv", ".jsonl")):
        return True
    first = next(names_in(list_file), (0, ""))[1]
    if first.startswith('{"') or is_wav2letter(first):
        return True
    path, *more = (cell.strip(' "') for cell in re.split(r"[|\t;,]", first))
    if looks_like_command(first):  # or a row whose last cell is empty
        return is_address(path) and " " not in path and not first.startswith("pipe:")
    if is_address(first):  # a file's name may hold a comma, and a row may end in a second file
        return is_address(path) and bool(more)
    return "|" in first or (is_address(path) and bool(more))


def _has_its_sound_beside_it(name: str, neighbours: Collection[str]) -> bool:
    stem = os.path.splitext(name)[0]
    return any(stem + suffix in neighbours for suffix in AUDIO_SUFFIXES if suffix not in VIDEO_SUFFIXES)


def _audio_in(folder: str, request: Request) -> Iterator[Entry]:
    passed_over, last_transcript = request.passed_over, None
    for entry, neighbours in _in_folder(folder, AUDIO_SUFFIXES, request):
        stem, dot, suffix = (name := entry.id.rpartition("/")[2]).rpartition(".")
        if name.lower().endswith(VIDEO_SUFFIXES) and _has_its_sound_beside_it(name, neighbours):
            passed_over[dot + suffix.lower()] += 1
            continue
        if f"{stem}.txt" in neighbours:
            entry.transcript = entry.path.removesuffix(suffix) + "txt", False
            passed_over[".txt"] -= entry.transcript != last_transcript
            last_transcript = entry.transcript
        yield entry


def audio_entries(places: list[str], request: Request) -> Iterator[Entry]:
    """From folders, single files and text lists."""
    return each_file_once(_audio_entries(places, request), request.passed_over)


def _audio_entries(places: list[str], request: Request) -> Iterator[Entry]:
    given = set(places)
    for place in places:
        if is_command(place) or (is_url(place) and not has_suffix(place, LIST_SUFFIXES)):
            yield Entry(str(place), place)
        elif has_suffix(place, VIDEO_SUFFIXES) and _has_its_sound_beside_it(place, given):
            request.passed_over[os.path.splitext(place)[1].lower()] += 1
        elif os.path.isdir(place):
            yield from _audio_in(place, request)
        elif has_suffix(place, AUDIO_SUFFIXES + HEADERLESS_SUFFIXES) or format_of(place) == "files":
            entry = _on_disk(place)
            if os.path.isfile(transcript := os.path.splitext(entry.path)[0] + ".txt"):
                entry.transcript = transcript, False
                request.passed_over[".txt"] -= 1
            yield entry
        elif request.source.columns or is_table(place):
            yield from table_entries(place, request)
        else:
            resolve = Resolver(place, request.source)
            yield from (audio_entry(written, written, resolve, line) for line, written in names_in(place, resolve))


@dataclass(frozen=True)
class ArrayKind:
    store: str
    suffixes: tuple[str, ...]

    def _files(self, places: list[str], request: Request) -> Iterator[Entry]:
        for place in places:
            if os.path.isdir(place):
                for entry, neighbours in _in_folder(place, self.suffixes, request):
                    request.passed_over[".json"] -= f"{PurePath(entry.id).stem}.json" in neighbours  # for its mask
                    yield entry
            elif has_suffix(place, self.suffixes + NPZ_SUFFIXES) or format_of(place) == "npy":
                yield _on_disk(place)
            else:
                resolve = Resolver(place, request.source)
                for line, written in names_in(place, resolve):
                    if is_inside_a_file(written):
                        yield array_entry(written, written, resolve, line)
                    else:
                        yield Entry(written, resolve(written, line), line=line)

    def entries(self, places: list[str], request: Request) -> Iterator[Entry]:
        """From folders, single files and text lists."""
        key = request.source.key
        for entry in each_file_once(self._files(places, request), request.passed_over):
            if entry.store != "array":  # or its address has said it all
                entry.store = "array" if has_suffix(entry.path, NPZ_SUFFIXES) else self.store
                entry.key = {"npy": None, "safetensors": key or DEFAULT_KEY}.get(entry.store, key)
            if entry.key and "*" in entry.key:
                yield from _each_array(entry, request.source)
            else:
                yield entry


def _each_array(entry: Entry, source: SourceConfig) -> list[Entry]:
    """Where the key is a pattern, each array that it matches is an utterance."""
    try:
        with closing(open_arrays(File(entry, source))) as arrays:
            names = [name for name in arrays.data_names(source.columns) if fnmatchcase(name, entry.key)]
    except (BadItem, OSError, RuntimeError):
        names = []
    size = entry.size and entry.size // max(1, len(names)) + 1
    return [replace(entry, id=f"{entry.id}:{name}", key=name, size=size) for name in names] or [entry]  # a bad item


SAFETENSORS = ArrayKind("safetensors", DATA_SUFFIXES["safetensors"])
NPY = ArrayKind("npy", DATA_SUFFIXES["npy"])
TORCH = ArrayKind("array", DATA_SUFFIXES["torch"])
HDF5 = ArrayKind("array", DATA_SUFFIXES["hdf5"])


def npy_entries(places: list[str], request: Request) -> Iterator[Entry]:
    """A file with a .len or .lengths beside it is a dump shard, and holds one utterance for each line there."""
    for entry in NPY.entries(places, request):
        stem = os.path.splitext(entry.path)[0]
        suffix = next((one for one in (".len", ".lengths") if os.path.exists(stem + one)), None)
        if suffix is None or entry.store != "npy":
            yield entry
            continue
        request.passed_over[suffix] -= 1
        try:
            frames = as_frames(load_npy(fetch(entry.path)), request.source.feature_axis)
        except BadItem:
            yield entry  # reading will name it, or skip it
            continue
        first, lengths_file = 0, stem + suffix
        for line, text in lines(lengths_file):
            stop = first + integer(text, "a frame count", lengths_file, line)
            size = frames[first:stop].nbytes + 1
            yield replace(entry, id=f"{entry.id}:{line}", key=(first, stop), size=size)
            first = stop
        if first != len(frames):
            raise FeatstatsError(f"{lengths_file} adds up to {first:,} frames, but {entry.id} has {len(frames):,}.")
