"""Records from a JSON array or from JSON Lines, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import orjson

from featstats_pl.base import limits
from featstats_pl.io.text import Share, check_characters, open_text, raw_lines
from featstats_pl.sources.entry import BadLine

Record = dict[str, Any]
_Row = TypeVar("_Row")
_BLOCK_ROWS = 1024
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_READ_CHARACTERS = 1 << 20
_LONGEST_WORD = 16  # such as -Infinity, or an escaped character


def shared_out(rows: Iterator[_Row], share: Share) -> Iterator[_Row]:
    """One process's blocks of rows, from a container that each has to parse from its start."""
    for number, row in enumerate(rows):
        block = number // _BLOCK_ROWS
        if not block or block % share.count == share.index:
            share.block = block
            yield row


def _as_record(value: Any, path: str, line: int) -> Record:
    if not isinstance(value, dict):
        raise BadLine(path, line, f"expected a JSON object, but found {value!r:.60}")
    return value


def _json_lines(path: str, share: Share) -> Iterator[tuple[int, Record]]:
    for line, text in raw_lines(path, share):
        try:
            value = orjson.loads(text)
        except orjson.JSONDecodeError:
            if not (text := text.strip()):
                continue
            try:
                value = json.loads(text)  # Python writes NaN, which orjson refuses
            except (ValueError, RecursionError) as error:
                raise BadLine(path, line, f"not valid JSON: {getattr(error, 'msg', 'too deep or too long')}") from None
        yield line, value if type(value) is dict else _as_record(value, path, line)


def _is_final(error: Exception, text: str) -> bool:
    """Whether more text could not mend it."""
    if not isinstance(error, json.JSONDecodeError):
        return True
    return error.pos < len(text) - _LONGEST_WORD and not error.msg.startswith("Unterminated string")


def _spread_over_lines(path: str) -> Iterator[tuple[int, Record]]:
    """An array, or indented objects one after another."""
    decoder, text, position, line, in_array, at_end = json.JSONDecoder(), "", 0, 1, False, False
    with open_text(path) as file:
        while True:
            start = _BETWEEN.match(text, position).end()  # type: ignore[union-attr]
            line, position = line + text.count("\n", position, start), start
            if text[start : start + 1] == ("]" if in_array else "["):
                in_array, position = not in_array, start + 1
                continue
            try:
                value, position = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                if at_end and start == len(text) and not in_array:
                    return
                if at_end or _is_final(error, text):
                    problem = (
                        "the array is cut off" if start == len(text) else getattr(error, "msg", "too deep or too long")
                    )
                    line += text.count("\n", start, getattr(error, "pos", start))
                    raise BadLine(path, line, f"not valid JSON: {problem}") from None
                if (held := len(text) - start) > limits.LINE_CHARACTERS:
                    raise BadLine(
                        path, line, f"the record is over {limits.LINE_CHARACTERS:,} characters long"
                    ) from None
                # A record that outgrows one read gets all it may have, so that it is parsed only once more.
                more = file.read(limits.LINE_CHARACTERS + 1 - held if held > _READ_CHARACTERS else _READ_CHARACTERS)
                text, position, at_end = text[start:] + more, 0, not more
                check_characters(text, path, line)
                continue
            yield line, _as_record(value, path, line)
            line += text.count("\n", start, position)


def _head(path: str) -> str:
    with open_text(path) as file:
        return file.read(1 << 16).lstrip()


def is_empty(path: str) -> bool:
    return "".join(_head(path).split()) in ("", "[]", "{}")


def is_json(path: str) -> bool:
    return bool(re.match(r'(\[\s*)?\{\s*"', _head(path)))


def records(path: str, share: Share | None = None) -> Iterator[tuple[int, Record]]:
    """(line where it starts, record)."""
    head, share = _head(path), share or Share()
    if not head.startswith("[") and not re.match(r"\{[ \t]*\n", head):
        return _json_lines(path, share)
    return shared_out(_spread_over_lines(path), share)
