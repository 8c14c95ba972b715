"""Rows from JSON in which they are nested: under a key, by their ids, or as the segments of a recording."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

import ijson

from featstats_pl.base.errors import ConfigError, FeatstatsError, first_few
from featstats_pl.io.text import open_text, printable
from featstats_pl.sources.addresses import is_address
from featstats_pl.sources.entry import Request
from featstats_pl.sources.rows.json_records import Record, records, shared_out
from featstats_pl.sources.rows.roles import AUDIO_COLUMNS, USUAL_NAMES, Dialect, column_name, has_times, payload_names

_NOT_ROWS = ("sources", "tracks", "files")  # lists inside one record of Lhotse or CAIMAN
_ALSO_OF_A_CORPUS = ("path", "source", "features")  # names of a payload that may also describe all the rows
_EVENTS_LOOKED_AT = 200_000  # enough to pass a list of labels, and quick in a file of gigabytes
_SPAN_OBJECTS = ("segment", "span", "interval")
_NESTING = {dict, list}
_SEGMENT_LISTS = ("segments", "utterances")
_OF_THE_RECORDING = (*_SEGMENT_LISTS, *USUAL_NAMES["id"], *USUAL_NAMES["text"], "duration", "subsets")
_HELD_OUT = re.compile("dev|test|valid|eval", re.IGNORECASE)


@contextmanager
def _as_utf8(path: str) -> Iterator[Any]:
    with open_text(path) as file:
        try:
            yield SimpleNamespace(read=lambda size: file.read(size).encode(errors="surrogateescape"))
        except ijson.JSONError as error:
            raise FeatstatsError(printable(f"{path}: not valid JSON: {str(error).splitlines()[0]}.")) from None


def _lists_of_rows(path: str, request: Request, most_events: int | None = None) -> list[str]:
    """The keys of the file's first object that hold a list of rows. None if that object is a row itself."""
    payloads = payload_names(request)
    found = []
    key = ""
    item = None  # the prefix of that key's elements, until one shows itself a row
    with _as_utf8(path) as file:
        for prefix, event, value in islice(ijson.parse(file), most_events):
            if not prefix and event == "map_key":
                key = value
                item = None if key in _NOT_ROWS else f"{key}.item"
            elif not prefix and event != "start_map":
                break
            elif prefix == item and event == "map_key" and column_name(value) in payloads:
                found.append(key)
                item = None
            elif event == "string" and ".item" not in prefix and column_name(key) in payloads:
                describes_all = column_name(key) in _ALSO_OF_A_CORPUS and not is_address(value)
                if not describes_all:
                    return []
    return found


def has_list_of_rows(path: str, request: Request) -> bool:
    with suppress(FeatstatsError):  # `records` names the line, and takes the NaN that Python writes
        return bool(_lists_of_rows(path, request, _EVENTS_LOOKED_AT))
    return False


def _under_keys(path: str, request: Request) -> Iterator[Any]:
    keys = _lists_of_rows(path, request)
    if not keys:
        raise FeatstatsError(f"{path} names a file of its own beside a list of rows. Set the source's column.")
    chosen = [key for key in keys if key in (request.source.subsets or ())]
    if len(keys) > 1 and not chosen:
        raise ConfigError(
            printable(f"{path} has several lists. Set the source's subsets to some of: {first_few(keys)}.")
        )
    for key in chosen or keys:
        with _as_utf8(path) as file:
            for record in ijson.items(file, f"{key}.item", use_float=True, multiple_values=True):
                if type(record) is not dict:
                    raise FeatstatsError(printable(f"{path}: {key} must hold objects, but holds {record!r:.60}."))
                yield record


def _is_chosen(segment: Record, request: Request, path: str) -> bool:
    """GigaSpeech and WenetSpeech keep every subset in one file, and mark each segment with its own."""
    subsets = [str(name).strip("{}") for name in segment.get("subsets") or ()]
    asked = request.source.subsets
    if asked and "subsets" in segment:
        return any(name.strip("{}") in subsets for name in asked)
    for name in filter(_HELD_OUT.match, subsets):
        raise ConfigError(printable(f"{path} holds segments of {name}. Set the source's subsets to those to count."))
    return True


def _segments(recording: Record, request: Request, path: str) -> list[Record]:
    """A row for each of its segments, if it has a list of them with times, and has no times of its own."""
    key = next((key for key in _SEGMENT_LISTS if type(recording.get(key)) is list), None)
    columns = request.source.columns
    if key is None or (columns and (columns.offset or "").lower() == "none") or has_times(recording, request):
        return [recording]
    shapes = {tuple(segment) if type(segment) is dict else () for segment in recording[key]}
    if not all(has_times(names, request) for names in shapes):
        return [recording]
    shared = {name: value for name, value in recording.items() if column_name(name) not in _OF_THE_RECORDING}
    return [shared | segment for segment in recording[key] if _is_chosen(segment, request, path)]


def _flattened(row: Record, payloads: tuple[str, ...]) -> Record:
    """Where the audio's or the segment's cell is an object, such as {path, start, end}, its fields become columns."""
    for column, cell in row.items():
        if type(cell) is dict and column_name(column) in payloads:
            inner = next((name for name in AUDIO_COLUMNS if name in cell), None)
            others = {name: value for name, value in cell.items() if name not in AUDIO_COLUMNS and value is not None}
            row = row | others | {column: cell[inner]} if inner else row
        elif type(cell) is dict and column_name(column) in _SPAN_OBJECTS:
            row = cell | row
    return row


def json_records(path: str, request: Request) -> Iterator[tuple[int, Record]]:
    """(its line, or its number where the records lie under a key; the record)."""
    if has_list_of_rows(path, request):
        return shared_out(enumerate(_under_keys(path, request), 1), request.share)
    return records(path, request.share)


def unnested(
    found: Iterable[tuple[int, Record]], path: str, request: Request, dialect: Dialect
) -> Iterator[tuple[int, Record]]:
    payloads = payload_names(request)
    for line, record in found:
        if _NESTING.isdisjoint(map(type, record.values())) and "_skipme" not in record:  # nearly always
            yield line, record
            continue
        rows = [record]
        if all(type(value) is dict and name not in payloads for name, value in record.items()):  # SpeechBrain's
            rows = [{"id": name, **value} for name, value in record.items()]
        rows = [_flattened(row, payloads) for row in rows]
        if not dialect.has_notes:
            rows = [segment for row in rows for segment in _segments(row, request, path)]
        yield from ((line, row) for row in rows if not row.get("_skipme"))  # NeMo's mark
