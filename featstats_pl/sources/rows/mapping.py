"""The `table` source: one utterance a row, in CSV, TSV, `a|b` lists or JSON."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from featstats_pl.base.errors import ConfigError, FeatstatsError, first_few
from featstats_pl.io.text import printable
from featstats_pl.sources.addresses import ARRAY_SUFFIXES, array_entry, audio_entry, is_address, needs_no_front_end
from featstats_pl.sources.entry import BadLine, Entry, Request, integer, number, string
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.rows.delimited import AUDIO_COLUMNS, TableLayout, column_name, find_layout, rows
from featstats_pl.sources.rows.json_records import Record, is_json, records
from featstats_pl.sources.shard import SPEAKER_FIELDS, TEXT_FIELDS
from featstats_pl.sources.stores.segments import SAMPLES, TRUNCATED

USUAL_NAMES = {
    "audio": AUDIO_COLUMNS,
    "id": ("id", "key", "utt_id", "uttid", "utterance_id"),
    "text": (*TEXT_FIELDS, "txt", "wrd", "words", "tgt_text", "target"),
    "duration": ("duration",),
    "offset": ("offset", "start", "begin"),
    "end": ("end", "stop"),
    "channel": ("channel",),
    "speaker": (*SPEAKER_FIELDS, "spk_id", "spk"),
}
_SPANS = ("offset", "end", "channel")  # the roles that choose samples
_IN_SECONDS = re.compile(r"(_?time|_s|_secs?|_seconds|_?[(\[](s|secs?|seconds)[)\]])+$")
_IN_OTHER_UNITS = r"(_?time)?_?[(\[]?(ms|msec|samples?|frames?)[)\]]?"
# Such a column may choose samples, or may say where a clip that is already cut came from.
_LIKE_A_SPAN = re.compile(
    rf"((seg|segment|utt|utterance|clip|audio|speech)_?)?(offset|onset|start|begin|end|stop)({_IN_OTHER_UNITS})?|segments"
)
_LIKE_A_LENGTH = re.compile(rf"(length|len|dur|duration)({_IN_OTHER_UNITS})?")
_NAME_THE_SPAN = (
    "Name the segment's columns of seconds, as in columns: {offset: A, end: B}, or set columns: {offset: none} to read "
    "whole files."
)
_PLACEHOLDER = re.compile(r"(\$[\w.]+|\$?\{\w+\})/+")  # SpeechBrain's $data_root/ and {data_root}/
_COMMA_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_SUBFOLDERS = ("clips", "wavs")  # of Common Voice and LJ Speech


def _roles(names: Sequence[str], request: Request, path: str, *, strict: bool) -> dict[str, str]:
    """The column for each role that has one. Where `strict`, each that `columns` names must be there."""
    given = request.source.columns.model_dump(exclude_none=True) if request.source.columns else {}
    spelled = {column_name(name): name for name in reversed(names)}
    usual = {_IN_SECONDS.sub("", name): column for name, column in spelled.items()} | spelled
    roles = {}
    for role, candidates in USUAL_NAMES.items():
        if (name := given.get(role)) is None:
            column = next((usual[name] for name in candidates if name in usual), None)
        elif name in names or column_name(name) in spelled:
            column = name if name in names else spelled[column_name(name)]
        elif name.isdigit() and 0 < int(name) <= len(names):
            column = names[int(name) - 1]
        elif name.lower() == "none" or not strict:
            column = None
        else:
            raise ConfigError(printable(f"{path} has no column '{name}'. It has: {first_few(names, 30)}."))
        if column is not None:
            if names.count(column) > 1:
                raise FeatstatsError(printable(f"{path} has two columns named '{column}'. Rename one."))
            roles[role] = column
    if "offset" not in given:
        _refuse_unread_spans(names, roles, path)
    return roles


def _refuse_unread_spans(names: Sequence[str], roles: dict[str, str], path: str) -> None:
    plain = {name: _IN_SECONDS.sub("", column_name(name)) for name in names if name not in roles.values()}
    if "offset" in roles and roles.keys() & {"end", "duration"} and "onset" not in plain.values():
        return
    for name, spelled in plain.items():
        if _LIKE_A_SPAN.fullmatch(spelled) or ("offset" in roles and _LIKE_A_LENGTH.fullmatch(spelled)):
            problem = "is not in seconds" if re.search(f"{_IN_OTHER_UNITS}$", spelled) else "may choose part of a file"
            raise FeatstatsError(printable(f"{path}: the column {name} {problem}. {_NAME_THE_SPAN}"))


def _refuse_unnamed_spans(layout: TableLayout, path: str) -> None:
    """Two neighbouring columns of numbers, some with decimals, of which the first is always the smaller."""
    for at in range(len(layout.examples[0]) - 1):
        pairs = [row[at : at + 2] for row in layout.examples if len(row) > at + 1]
        cells = [cell for pair in pairs for cell in pair]
        numeric = all(re.fullmatch(r"\d+(\.\d*)?", cell) for cell in cells) and "." in "".join(cells)
        if numeric and all(float(start) < float(end) for start, end in pairs):
            raise FeatstatsError(f"{path}: columns {at + 1} and {at + 2} may be a start and an end. {_NAME_THE_SPAN}")


def _names_by_content(layout: TableLayout) -> list[str]:
    """For a list without a header: the file, then its text and perhaps a speaker's number, in either order."""
    width = len(layout.examples[0])
    columns = [[row[at] for row in layout.examples if len(row) > at] for at in range(width)]
    names = [f"column {at + 1}" for at in range(width)]
    names[audio := next((at for at in range(width) if is_address(columns[at][0])), 0)] = "audio"
    others = [at for at in range(width) if at != audio]
    texts = [at for at in others if not all(re.fullmatch(r"[\d.,]*", cell) for cell in columns[at])]
    speakers = [at for at in others if width > 2 and all(map(str.isdigit, columns[at]))]
    if texts:
        sentences = [at for at in texts if any(" " in cell for cell in columns[at])]
        names[(sentences or texts)[-1]] = "text"
    if texts and len(speakers) == 1:
        names[speakers[0]] = "speaker"
    return names


