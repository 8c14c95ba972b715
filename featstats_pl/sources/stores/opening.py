"""Reading what an entry points to. One file is open at a time, and stays open while entries keep naming it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from typing_extensions import Self

from featstats_pl.audio.recording import Recording
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, ConfigError, NothingToCount
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import fetch
from featstats_pl.io.text import printable
from featstats_pl.sources.entry import Entry
from featstats_pl.sources.shard import Item, NeededLabels, Signal
from featstats_pl.sources.stores import array_files, kaldi_matrix, lhotse_calls, lhotse_stores, segments
from featstats_pl.sources.stores.members import File, OpenArchive
from featstats_pl.sources.stores.padding import Padding, find_padding, real_frames
from featstats_pl.sources.stores.sidecars import json_beside
from featstats_pl.sources.stores.tensors import StoredArray, as_frames, load_npy


@dataclass(frozen=True)
class Reading:
    """What decides how a source's entries are read, beside the entries."""

    source: SourceConfig
    past_end: segments.PastEnd = "refuse"


def _own_places(entry: Entry, source: SourceConfig) -> Iterable[str]:
    return entry.path, *(entry.other_channels or ()), *filter(None, [json_beside(entry)])


def _places_of_cut(entry: Entry, source: SourceConfig) -> Iterable[str]:
    return lhotse_calls.places_in(entry.key, source)


@dataclass(frozen=True)
class Store:
    """Either `read` or `array` is set. Each first gets what `open` made of the file."""

    open: Callable[[File], Any]
    read: Callable[[Any, Entry, Entry | None, Reading], Signal] | None = None  # also gets the entry that comes next
    array: Callable[[Any, Entry, SourceConfig], StoredArray] | None = None  # where the source says which axis is which
    places: Callable[[Entry, SourceConfig], Iterable[str]] = _own_places  # every file that it reads
    holds_audio: bool = False


def _lhotse(store: lhotse_stores.LhotseStore) -> Store:
    return Store(store.open, lambda file, entry, *_: store.read_cut(file, entry.key))


def _npy(blob: Blob, entry: Entry, source: SourceConfig) -> StoredArray:
    """The key is None, or the rows [first, stop) of a dump shard."""
    if entry.key is None:
        return StoredArray(load_npy(blob), blob)
    return StoredArray(as_frames(load_npy(blob), source.feature_axis)[slice(*entry.key)], blob, is_frames=True)


def _dumped(blob: Blob, entry: Entry, source: SourceConfig) -> StoredArray:
    """A sample of our own shards has no padding, whatever fields came with it."""
    return StoredArray(as_frames(load_npy(blob), source.feature_axis), blob, is_frames=True)


def _values(_: None, entry: Entry, source: SourceConfig) -> StoredArray:
    if callable(entry.held):
        return StoredArray(entry.held())
    data, dtype, shape = entry.held
    return StoredArray(np.frombuffer(data, dtype).reshape(shape))


def _no_features(_: File) -> None:
    raise NothingToCount("the cut has no features")


_AUDIO = Store(
    segments.open_recording,
    lambda file, entry, after, how: segments.read_audio(file, entry, after, how.past_end),
    holds_audio=True,
)
STORES = {
    "audio": _AUDIO,
    "wave_archive": replace(_AUDIO, places=lambda entry, _: [entry.path.rpartition(":")[0]]),
    "samples": replace(_AUDIO, open=lambda file: Recording(file.entry.held())),
    "values": Store(lambda _: None, array=_values),
    "npy": Store(File.blob, array=_npy),
    "dumped": Store(File.blob, array=_dumped),
    "safetensors": Store(
        lambda file: array_files.open_safetensors(file.blob()),
        array=lambda file, entry, source: file.choose(source.key and entry.key, source.columns),
    ),
    "array": Store(array_files.open_arrays, array=lambda file, entry, source: file.choose(entry.key, source.columns)),
    "kaldi_matrix": Store(
        File.blob, array=lambda blob, entry, _: StoredArray(kaldi_matrix.load_matrix(blob, entry.key), blob)
    ),
    "absent": Store(_no_features),
    "lhotse_audio": Store(
        lhotse_calls.CutLoader,
        lambda loader, entry, *_: loader.audio(entry.key),
        places=_places_of_cut,
        holds_audio=True,
    ),
    "lhotse_features": Store(
        lhotse_calls.CutLoader, lambda loader, entry, *_: loader.features(entry.key), places=_places_of_cut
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
        place = entry.store, entry.path, entry.member, entry.other_channels, entry.held
        if self._place != place:
            _close(self._opened)
            self._place = place
            self._opened = None
            if isinstance(entry.member, str) and not (self._archive and self._archive.path == entry.path):
                _close(self._archive)
                self._archive = OpenArchive(entry.path)
            self._file = File(entry, self._reading.source, self._archive)
        return self._file

    def _open(self, entry: Entry) -> Any:
        file = self._file_of(entry)
        if self._opened is None:
            try:
                self._opened = STORES[entry.store].open(file)
            except BadItem as failure:
                self._opened = failure
        if isinstance(self._opened, BadItem):
            raise self._opened.with_traceback(None)
        return self._opened

    def array(self, entry: Entry) -> StoredArray:
        """As it is stored, with every axis and frame."""
        opened = self._open(entry)
        load = STORES[entry.store].array
        assert load is not None
        return load(opened, entry, self._reading.source)

    def padding(self, entry: Entry, array: StoredArray) -> Padding | None:
        """From its row, or else from its file or the JSON beside that."""
        if entry.padding or array.is_frames:
            return entry.padding
        return find_padding(self._reading.source.columns, array.beside, self._file_of(entry).json.get)

    def _frames(self, entry: Entry) -> Iterator[Array]:
        source = self._reading.source
        array = self.array(entry)
        keep = partial(real_frames, self.padding(entry, array), source.columns)
        return array.blocks(source.feature_axis, keep)

    def read(self, entry: Entry, following: Entry | None) -> Signal:
        read = STORES[entry.store].read
        try:
            return read(self._open(entry), entry, following, self._reading) if read else self._frames(entry)
        except ConfigError as error:  # the reader names bad items, but not these
            raise ConfigError(printable(f"{redact(entry.id)}: {error}")) from None

    def audio_digest(self, entry: Entry) -> bytes:
        """Of whole recordings, each of which is hashed once for all its segments."""
        file = self._file_of(entry)
        if entry.store == "samples":
            audio = self._open(entry).audio
            blocks = (Blob(block.tobytes()).digest() for block in audio.blocks())
            return b"".join([str(audio.sample_rate).encode(), *blocks])
        if entry.held:
            return file.blob().digest()
        digests = []
        for number, place in enumerate(STORES[entry.store].places(entry, self._reading.source)):
            name = place if number else (entry.path, entry.member)
            if name not in self._digests:
                self._digests[name] = (fetch(place) if number else file.blob()).digest()
            digests.append(self._digests[name])
        return b"".join(digests)

    def item(
        self, entry: Entry, following: Entry | None, wanted: NeededLabels, position: int, place: str, progress: float
    ) -> Item:
        text = entry.text
        return Item(
            position,
            redact(entry.id),
            place,
            partial(self.read, entry, following),
            progress,
            text if isinstance(text, str) else None,
            len(text) if isinstance(text, str) else text,
            entry.group,
            entry.duration,
            entry.samples,
            entry.fields or ({} if wanted.fields else None),
            partial(self.audio_digest, entry) if STORES[entry.store].holds_audio else None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _close(self._opened)
        _close(self._archive)
        self._place = self._opened = self._archive = None
