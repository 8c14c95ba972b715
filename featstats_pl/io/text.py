"""Text files as people save them: gzip, byte-order marks, UTF-16, CRLF, blank lines."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, TextIO

from featstats_pl.base import limits
from featstats_pl.base.errors import FeatstatsError, Unreadable

FIRST_BLOCK_CHARACTERS = 2 << 20
BLOCK_CHARACTERS = 1 << 18  # small enough for the processor's cache
# Controls, bytes that were not UTF-8, and what breaks a line or turns its direction.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


@dataclass
class Share:
    """One process's blocks of a long file. All get block 0 too, to learn the header and where paths start."""

    index: int = 0
    count: int = 1
    block: int = 0  # the one being read


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Open a file or URL with universal newlines. Failures while reading become messages that name the file."""
    from featstats_pl.io.fetch import open_place  # opening a result needs only NumPy

    try:
        with open_place(path) as file:
            try:
                raw: Any = file
                if raw.peek(2)[:2] == b"\x1f\x8b":
                    raw = gzip.GzipFile(fileobj=raw)
                with io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape") as text:
                    yield text
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise FeatstatsError(f"{path}: the gzip data is truncated or damaged ({error}).") from None
    except Unreadable as error:
        raise FeatstatsError(f"{path}: {error}.") from None
    except UnicodeError as error:
        raise FeatstatsError(f"{path}: not readable as text ({error}). Save it as UTF-8.") from None


def _first_fault(text: str) -> int:
    """Where it holds a byte that was not UTF-8, which `open_text` lets through so that its line can be named."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return text.find("\0")


def is_text(text: str) -> bool:
    return _first_fault(text) < 0


def check_characters(text: str, path: str, line: int) -> None:
    if (offset := _first_fault(text)) >= 0:
        line += text.count("\n", 0, offset)
        raise FeatstatsError(f"{path}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.")


def raw_lines(path: str, share: Share | None = None, *, checked: bool = True) -> Iterator[tuple[int, str]]:
    """(number from 1, line without its ending)."""
    return chain.from_iterable(_blocks(path, share, checked))


def _blocks(path: str, share: Share | None, checked: bool) -> Iterator[Iterator[tuple[int, str]]]:
    share, number, block = share or Share(), 1, 0
    with open_text(path) as file:
        while text := file.read(BLOCK_CHARACTERS if block else FIRST_BLOCK_CHARACTERS):
            text += file.readline(limits.LINE_CHARACTERS + 1)
            if len(text) - text.rfind("\n", 0, -1) - 1 > limits.LINE_CHARACTERS:
                number += text.count("\n", 0, -1)
                raise FeatstatsError(f"{path}:{number}: the line is over {limits.LINE_CHARACTERS:,} characters long.")
            if block and block % share.count != share.index:
                number += text.count("\n")
            else:
                if checked:
                    check_characters(text, path, number)
                share.block, found = block, text.split("\n")
                if not found[-1]:
                    found.pop()
                if "\ufeff" in text or "\x1a" in text:
                    # Joined files keep their byte-order marks, and old Windows tools end a file with Ctrl-Z.
                    found = [line.strip("\ufeff\x1a") for line in found]
                yield enumerate(found, number)
                number += len(found)
            block += 1


def lines(
    path: str, share: Share | None = None, *, keep_blank: bool = False, checked: bool = True
) -> Iterator[tuple[int, str]]:
    """(number from 1, line without the white space around it). Unless `checked`, the caller asks `is_text`."""
    for number, line in raw_lines(path, share, checked=checked):
        if (line := line.strip()) or keep_blank:
            yield number, line


def printable(name: str) -> str:
    r"""Text that JSON and terminals can hold: "a\nb" with a real line break becomes those four characters."""
    return name if name.isprintable() else _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], name)
