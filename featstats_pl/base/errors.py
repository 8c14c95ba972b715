"""Expected failures. Each prints as one message: what, where and what to do."""

import difflib
from collections.abc import Iterable
from typing import Any

from featstats_pl.base.redaction.secrets import redact_message


class FeatstatsError(Exception):
    """Bad data, a failed check, or another failure that a message explains.

    Example:
        >>> from featstats_pl import FeatstatsError, Result
        >>> try:
        ...     Result.load("nowhere")
        ... except FeatstatsError as error:
        ...     print(error)
        nowhere holds no stats.json. Run `featstats fit` first.
    """

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact_message(message))


class ConfigError(FeatstatsError):
    """Bad usage or config."""

    exit_status = 2


class FailedCheck(FeatstatsError):
    """A command did its work, and the answer is no. `--json` prints what it `found` beside the message."""

    def __init__(self, message: str, found: dict[str, Any]) -> None:
        super().__init__(message)
        self.found = found


class BadItem(FeatstatsError):
    """A damaged utterance or shard, which `on_error: skip` may pass over. The reader adds its name."""


class Unreadable(BadItem):
    """An utterance or shard that could not be fetched, and may be there on the next run."""

    def __init__(self, reason: str, missing_path: str | None = None) -> None:
        super().__init__(reason)
        self.missing_path = missing_path

    @classmethod
    def from_os_error(cls, error: OSError, path: str) -> "Unreadable":
        return cls(f"cannot be read: {error.strerror or error}", path if isinstance(error, FileNotFoundError) else None)


class NothingToCount(BadItem):
    """An utterance without a frame. It is listed as skipped, and never stops a run."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely one, or else all of them."""
    names = list(known)
    likely = difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean '{likely[0]}'?" if likely else f"Choose from: {', '.join(names)}."


def first_few(names: Iterable[object], most: int = 5) -> str:
    """'a, b, c and 7 more'."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
