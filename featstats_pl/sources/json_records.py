"""Records from a JSON array or from JSON Lines, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from featstats_pl import limits
from featstats_pl.sources.entry import BadLine
from featstats_pl.text import check_characters, lines, open_text

Record = dict[str, Any]
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_READ_CHARACTERS = 1 << 20


def _as_record(value: Any, path: str, line: int) -> Record:
    if not isinstance(value, dict):
        raise BadLine(path, line, f"expected a JSON object, but found {value!r:.60}")
    return value


def _json_lines(path: str) -> Iterator[tuple[int, Record]]:
    for line, text in lines(path):
        try:
            value = orjson.loads(text)
        except orjson.JSONDecodeError:
            try:
                value = json.loads(text)  # Python writes NaN, which orjson refuses
            except (ValueError, RecursionError) as error:
                raise BadLine(path, line, f"not valid JSON: {getattr(error, 'msg', 'too deep or too long')}") from None
        yield line, _as_record(value, path, line)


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
                if at_end or len(text) - start > limits.LINE_CHARACTERS:
                    problem = (
                        "the array is cut off" if start == len(text) else getattr(error, "msg", "too deep or too long")
                    )
                    line += text.count("\n", start, getattr(error, "pos", start))
                    raise BadLine(path, line, f"not valid JSON: {problem}") from None
                more = file.read(_READ_CHARACTERS)
                text, position, at_end = text[start:] + more, 0, not more
                check_characters(text, path, line)
                continue
            yield line, _as_record(value, path, line)
            line += text.count("\n", start, position)


def records(path: str) -> Iterator[tuple[int, Record]]:
    """(line where it starts, record)."""
    with open_text(path) as file:
        head = file.read(4096).lstrip()
    indented = head.startswith("[") or re.match(r"\{[ \t]*\n", head)
    return _spread_over_lines(path) if indented else _json_lines(path)
