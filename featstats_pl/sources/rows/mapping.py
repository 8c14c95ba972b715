"""A row of any container, as an entry: its payload, its span and its labels."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import orjson

from featstats_pl.base.errors import first_few
from featstats_pl.sources.addresses import ARRAY_SUFFIXES, array_entry, audio_entry, is_address, needs_no_front_end
from featstats_pl.sources.entry import BadLine, Entry, Request, integer, number, string
from featstats_pl.sources.paths import AUDIO_SUFFIXES
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.rows.json_records import Record
from featstats_pl.sources.rows.roles import ABSENT, Dialect, Roles, find_roles
from featstats_pl.sources.shard import first_field
from featstats_pl.sources.stores.padding import find_padding
from featstats_pl.sources.stores.segments import ROUNDED, SAMPLES, TRUNCATED

_PLACEHOLDER = re.compile(r"(\$[\w.]+|\$?\{\w+\})/+")  # SpeechBrain's $data_root/ and {data_root}/
_COMMA_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_NUMBERS = re.compile(r"\[[-+.,\d\s\[\]eE]*\]|[-\d][-+.\deE]*\s[-+.\d\seE]+")
_CHANNELS = {"A": 0, "B": 1, "L": 0, "R": 1, "LEFT": 0, "RIGHT": 1}
_COMMON_SUFFIXES = (".wav", ".flac", ".mp3")


def _numbers_in(cell: Any) -> Any:
    """Text such as `1 2 3` or `[1, 2, 3]` as a list, and any other cell as it is."""
    if isinstance(cell, str) and _NUMBERS.fullmatch(cell):
        with suppress(ValueError):
            return orjson.loads(cell if cell[0] == "[" else f"[{','.join(cell.split())}]")
    return None if isinstance(cell, str) and not cell else cell


class RowMapping:
    """For the rows of one file. `delimiter` is that of a file whose cells are all text."""

    def __init__(self, path: str, request: Request, dialect: Dialect, delimiter: str | None = None) -> None:
        self.path = path
        self.request = request
        self.dialect = dialect
        self.delimiter = delimiter
        self.resolve = Resolver(path, request.source, dialect.subfolders)
        self.roles = lru_cache(maxsize=256)(partial(find_roles, path=path, request=request, dialect=dialect))
        columns = request.source.columns
        self.names_span = bool(columns and columns.offset)
        self._names_channel = bool(columns and columns.channel)
        self._wants_text = request.wanted.any_text
        self._suffix = ""  # that the last name without one needed

    def entries(self, rows: Iterable[tuple[int, Record]]) -> Iterator[Entry]:
        """Of (line, row). The first row must have every column that the source names."""
        names = None
        roles = None
        for line, row in rows:
            if row.keys() != names or roles is None:
                names = row.keys()
                roles = self.roles(tuple(row), roles is None)
            yield self.described(self.pointer(line, row, roles), row, roles)

    def _address(self, written: str, line: int) -> str:
        if written[0] in "${" and (placeholder := _PLACEHOLDER.match(written)):
            written = written[placeholder.end() :]
            if not self.resolve.root and not self.resolve.exists(written):
                raise BadLine(self.path, line, f"set the source's root to the folder that {placeholder[1]} stands for")
        if is_address(written) or self.resolve.exists(written):
            return written
        usual = ARRAY_SUFFIXES if self.request.stored else (*_COMMON_SUFFIXES, *AUDIO_SUFFIXES, ".WAV")
        present = (one for one in (self._suffix, *usual) if one and self.resolve.exists(written + one))
        self._suffix = next(present, self._suffix)
        return written + self._suffix

    def _values(self, values: list[Any], line: int) -> Entry:
        """An array that the row itself holds. The listing keeps it, so ids take as few bytes as they can."""
        try:
            array = np.array(values)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "fi":
            raise BadLine(self.path, line, "its list must hold numbers, in rows of one length")
        if not array.size or (array.dtype.kind == "i" and abs(array).max() < 1 << 15):
            array = array.astype(np.int16)
        held = array.tobytes(), array.dtype.str, array.shape
        return Entry(str(line), self.resolve.own_place, "values", line, held=held, line=line)

    def pointer(self, line: int, row: Record, roles: Roles) -> Entry:
        """An entry that says no more than where the row's audio or array is."""
        written: Any = row.get(roles.audio)
        stored = self.request.stored
        is_audio = type(written) is str and written.endswith(_COMMON_SUFFIXES) and not stored
        # Nearly always, and long manifests wait for this.
        if is_audio and written[0] not in "${" and ":" not in written and "\0" not in written:
            entry = Entry(written, self.resolve.file(written, line))
            entry.line = line
            return entry
        if roles.audio == ABSENT:
            lists = (cell for cell in row.values() if type(cell) is list and cell and type(cell[0]) is dict)
            names = first_few(next(lists, [row])[0], 30)
            raise BadLine(self.path, line, f"set columns: {{audio: NAME}} to one of: {names}")
        if stored and isinstance(values := _numbers_in(written), list):
            return self._values(values, line)
        if written and isinstance(written, list):
            if not isinstance(written[0], str):
                raise needs_no_front_end(self.path)
            files = [self._address(string(one, roles.audio, self.path, line), line) for one in written]
            return audio_entry(written[0], files, self.resolve, line)
        address = self._address(string(written or None, f"the audio's path ({roles.audio})", self.path, line), line)
        if not self.dialect.runs_commands and not is_address(address):
            return Entry(str(written), self.resolve.file(address, line), "array" if stored else "audio", line=line)
        if not stored and address.lower().endswith(ARRAY_SUFFIXES):
            raise needs_no_front_end(self.path)
        return (array_entry if stored else audio_entry)(str(written), address, self.resolve, line)

    def _seconds(self, value: Any, name: str, line: int, lowest: float = 0) -> float:
        if self.delimiter and "," in (value or ""):
            if self.delimiter != ";" and _COMMA_OR_THOUSANDS.fullmatch(value):
                raise BadLine(self.path, line, f"the comma in {name} {value} could mark decimals or thousands")
            value = value.replace(",", ".") if "." not in value else value
        return number(value, name, self.path, line, lowest=lowest)

    def _set_channel(self, entry: Entry, cell: Any, name: str) -> None:
        channel = _CHANNELS.get(str(cell).upper(), cell)
        is_note = self.dialect.has_notes and not self._names_channel
        if is_note and not str(channel).isdigit():
            return
        name = f"{name}, which counts from 0 unless columns sets channel: none,"
        entry.channels = [integer(one, name, self.path, entry.line) for one in np.ravel(channel).tolist()]
        entry.may_be_mixed_down = is_note

    def _set_span(self, entry: Entry, start: Any, end: Any, roles: Roles) -> None:
        line = entry.line
        columns = self.request.source.columns
        is_speechbrain = (roles.id, roles.end) == ("ID" if self.delimiter else "id", "stop") and not entry.held
        if is_speechbrain and not (columns and columns.end):
            # SpeechBrain counts samples, and takes a stop at the start for the file's end.
            entry.key = SAMPLES
            entry.start = integer(start or 0, "start, in samples,", self.path, line)
            stop = integer(end or entry.start, "stop, in samples,", self.path, line)
            entry.end = None if stop == entry.start else stop
        else:
            is_nemo = self.dialect.duration == "span" and roles.offset == "offset"
            entry.key = TRUNCATED if (roles.id, roles.audio) == ("key", "wav") else None  # as WeNet does
            entry.is_guessed = not is_nemo and not self.names_span
            entry.start = 0.0 if roles.offset == ABSENT else self._seconds(start, roles.offset, line)
            if end is None or (is_nemo and entry.duration and not (columns and columns.end)):
                entry.length = entry.duration or None
            elif (last := self._seconds(end, roles.end, line, lowest=-1)) != -1:
                entry.end = last
                entry.duration = round(last - entry.start, 9)
        if entry.end is not None and entry.end < entry.start:
            raise BadLine(self.path, line, f"the segment ends ({end}) before it starts ({start})")

    def _set_padding(self, entry: Entry, row: Record, roles: Roles) -> None:
        entry.padding = find_padding(self.request.source.columns, lambda name: _numbers_in(row.get(name)))
        for column in (roles.offset, roles.end, roles.channel):
            if row.get(column) not in (None, "") and not entry.held:  # a row's own array is already cut
                problem = f"{column} cannot apply to stored features. To read whole arrays, set it to none in columns"
                raise BadLine(self.path, entry.line, problem)

    def _set_labels(self, entry: Entry, row: Record, roles: Roles) -> None:
        labels = {name: row.get(column) for name, column in roles.labels.items() if row.get(column) != ""}
        labels["speaker"] = first_field(row, roles.speaker) or None
        entry.group = self.request.wanted.group_in(labels)
        entry.fields = self.request.wanted.fields_in(labels)

    def described(self, entry: Entry, row: Record, roles: Roles) -> Entry:
        """Gives the entry all that the row says of it."""
        name = row.get(roles.id)
        has_id = name is not None and name != ""
        if has_id:
            entry.id = str(name).strip()
        if self._wants_text:
            entry.text = first_field(row, roles.text)
        if roles.labels:
            self._set_labels(entry, row, roles)
        duration = row.get(roles.duration)
        if type(duration) is float and 0 <= duration < 1e15:
            entry.duration = duration
        elif duration is not None and duration != "":
            entry.duration = self._seconds(duration, roles.duration, entry.line)
        if self.request.stored:
            self._set_padding(entry, row, roles)
            return entry
        if self.dialect.duration == "span":
            entry.duration = entry.duration or None  # 0 is all of it
        if roles.channel != ABSENT and row.get(roles.channel) not in (None, ""):
            self._set_channel(entry, row[roles.channel], roles.channel)
        start = row.get(roles.offset)
        end = row.get(roles.end)
        if (start is not None and start != "") or (end is not None and end != ""):
            self._set_span(entry, None if start == "" else start, None if end == "" else end, roles)
            if not has_id and not entry.held:
                entry.id = f"{entry.id}@{entry.start}"
        elif self.dialect.duration == "span" and duration is not None:
            entry.start = 0.0
            entry.length = entry.duration
            entry.key = ROUNDED
        else:
            entry.is_guessed = self.dialect.duration == "checked" and not self.names_span
        return entry
