"""Cuts that only Lhotse can make: mixed, padded or transformed ones.

Lhotse does the arithmetic, and we open the audio for it. So files get our checks, and no name reaches its shell.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from featstats_pl.audio.recording import Recording
from featstats_pl.audio.stream import BLOCK_SAMPLES, Audio
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, FeatstatsError
from featstats_pl.base.imports import optional
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.fetch import Command
from featstats_pl.sources.entry import Entry, to_samples
from featstats_pl.sources.rows.json_records import Record
from featstats_pl.sources.stores.members import File
from featstats_pl.sources.stores.segments import as_float, open_recording
from featstats_pl.sources.stores.tensors import as_frames, in_blocks

_PURPOSE = "A cut that is mixed, padded or transformed"
_PLACE = re.compile(r'"(source|storage_path)": "(\\.|[^"\\])*"')


def objects_in(value: Any) -> Iterator[Record]:
    """Every mapping, at any depth, in the order written. One may be changed before the next is taken."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += reversed(value.values())
        elif isinstance(value, list):
            waiting += reversed(value)


def stripped(cut: Record, unused: str, visit: Callable[[Record], None]) -> str:
    """The cut as an entry's key, without its labels or the field `unused`. `visit` makes its paths absolute."""
    for part in objects_in(cut):
        for name in ("custom", unused):
            part.pop(name, None)
        if "supervisions" in part:
            part["supervisions"] = []
        visit(part)
    return json.dumps(cut)


def places_in(key: str, source: SourceConfig) -> Iterator[str]:
    """Every file that a `stripped` cut reads."""
    for part in objects_in(json.loads(key)):
        if "storage_path" in part:
            store = part["storage_path"]
            yield os.path.join(store, part["storage_key"]) if os.path.isdir(store) else store
        elif "source" in part:
            yield _place_of(part, source)


def without_places(key: str) -> str:
    return _PLACE.sub("", key)


def _place_of(audio_source: Record, source: SourceConfig) -> str:
    place: str = audio_source["source"]
    return Command(place, source, place) if audio_source["type"] == "command" else place


def _rate_of_files(recording: Record) -> int:
    """The rate before any resampling, at which Lhotse expects its files."""
    rates = (one.get("source_sampling_rate") for one in objects_in(recording.get("transforms")))
    return int(next(filter(None, rates), recording["sampling_rate"]))


@contextmanager
def _as_bad_item() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it raises many kinds, and adds lines to ours
        said = str(error).partition("\n")[0]
        if isinstance(error, FeatstatsError):
            raise type(error)(said) from None
        if isinstance(error, ImportError):
            raise FeatstatsError(f"Lhotse lacks a library that these cuts need: {said}") from None
        raise BadItem(f"Lhotse cannot load it ({type(error).__name__}: {said:.300})") from None


@contextmanager
def _reading_with(read_audio: Callable[..., Any]) -> Iterator[None]:
    """Lhotse's own context manager leaves the back end set after an error."""
    backends = optional("lhotse.audio.backend", _PURPOSE)
    theirs, ours = backends.get_current_audio_backend(), backends.AudioBackend()
    ours.read_audio = read_audio
    backends.set_current_audio_backend(ours)
    try:
        yield
    finally:
        backends.set_current_audio_backend(theirs)


class CutLoader:
    """For the cuts of one recording, which stays open."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._recording: Recording | None = None
        self._lhotse = optional("lhotse", _PURPOSE)

    def _open(self, place: str) -> Recording:
        if place != self._file.entry.path:
            return open_recording(File(Entry(place, place), self._file.source))
        self._recording = self._recording or open_recording(self._file)
        return self._recording

    def _samples(self, place: str, rate: int, offset: float, duration: float | None) -> Array:
        """float32 [channels, samples]."""
        recording = self._open(place)
        own_rate = recording.audio.sample_rate
        start = to_samples(offset, own_rate)
        audio = recording.segment(start, None if duration is None else start + to_samples(duration, own_rate), start)
        samples = np.ascontiguousarray(np.concatenate([as_float(block) for block in audio.blocks()]).T)
        # Opus may decode at another rate than its manifest gives.
        return samples if own_rate == rate else self._lhotse.augmentation.Resample(own_rate, rate)(samples)

    def audio(self, key: str) -> Audio:
        cut, files = json.loads(key), list[tuple[str, int]]()

        def read_audio(path_or_fd: str, offset: float = 0, duration: float | None = None, **_: Any) -> Any:
            place, rate = files[int(path_or_fd)]
            return self._samples(place, rate, offset, duration), rate

        with _as_bad_item():
            for recording in (part for part in objects_in(cut) if "sources" in part):
                for source in recording["sources"]:
                    place = _place_of(source, self._file.source)
                    source.update(type="file", source=str(len(files)))
                    files.append((place, _rate_of_files(recording)))
            with _reading_with(read_audio):
                loaded = self._lhotse.serialization.deserialize_item(cut)
                samples = np.ascontiguousarray(loaded.load_audio().T, np.float32)
        starts = range(0, len(samples), BLOCK_SAMPLES)
        return Audio(loaded.sampling_rate, len(samples), lambda: (samples[at : at + BLOCK_SAMPLES] for at in starts))

    def features(self, key: str) -> Iterator[Array]:
        with _as_bad_item():
            frames = np.asarray(self._lhotse.serialization.deserialize_item(json.loads(key)).load_features())
        return in_blocks(as_frames(frames))