def _delimited(path: str, layout: TableLayout, request: Request) -> Iterator[tuple[int, Record, dict[str, str]]]:
    if not layout.header and not (request.source.columns and request.source.columns.offset):
        _refuse_unnamed_spans(layout, path)
    names = layout.header or _names_by_content(layout)
    roles, width = _roles(names, request, path, strict=True), len(names)
    fewest = 1 + max((names.index(roles[role]) for role in ("audio", *_SPANS) if role in roles), default=0)
    for line, cells in rows(path, layout, request.share):
        if len(cells) > width and not layout.header and names[-1] == "text":
            cells[width - 1 :] = [layout.delimiter.join(cells[width - 1 :])]
        if len(cells) < fewest or any(cells[width:]):
            raise BadLine(path, line, f"the row has {len(cells)} cells, and the table has {width} columns")
        yield line, dict(zip(names, cells, strict=False)), roles


def _json(path: str, request: Request) -> Iterator[tuple[int, Record, dict[str, str]]]:
    roles_of = lru_cache(maxsize=256)(lambda names, strict: _roles(names, request, path, strict=strict))
    first = True
    for line, record in records(path, request.share):
        by_id = record and all(type(value) is dict for value in record.values())  # as SpeechBrain writes it
        for row in ({"id": name, **value} for name, value in record.items()) if by_id else [record]:
            if row.get("_skipme"):  # NeMo's mark
                continue
            if type(audio := row.get("wav")) is dict and audio.keys() == {"file", "start", "stop"}:  # SpeechBrain's
                row = {**row, "wav": audio["file"], "start": audio["start"], "stop": audio["stop"]}
            yield line, row, roles_of(tuple(row), first)
            first = False


