"""Kaldi data folders: wav.scp with its side files, feats.scp, and archives without a script."""

import os
import re
from collections.abc import Iterator
from typing import cast

from featstats_pl.base.errors import BadItem, ConfigError, FeatstatsError
from featstats_pl.io.fetch import fetch, looks_like_command
from featstats_pl.io.text import lines, printable
from featstats_pl.sources.addresses import array_entry, audio_entry, needs_front_end, needs_no_front_end
from featstats_pl.sources.entry import BadLine, Entry, Request, integer, number
from featstats_pl.sources.paths import AUDIO_SUFFIXES, format_of
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.stores.kaldi_matrix import stored_size
from featstats_pl.sources.stores.members import audio_span

_KEY = re.compile(rb"\s*([^\0-\x20]{1,4096})[ \t]")
_WENET_SEGMENT = re.compile(r"(.+),\s*(\d+\.?\d*),\s*(\d+\.?\d*)")


def pairs(path: str, *, checked: bool = True) -> Iterator[tuple[int, str, str]]:
    """(line, id, the rest)."""
    for line, text in lines(path, checked=checked):
        key, *rest = text.split(None, 1)
        yield line, key, rest[0] if rest else ""


class _SideFile:
    """Values by id. Kaldi sorts its files alike, so reading in step keeps memory flat; any order works."""

    def __init__(self, folder: str, name: str, *, checked: bool = True) -> None:
        self.path, self.line = os.path.join(folder, name), 0  # the line is that of the last value given
        self._pairs = pairs(self.path, checked=checked) if os.path.isfile(self.path) else iter(())
        self._passed: dict[str, tuple[int, str]] = {}
        self._key, self._value = "", cast(str | None, None)

    def get(self, key: str) -> str | None:
        if key != self._key:
            while key not in self._passed and (pair := next(self._pairs, None)):
                self._passed[pair[1]] = pair[0], pair[2]
            self._key, (self.line, self._value) = key, self._passed.pop(key, (0, None))
        return self._value


def _labelled(entries: Iterator[Entry], folder: str, request: Request) -> Iterator[Entry]:
    wanted = request.wanted
    named = request.source.columns.model_dump(exclude_none=True) if request.source.columns else {}
    for name in (named.get("text"), named.get("speaker")):
        if name and name.lower() != "none" and not os.path.isfile(os.path.join(folder, name)):
            raise ConfigError(f"The source's columns names {name}, but {folder or '.'} holds no such file.")
    texts = _SideFile(folder, named.get("text", "text"), checked=False)
    files = {name: f"utt2{name}" for name in (wanted.field, *wanted.fields) if name}
    if wanted.other_fields:
        others = (file for file in sorted(os.listdir(folder or ".")) if re.fullmatch(r"utt2(?!spk$)\w+", file))
        files |= {file.removeprefix("utt2"): file for file in others}
    if "speaker" in files:
        files["speaker"] = named.get("speaker", "utt2spk")
    side_files = {name: _SideFile(folder, file) for name, file in files.items()}
    for entry in entries:
        entry.set_text(texts.get(entry.id), texts.path, texts.line)
        if side_files:
            labels = {name: file.get(entry.id) for name, file in side_files.items()}
            entry.group, entry.fields = wanted.group_in(labels), wanted.fields_in(labels)
        yield entry


def _is_archive(path: str) -> bool:
    return path.lower().endswith(".ark") or format_of(path) == "ark"


def _in_archive(path: str, request: Request) -> Iterator[Entry]:
    """Each key is followed by a space and its matrix or audio, whose header says where the next key starts."""
    place = os.path.abspath(path)
    try:
        archive = fetch(place)
        offset = 0
        while key := _KEY.match(archive.data, offset):
            name = key[1].decode(errors="replace")
            offset = key.end()
            span = audio_span(archive.part(offset))
            size = span[1] if span else stored_size(archive.part(offset))
            if size is None or offset + size > len(archive):
                raise BadItem(f"truncated or damaged: no whole matrix or audio follows the key {name:.60}")
            if bool(span) == request.stored:
                raise (needs_front_end if span else needs_no_front_end)(path)
            if span:
                yield Entry(name, f"{place}:{offset}", "wave_archive", size=size)
            else:
                yield Entry(name, place, "kaldi_matrix", (offset, None, None), size=size)
            offset += size
            archive.release()
        if archive.read(offset, 4096).strip():
            raise BadItem(f"truncated, damaged or not a Kaldi archive: no key starts at byte {offset:,}")
    except BadItem as error:
        raise FeatstatsError(printable(f"{path}: {error}.")) from None


