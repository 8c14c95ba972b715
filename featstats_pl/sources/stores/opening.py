"""Reading what an entry points to. One file is open at a time, and stays open while entries keep naming it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, NothingToCount
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import fetch
from featstats_pl.sources.entry import Entry
from featstats_pl.sources.shard import Signal
from featstats_pl.sources.stores import array_files, kaldi_matrix, lhotse_calls, lhotse_stores, segments
from featstats_pl.sources.stores.members import File, OpenArchive
from featstats_pl.sources.stores.tensors import as_frames, in_blocks, load_npy


@dataclass(frozen=True)
class Reading:
    """What decides how a source's entries are read, beside the entries."""

    source: SourceConfig
    past_end: segments.PastEnd


def _own_places(entry: Entry, source: SourceConfig) -> Iterable[str]:
    return entry.path, *(entry.other_channels or ())


def _places_of_cut(entry: Entry, source: SourceConfig) -> Iterable[str]:
    return lhotse_calls.places_in(entry.key, source)


@dataclass(frozen=True)
class Store:
    open: Callable[[File], Any]
    read: Callable[[Any, Entry, Entry | None, Reading], Signal]  # also gets the entry that comes next
    places: Callable[[Entry, SourceConfig], Iterable[str]] = _own_places  # every file that it reads
    holds_audio: bool = False


_AUDIO = Store(
    segments.open_recording,
    lambda file, entry, after, how: segments.read_audio(file, entry, after, how.past_end),
    holds_audio=True,
)


def _features(open_file: Callable[[File], Any], read: Callable[[Any, Any, SourceConfig], Iterator[Array]]) -> Store:
    """`read` gets the entry's key."""
    return Store(open_file, lambda file, entry, _, how: read(file, entry.key, how.source))


def _lhotse(store: lhotse_stores.LhotseStore) -> Store:
    return _features(store.open, lambda file, span, _: store.read_cut(file, span))


def _open_npy(file: File) -> tuple[Array, Blob]:
    return as_frames(load_npy(blob := file.blob()), file.source.feature_axis), blob


def _no_features(_: File) -> None:
    raise NothingToCount("the cut has no features")


STORES = {
    "audio": _AUDIO,
    "wave_archive": replace(_AUDIO, places=lambda entry, _: [entry.path.rpartition(":")[0]]),
    # The key is None, or the rows [first, stop) of a dump shard.
    "npy": _features(_open_npy, lambda file, rows, _: in_blocks(file[0][slice(*rows or [None])], file[1])),
    "safetensors": _features(
        lambda file: array_files.open_safetensors(file.blob()),
        lambda file, key, source: file.frames(source.key and key, source.feature_axis),
    ),
    "array": _features(array_files.open_arrays, lambda file, key, source: file.frames(key, source.feature_axis)),
    "kaldi_matrix": _features(
        File.blob, lambda file, key, source: kaldi_matrix.read_matrix(file, key, source.feature_axis)
    ),
    "absent": _features(_no_features, lambda *_: iter(())),
    "lhotse_audio": Store(
        lhotse_calls.CutLoader, lambda loader, entry, *_: loader.audio(entry.key), _places_of_cut, True
    ),
    "lhotse_features": Store(
        lhotse_calls.CutLoader, lambda loader, entry, *_: loader.features(entry.key), _places_of_cut
    ),
    **{name: _lhotse(store) for name, store in lhotse_stores.LHOTSE_STORES.items()},
}


def _close(opened: Any) -> None:
    if hasattr(opened, "close"):
        with suppress(OSError, BadItem):
            opened.close()


class OpenStore:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._place: tuple[Any, ...] | None = None
        self._opened: Any = None  # what the store made of the file, or why it could not
        self._archive: OpenArchive | None = None
        self._digests: dict[Any, bytes] = {}

    def _file_of(self, entry: Entry) -> File:
        if entry.problem:
            raise BadItem(entry.problem)
        place = entry.store, entry.path, entry.member, entry.other_channels
        if self._place != place:
            _close(self._opened)
            self._place = place
            self._opened = None
            if isinstance(entry.member, str) and not (self._archive and self._archive.path == entry.path):
                _close(self._archive)
                self._archive = OpenArchive(entry.path)
            self._file = File(entry, self._reading.source, self._archive)
        return self._file

    def read(self, entry: Entry, following: Entry | None) -> Signal:
        store, file = STORES[entry.store], self._file_of(entry)
        if self._opened is None:
            try:
                self._opened = store.open(file)
            except BadItem as failure:
                self._opened = failure
        if isinstance(self._opened, BadItem):
            raise self._opened.with_traceback(None)
        return store.read(self._opened, entry, following, self._reading)

    def audio_digest(self, entry: Entry) -> bytes:
        """Of whole recordings, each of which is hashed once for all its segments."""
        file, digests = self._file_of(entry), []
        for number, place in enumerate(STORES[entry.store].places(entry, self._reading.source)):
            name = place if number else (entry.path, entry.member)
            if name not in self._digests:
                self._digests[name] = (fetch(place) if number else file.blob()).digest()
            digests.append(self._digests[name])
        return b"".join(digests)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _close(self._opened)
        _close(self._archive)
        self._place = self._opened = self._archive = None