class _Table:
    def __init__(self, path: str, request: Request, delimiter: str | None) -> None:
        self.path, self.request, self.delimiter = path, request, delimiter
        self.resolve = Resolver(path, request.source, _SUBFOLDERS)
        self._suffix = ""  # that the last name without one needed

    def _address(self, written: str, line: int) -> str:
        if written[0] in "${" and (placeholder := _PLACEHOLDER.match(written)):
            written = written[placeholder.end() :]
            if not self.resolve.root and not self.resolve.exists(written):
                raise BadLine(self.path, line, f"set the source's root to the folder that {placeholder[1]} stands for")
        if is_address(written) or self.resolve.exists(written):
            return written
        suffixes = (self._suffix, *(ARRAY_SUFFIXES if self.request.stored else (".wav", ".flac", ".mp3")))
        self._suffix = next((one for one in suffixes if one and self.resolve.exists(written + one)), self._suffix)
        return written + self._suffix

    def _pointer(self, name: str | None, written: Any, line: int) -> Entry:
        if isinstance(written, dict):  # as datasets writes a column of audio
            written = written.get("path") if written.keys() <= {"path", "bytes"} else written
        if written and isinstance(written, list) and not self.request.stored:
            files = [self._address(string(one, "the audio", self.path, line), line) for one in written]
            return audio_entry(name or written[0], files, self.resolve, line)
        written = string(written, "the audio's path", self.path, line)
        address = self._address(written, line)
        if not self.request.stored and address.lower().endswith(ARRAY_SUFFIXES):
            raise needs_no_front_end(self.path)
        return (array_entry if self.request.stored else audio_entry)(name or written, address, self.resolve, line)

    def _seconds(self, value: Any, name: str, line: int, lowest: float = 0) -> float:
        if self.delimiter and "," in value:
            if self.delimiter != ";" and _COMMA_OR_THOUSANDS.fullmatch(value):
                raise BadLine(self.path, line, f"the comma in {name} {value} could mark decimals or thousands")
            value = value.replace(",", ".") if "." not in value else value
        return number(value, name, self.path, line, lowest=lowest)

    def _set_span(self, entry: Entry, cells: Record, roles: dict[str, str]) -> None:
        line, start, end = entry.line, cells.get("offset"), cells.get("end")
        if "channel" in cells:
            channel = {"A": 0, "B": 1}.get(str(cells["channel"]), cells["channel"])
            entry.channels = [integer(channel, f"{roles['channel']}, which counts from 0,", self.path, line)]
        if start is None and end is None:
            return
        columns = self.request.source.columns
        speechbrain = (roles.get("id"), roles.get("end")) == ("ID" if self.delimiter else "id", "stop")
        if speechbrain and not (columns and columns.end):
            # SpeechBrain counts samples, and takes a stop at the start for the file's end.
            entry.key, entry.start = SAMPLES, integer(start or 0, "start, in samples,", self.path, line)
            stop = integer(end or entry.start, "stop, in samples,", self.path, line)
            entry.end = None if stop == entry.start else stop
        else:
            entry.key = TRUNCATED if (roles.get("id"), roles["audio"]) == ("key", "wav") else None  # as WeNet does
            entry.start = 0.0 if start is None else self._seconds(start, roles["offset"], line)
            if end is None:
                entry.length = entry.duration or None
            elif (last := self._seconds(end, roles["end"], line, lowest=-1)) != -1:
                entry.end, entry.duration = last, round(last - entry.start, 9)
        if entry.end is not None and entry.end < entry.start:
            raise BadLine(self.path, line, f"the segment ends ({end}) before it starts ({start})")
        if "id" not in cells:
            entry.id = f"{entry.id}@{entry.start}"

    def entry(self, line: int, row: Record, roles: dict[str, str]) -> Entry:
        if "audio" not in roles:
            raise BadLine(self.path, line, f"set columns: {{audio: NAME}} to one of: {first_few(row, 30)}")
        cells = {role: value for role, column in roles.items() if (value := row.get(column)) not in (None, "")}
        entry = self._pointer(str(cells["id"]).strip() if "id" in cells else None, cells.get("audio"), line)
        if (text := row.get(roles.get("text", "\0"))) is not None:
            entry.text = str(text)
        if "duration" in cells:
            entry.duration = self._seconds(cells["duration"], roles["duration"], line)
        if not self.request.stored:
            self._set_span(entry, cells, roles)
        elif spans := [roles[role] for role in _SPANS if role in cells]:
            problem = f"{spans[0]} cannot apply to stored features. To read whole arrays, set it to none in columns"
            raise BadLine(self.path, line, problem)
        if (wanted := self.request.wanted).field or wanted.fields:
            spelled = {column_name(name): value for name, value in row.items()}
            labels = {
                name: row.get(name, spelled.get(column_name(name))) for name in (wanted.field or "", *wanted.fields)
            }
            labels = {name: value for name, value in labels.items() if value != "" and name not in SPEAKER_FIELDS[:1]}
            labels["speaker"] = cells.get("speaker")
            entry.group, entry.fields = wanted.group_in(labels), wanted.fields_in(labels)
        return entry


def table_entries(path: str, request: Request) -> Iterator[Entry]:
    if is_json(path):
        table, found = _Table(path, request, None), _json(path, request)
    elif layout := find_layout(path, request.source):
        table, found = _Table(path, request, layout.delimiter), _delimited(path, layout, request)
    else:
        raise FeatstatsError(
            f"{path}: no line names a column of audio, such as path or wav. Set the source's columns: {{audio: NAME}}."
        )
    return (table.entry(*row) for row in found)
