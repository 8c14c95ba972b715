"""Sources where one file is one utterance: `files`, `safetensors` and `npy`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from featstats_pl.errors import BadItem, FeatstatsError
from featstats_pl.sources.entry import Entry, Request, integer
from featstats_pl.sources.fetch import is_command
from featstats_pl.sources.paths import AUDIO_SUFFIXES, Resolver, has_suffix, is_companion, walk
from featstats_pl.sources.remote import is_url
from featstats_pl.sources.tensors import open_npy
from featstats_pl.text import lines


@dataclass(frozen=True)
class FileKind:
    store: str
    suffixes: tuple[str, ...]

    def entries(self, places: list[str], request: Request) -> Iterator[Entry]:
        """From folders, single files and text lists."""
        key = request.source.key if self.store == "safetensors" else None
        # `speech/*` also matches notes and transcripts, which are not lists.
        has_data, named = any(has_suffix(place, self.suffixes) for place in places), set(request.source.path)
        taken: set[tuple[str, str]] = set()  # `speech/**` matches both a folder and its files
        real_folder = lru_cache(maxsize=1024)(os.path.realpath)
        for place in places:
            if is_url(place) or is_command(place):
                yield Entry(place, place, self.store, key)
            elif (is_folder := os.path.isdir(place)) or has_suffix(place, self.suffixes):
                for path in walk(place, self.suffixes) if is_folder else [place]:
                    if len(places) > 1:
                        if (identity := (real_folder(os.path.dirname(path)), os.path.basename(path))) in taken:
                            continue
                        taken.add(identity)
                    yield self._on_disk(path, key)
            elif place in named or not has_data:
                yield from self._listed(place, request, key)

    def _on_disk(self, path: str, key: str | None) -> Entry:
        entry = Entry(path, os.path.abspath(path), self.store, key)
        try:
            status = os.stat(path)
            entry.size, entry.modified = status.st_size, status.st_mtime_ns
        except OSError:
            pass  # a broken link, which reading will name
        return entry

    def _listed(self, list_file: str, request: Request, key: str | None) -> Iterator[Entry]:
        resolve = Resolver(list_file, request.source)
        for line, path in lines(list_file):
            path = path[1:-1] if len(path) > 2 and path[0] == path[-1] == '"' else path
            if not is_companion(path):
                yield Entry(path, resolve(path, line), self.store, key, line=line)


AUDIO = FileKind("audio", AUDIO_SUFFIXES)
SAFETENSORS = FileKind("safetensors", (".safetensors",))
NPY = FileKind("npy", (".npy",))


def npy_entries(places: list[str], request: Request) -> Iterator[Entry]:
    """A file with a .len beside it is a dump shard, and holds one utterance for each line there."""
    for entry in NPY.entries(places, request):
        lengths_file = os.path.splitext(entry.path)[0] + ".len"
        if not os.path.exists(lengths_file):
            yield entry
            continue
        try:
            frames = open_npy(entry.path).frames
        except BadItem:
            yield entry  # reading will name it, or skip it
            continue
        first, modified = 0, os.stat(entry.path).st_mtime_ns
        for line, text in lines(lengths_file):
            stop = first + integer(text, "a frame count", lengths_file, line)
            size = frames[first:stop].nbytes + 1
            yield Entry(f"{entry.id}:{line}", entry.path, "npy", (first, stop), size=size, modified=modified)
            first = stop
        if first != len(frames):
            raise FeatstatsError(f"{lengths_file} adds up to {first:,} frames, but {entry.id} has {len(frames):,}.")