def _script_file(path: str, name: str) -> str:
    script = os.path.join(path, name) if os.path.isdir(path) else path
    if not os.path.exists(script):
        raise FeatstatsError(f"{path} holds no {name}.")
    return script


def _set_times(entry: Entry, start: str, end: str, path: str, line: int) -> None:
    entry.start = number(start, "the start", path, line)
    if (last := number(end, "the end", path, line, lowest=-1)) != -1:
        if last < entry.start:
            raise BadLine(path, line, f"the segment ends ({end}) before it starts ({start})")
        entry.end, entry.duration = last, round(last - entry.start, 9)


def _channel_files(place: str, resolve: Resolver) -> list[str]:
    """ESPnet gives each channel a file. A name with spaces is more usual, so the words must all be audio files."""
    words = place.split()
    several = len(words) > 1 and all(word.lower().endswith(AUDIO_SUFFIXES) for word in words)
    return words if several and not looks_like_command(place) and not resolve.exists(place) else []


def _recordings(script: str, request: Request) -> Iterator[Entry]:
    resolve = Resolver(script, request.source)
    for line, key, place in pairs(script):
        if not place:
            raise BadLine(script, line, "expected an id, then a path or a command")
        if "," in place and not looks_like_command(place) and (match := _WENET_SEGMENT.fullmatch(place)):
            entry = audio_entry(key, match[1], resolve, line)
            _set_times(entry, match[2], match[3], script, line)
            yield entry
        else:
            yield audio_entry(key, _channel_files(place, resolve) or place, resolve, line)


def _segments(path: str, script: str, request: Request) -> Iterator[Entry]:
    recordings: dict[str, Entry] = {}
    for recording in _recordings(script, request):
        found = recordings.setdefault(recording.id, recording)
        if (found.path, found.member) != (recording.path, recording.member):
            raise BadLine(script, recording.line, f"the recording {recording.id} is also on line {found.line}")
        if recording.start is not None:
            raise BadLine(script, recording.line, "this line has times of its own, but there is a segments file too")
    for line, text in lines(path):
        words = text.split()
        if len(words) not in (4, 5):
            raise BadLine(path, line, "expected an id, a recording, a start and an end")
        if words[1] not in recordings:
            raise BadLine(path, line, f"the recording {words[1]} is not in {script}")
        whole = recordings[words[1]]
        entry = Entry(words[0], whole.path, whole.store, line=whole.line)
        entry.member, entry.other_channels = whole.member, whole.other_channels
        _set_times(entry, words[2], words[3], path, line)
        entry.channels = [integer(words[4], "the channel", path, line)] if len(words) == 5 else None
        yield entry


def _is_made_from(segments: str, script: str, request: Request) -> bool:
    """WeNet writes each segment with its times into a script of its own, and leaves the segments file there."""
    first = next(_recordings(script, request), None)
    return first is not None and first.start is not None and any(key == first.id for _, key, _ in pairs(segments))


def kaldi_entries(path: str, request: Request) -> Iterator[Entry]:
    script = _script_file(path, "wav.scp")
    folder = os.path.dirname(script)
    segments = os.path.join(folder, "segments")
    if _is_archive(script):
        entries = _in_archive(script, request)
    elif os.path.exists(segments) and not _is_made_from(segments, script, request):
        entries = _segments(segments, script, request)
    else:
        entries = _recordings(script, request)
    return _labelled(entries, folder, request)


def _matrices(script: str, request: Request) -> Iterator[Entry]:
    resolve = Resolver(script, request.source)
    durations = _SideFile(os.path.dirname(script), "utt2dur")
    for line, key, place in pairs(script):
        if not place:
            raise BadLine(script, line, "expected an id, then file.ark:offset")
        entry = array_entry(key, place, resolve, line)
        if (duration := durations.get(key)) is not None:
            entry.duration = number(duration, f"{key}'s duration in utt2dur", script, line)
        yield entry


def kaldi_feature_entries(path: str, request: Request) -> Iterator[Entry]:
    script = _script_file(path, "feats.scp")
    read = _in_archive if _is_archive(script) else _matrices
    return _labelled(read(script, request), os.path.dirname(script), request)
