"""What every source gives the pipeline."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from featstats_pl.audio.stream import Audio
from featstats_pl.base.arrays import Array, Int64
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.fetch import is_command

Signal = Audio | Iterator[Array]  # stored features come as blocks [frames, D]

TEXT_FIELDS = ("text", "transcript", "transcription", "sentence", "normalized_text")
SPEAKER_FIELDS = ("speaker", "speaker_id", "client_id")


@dataclass(frozen=True)
class NeededLabels:
    """Which labels the run needs. Finding them can cost time or memory."""

    text: bool = False
    text_length: bool = False
    field: str | None = None  # to group by
    fields: tuple[str, ...] = ()  # for training's batches
    other_fields: bool = False  # beside those, all that the manifest has

    @property
    def any_text(self) -> bool:
        return self.text or self.text_length

    def group_in(self, record: Mapping[str, Any]) -> str | None:
        if self.field is None:
            return None
        return _label(record, SPEAKER_FIELDS if self.field == "speaker" else (self.field,))

    def fields_in(self, record: Mapping[str, Any]) -> dict[str, Any] | None:
        """The wanted fields that the record has, as it has them. None if no field is wanted."""
        if not self.fields:
            return None
        found = {
            name: _label(record, SPEAKER_FIELDS) if name == "speaker" else record.get(name) for name in self.fields
        }
        found = {**record, **found} if self.other_fields else found
        return {name: value for name, value in found.items() if value is not None}


def _label(record: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    value = first_field(record, names)
    return value and unicodedata.normalize("NFC", value.strip())  # macOS spells an accent as a character of its own


def first_field(record: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    for name in names:
        if (value := record.get(name)) is not None:
            return str(value)
    return None


@dataclass(slots=True)
class Item:
    """One utterance. `open` must be called, and its blocks read, before the shard's next item is taken."""

    position: int  # in its shard
    id: str
    place: str
    open: Callable[[], Signal]
    progress: float  # how far through its shard, from 0 to 1
    text: str | None = None
    text_length: int | None = None
    group: str | None = None
    duration: float | None = None  # seconds, by the manifest. The filters prefer it to the audio's
    samples: int | None = None  # by the manifest
    fields: dict[str, Any] | None = None  # those of `NeededLabels.fields` that it has
    audio_digest: Callable[[], bytes] | None = None  # of the encoded bytes, which `open` then need not fetch again
    lies_outside: bool = False  # in a file that its shard's stamp does not cover


@dataclass(eq=False, kw_only=True)
class Shard(ABC):
    """The unit of dealing out and of resuming. Its boundaries never depend on the number of ranks."""

    name: str
    outline: str = ""  # what the listing knows of it, but for where it lies
    key: str = ""  # names it in saved progress: the outline, and the ids as they are spelled
    weight: float  # about its size in bytes
    count: int | None = None  # of items, where the listing gives it
    # Set by the plan:
    source: str = ""
    source_type: str = ""
    filters: Mapping[str, float] | None = None  # its source's own
    container: int = 0  # which manifest, folder or archive of the plan it comes from

    @abstractmethod
    def items(self, wanted: NeededLabels, positions: Collection[int] | None = None) -> Iterator[Item]:
        """All items, or those at `positions`. Raises `BadItem` if the shard itself is broken."""

    def stamp(self, positions: Collection[int] | None = None) -> str | None:
        """Of the files that hold those items, as `stamps.stamp_of` gives it."""
        return None

    def runs_commands(self) -> bool:
        return False

    def order(self, count: int) -> Int64:
        """[count]: each position's rank in its container's own order."""
        return np.arange(count)

    def durations(self) -> Array:
        """float32 [count]: seconds by the listing, and NaN where it has none."""
        return np.full(self.count or 0, np.nan, np.float32)

    def cluster_starts(self) -> Int64 | None:
        """The positions where a stretch begins that can be read alone at no extra cost. None: only the whole."""
        return None

    def seekable(self, starts: Int64) -> Array:
        """bool [clusters]: whether each item of the clusters that begin at `starts` can be reached alone."""
        return np.zeros(len(starts), bool)

    def stretches(self) -> list[tuple[range, float]]:
        """(positions, about their bytes) for stretches that cover a large shard and can each be read alone.

        They follow from the shard alone. There are none if it is small, can only be streamed, or is damaged.
        """
        return []


@dataclass(eq=False, kw_only=True)
class FileShard(Shard):
    """One archive, or one file of rows."""

    place: str
    source_config: SourceConfig
    listed_stamp: str | None = None

    def stamp(self, positions: Collection[int] | None = None) -> str | None:
        return self.listed_stamp

    def runs_commands(self) -> bool:
        return is_command(self.place)
