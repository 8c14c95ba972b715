"""One row of any container: where an utterance is, and its labels."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.text import Share, is_text, printable
from featstats_pl.sources.shard import NeededLabels

DEFAULT_KEY = "audio_z"


@dataclass(slots=True)
class Entry:
    """A pointer to one utterance. Times are in seconds. `packing` says which fields identify it."""

    id: str
    path: str  # absolute, or a URL, or a `Command`
    store: str = "audio"  # a row of `stores.opening.STORES`
    key: Any = None  # finds the utterance inside the file; the store says how
    start: float | None = None  # set for a segment, with `end` or `length` unless it runs to the end
    end: float | None = None
    length: float | None = None
    channels: list[int] | None = None
    text: str | int | None = None  # the listing keeps only the length, unless the text is wanted
    group: str | None = None
    duration: float | None = None
    samples: int | None = None
    size: int | None = None  # bytes
    member: str | tuple[int, int] | None = None  # where `path` is an archive: a name, or (offset, size) in bytes
    other_channels: list[str] | None = None  # where each channel has a file, and `path` is the first
    problem: str | None = None  # makes it a bad item
    fields: dict[str, Any] | None = None
    transcript: tuple[str, bool] | None = None  # (the file that holds `text`, whether a manifest names it)
    line: int = 0
    link_target: str | None = None  # where a folder holds a link to the file
    inode: int = 0  # with its device, where listing the file has shown it
    held: Any = None  # where the row holds the payload: what loads it, or an array's (bytes, type, shape)
    padding: tuple[str, str, Any, bool] | None = None  # as `stores.padding.Padding`, where the row has it
    is_guessed: bool = False  # only its columns' names say what its times mean, so the audio has to bear that out
    may_be_mixed_down: bool = False  # its channel may only say where a mono clip came from

    def set_text(self, text: str | None, path: str, line: int) -> None:
        """From a line of a file of transcripts that was read unchecked."""
        if text is None or is_text(text):
            self.text = text
        else:
            self.problem = f"its transcript, {path}:{line}, is not UTF-8 or UTF-16 text"


@dataclass(frozen=True)
class Request:
    """What a manifest reader needs beside its path."""

    source: SourceConfig
    wanted: NeededLabels
    stored: bool = False  # whether the config has no front end, and so asks for stored features
    ignore: str | None = None  # a folder that walks leave out
    passed_over: Counter[str] = field(default_factory=Counter)  # walks count here, by suffix, the files they leave
    share: Share = field(default_factory=Share)


class BadLine(FeatstatsError):
    """A manifest line that cannot be understood. `on_error: skip` does not pass over these."""

    def __init__(self, path: str, line: int, problem: str) -> None:
        super().__init__(printable(f"{path}:{line}: {problem}."))


def number(value: Any, name: str, path: str, line: int, *, lowest: float = 0.0) -> float:
    """A finite number, which may be written as text."""
    if type(value) is float and lowest <= value < 1e15:
        return value
    try:
        if not isinstance(value, bool) and lowest <= (parsed := float(value)) < 1e15:
            return parsed
    except (TypeError, ValueError, OverflowError):
        pass
    found = "is missing" if value is None else f"is {value!r:.60}"
    raise BadLine(path, line, f"{name} must be a number, {lowest:g} or more, with a point for decimals, but {found}")


def integer(value: Any, name: str, path: str, line: int) -> int:
    parsed = number(value, name, path, line)
    if parsed % 1:
        raise BadLine(path, line, f"{name} must be a whole number, but is {value!r:.60}")
    return int(parsed)


def string(value: Any, name: str, path: str, line: int) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BadLine(path, line, f"{name} must be text, but {'is missing' if value is None else f'is {value!r:.60}'}")
    return value


def to_samples(seconds: float, rate: float) -> int:
    """Rounded half up, as Kaldi and Lhotse do."""
    return math.floor(round(seconds * rate, 8) + 0.5)
