"""Which column plays which role. The same names mean the same in every container."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from featstats_pl.base.errors import ConfigError, FeatstatsError, first_few
from featstats_pl.io.text import printable
from featstats_pl.sources.entry import Request
from featstats_pl.sources.shard import SPEAKER_FIELDS, TEXT_FIELDS

AUDIO_COLUMNS = (
    *("audio_filepath", "audio_path", "audio_file", "audio_filename", "wav", "wav_path", "wav_file", "wav_filename"),
    *("audio", "path", "file_name", "filename", "file_path", "filepath", "file", "feats", "features", "feat", "source"),
)
ARRAY_COLUMNS = (
    *("latents", "latent", "codes", "audio_codes", "units", "unit", "speech_token", "speech_tokens", "audio_tokens"),
    *("tokens", "mel", "fbank"),
)
USUAL_NAMES = {
    "audio": AUDIO_COLUMNS,
    "id": ("id", "key", "utt_id", "uttid", "utterance_id"),
    "text": (*TEXT_FIELDS, "txt", "wrd", "words", "tgt_text", "target", "text_tn", "raw_text"),
    "duration": ("duration",),
    "offset": ("offset", "start", "begin"),
    "end": ("end", "stop"),
    "channel": ("channel",),
    "speaker": (*SPEAKER_FIELDS, "spk_id", "spk"),
}
_IN_SECONDS = re.compile(r"(_?time|_s|_secs?|_seconds|_?[(\[](s|secs?|seconds)[)\]])+$")
_IN_OTHER_UNITS = r"(_?time)?_?[(\[]?(ms|msec|samples?|frames?)[)\]]?"
# Such a column may choose samples, or may say where a clip that is already cut came from.
_LIKE_A_SPAN = re.compile(
    r"((seg|segment|utt|utterance|clip|audio|speech|chunk|t|time)_?)?"
    rf"(offset|onset|start|beg|begin|end|stop)({_IN_OTHER_UNITS})?"
)
_OTHER_END = {"from": "to", "t0": "t1"}
_LIKE_A_LENGTH = re.compile(rf"(length|len|dur|duration)({_IN_OTHER_UNITS})?")
NAME_THE_SPAN = (
    "Name the segment's columns of seconds, as in columns: {offset: A, end: B}, or set columns: {offset: none} to read "
    "whole files."
)


@dataclass(frozen=True)
class Dialect:
    """How a toolkit's rows differ from a plain table's."""

    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by role, in place of the usual ones
    # Without an offset, a duration must fit its file, says how much is read, or only serves the filters.
    duration: Literal["checked", "span", "label"] = "checked"
    # Its rows often carry notes, so a list of `segments`, or a `channel` that holds a name, chooses nothing.
    has_notes: bool = True
    runs_commands: bool = True
    subfolders: tuple[str, ...] = ()  # where files are also looked for


class Roles(NamedTuple):
    """Each role's column. A role without one has `ABSENT`, which no row holds."""

    audio: str
    id: str
    duration: str
    offset: str
    end: str
    channel: str
    text: tuple[str, ...]  # the first of these that a row fills
    speaker: tuple[str, ...]
    labels: dict[str, str]  # the columns of the wanted fields

    @property
    def columns(self) -> set[str]:
        return {*self[:6], *self.text, *self.speaker, *self.labels.values()}


ABSENT = "\0"


@lru_cache(maxsize=4096)
def column_name(text: str) -> str:
    """As names are compared: "File Name" is file_name."""
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def payload_names(request: Request) -> tuple[str, ...]:
    """As `column_name` spells them."""
    given = request.source.payload_column
    if given and not given.isdigit():
        return (column_name(given),)
    return AUDIO_COLUMNS + ARRAY_COLUMNS if request.stored else AUDIO_COLUMNS


def has_times(names: Iterable[str], request: Request) -> bool:
    """Whether one of these columns gives a segment's start."""
    named = request.source.columns and request.source.columns.offset
    starts = (column_name(named),) if named else USUAL_NAMES["offset"]
    return any(name in starts or _IN_SECONDS.sub("", name) in starts for name in map(column_name, names))


def _refuse_unread_spans(names: Sequence[str], found: dict[str, list[str]], path: str, dialect: Dialect) -> None:
    used = {columns[0] for columns in found.values() if columns}
    plain = {name: _IN_SECONDS.sub("", column_name(name)) for name in names if name not in used}
    if found["offset"] and (found["end"] or found["duration"]) and "onset" not in plain.values():
        return
    for name, spelled in plain.items():
        is_list = spelled == "segments" and not dialect.has_notes
        is_pair = _OTHER_END.get(spelled) in plain.values()
        if (
            is_list
            or is_pair
            or _LIKE_A_SPAN.fullmatch(spelled)
            or (found["offset"] and _LIKE_A_LENGTH.fullmatch(spelled))
        ):
            problem = "is not in seconds" if re.search(f"{_IN_OTHER_UNITS}$", spelled) else "may choose part of a file"
            raise FeatstatsError(printable(f"{path}: the column {name} {problem}. {NAME_THE_SPAN}"))


def find_roles(names: Sequence[str], strict: bool, *, path: str, request: Request, dialect: Dialect) -> Roles:
    """Where `strict`, each column that the source names must be there."""
    source = request.source
    given = source.columns.model_dump(exclude_none=True) if source.columns else {}
    given["audio"] = None if "audio" in dialect.names and not dialect.names["audio"] else source.payload_column
    spelled = {column_name(name): name for name in reversed(names)}
    usual = {_IN_SECONDS.sub("", name): column for name, column in spelled.items()} | spelled
    candidates = USUAL_NAMES | {"audio": payload_names(request)} | dict(dialect.names)
    if given.get("offset", "").lower() == "none":
        candidates["end"] = ()

    def columns_for(role: str) -> list[str]:
        name = given.get(role)
        if name is None:
            return [usual[name] for name in candidates[role] if name in usual]
        if name in names or column_name(name) in spelled:
            return [name if name in names else spelled[column_name(name)]]
        if name.isdigit() and 0 < int(name) <= len(names):
            return [names[int(name) - 1]]
        if strict and name.lower() != "none":
            raise ConfigError(printable(f"{path} has no column '{name}'. It has: {first_few(names, 30)}."))
        return []

    found = {role: columns_for(role) for role in candidates}
    for columns in filter(None, found.values()):
        if names.count(columns[0]) > 1:
            raise FeatstatsError(printable(f"{path} has two columns named '{columns[0]}'. Rename one."))
    if len(found["audio"]) > 1 and column_name(found["audio"][0]) in ARRAY_COLUMNS:
        raise ConfigError(printable(f"{path}: set the source's column to one of: {first_few(found['audio'])}."))
    if "offset" not in given and not (request.stored and dialect.has_notes):
        _refuse_unread_spans(names, found, path, dialect)
    wanted = filter(None, (request.wanted.field, *request.wanted.fields))
    labels = {name: name if name in names else spelled.get(column_name(name), ABSENT) for name in wanted}
    if request.wanted.other_fields:
        labels |= {name: name for name in names if name not in found["audio"][:1]}
    first = (next(iter(found[role]), ABSENT) for role in Roles._fields[:6])
    return Roles._make([*first, tuple(found["text"]), tuple(found["speaker"]), labels])
