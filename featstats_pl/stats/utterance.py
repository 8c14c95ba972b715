"""What became of one utterance: it was counted, filtered or skipped."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from featstats_pl.audio.stream import AudioFacts


class Skip(NamedTuple):
    id: str
    place: str
    reason: str
    kind: Literal["empty", "damaged", "unreadable"]
    whole_shard: bool = False
    missing_path: str | None = None
    source: str = ""


@dataclass(slots=True)
class Utterance:
    """Follows an item's chunks, and says what became of it. If it was dropped, its chunks must not count."""

    position: int
    id: str
    place: str
    progress: float
    text: str | None
    has_text: bool
    group: str | None
    fields: dict[str, Any] | None
    listed_samples: int | None
    seconds: float = 0.0
    facts: AudioFacts = field(default_factory=AudioFacts)
    planned_length: float | None = None  # as `known_length`. None for one that training's plan knows to be bad
    filtered_by: str | None = None
    exclusion: str | None = None  # the `exclusion_match`, if that is the filter
    skip: Skip | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Loads several times as fast as a dataclass does, and a rank loads one for each utterance of its workers."""
        return Utterance, attrgetter(*self.__slots__)(self)
