"""Lhotse's manifests and Shar folders: the cuts' labels, and their audio."""

import os
import re
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from featstats_pl.io.fetch import is_command
from featstats_pl.sources.entry import DEFAULT_KEY, BadLine, Entry, Request, integer, number, string
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.rows.json_records import Record, records
from featstats_pl.sources.shard import first_field
from featstats_pl.sources.stores.lhotse_calls import objects_in, stripped
from featstats_pl.sources.stores.members import ANY_SUFFIX

_SHAR_CUTS = re.compile(r"cuts(\.\d+|)\.jsonl(\.gz)?")
# They say where a cut's data is, or are read apart from its other fields.
_STRUCTURE = {"recording", "features", "tracks", "supervisions", "custom", "type"}


def objects(value: Any, name: str, path: str, line: int) -> list[Record]:
    if not isinstance(value, list) or not all(isinstance(element, dict) for element in value):
        raise BadLine(path, line, f"{name} does not have the shape that Lhotse writes")
    return value


def is_composed(cut: Record) -> bool:
    return "tracks" in cut or cut.get("type") == "PaddingCut"


def custom_field(cut: Record, request: Request, path: str, line: int) -> Record | None:
    """What the source's key names, or {} if this cut lacks it. None without a key."""
    custom, key = cut.get("custom") if isinstance(cut.get("custom"), dict) else {}, request.source.key
    if key is None or (key == DEFAULT_KEY and key not in (custom or {})):
        return None
    if is_composed(cut):
        raise BadLine(path, line, f"the custom field {key} of a mixed or padded cut cannot be read here")
    return objects([(custom or {}).get(key) or {}], f"the custom field {key}", path, line)[0]


class Shar:
    """The files beside a Shar manifest: for each field, a tar of data or JSON Lines of labels."""

    def __init__(self, manifest: str, request: Request, field: str) -> None:
        folder, name = os.path.split(os.path.abspath(manifest))
        match = _SHAR_CUTS.fullmatch(name)
        self.tar = os.path.join(folder, f"{request.source.key or field}{match[1] if match else ''}.tar")
        self.exists = bool(match) and os.path.exists(self.tar)
        self.labels: dict[str, Record] = {}
        wanted = [request.wanted.field, *request.wanted.fields]
        if match and request.wanted.other_fields:
            ending = f"{match[1]}.jsonl.gz"
            others = (file.removesuffix(ending) for file in sorted(os.listdir(folder)) if file.endswith(ending))
            wanted += [label for label in others if label != "cuts" and "." not in label]
        for label in filter(None, wanted if match else ()):
            if match and os.path.exists(path := os.path.join(folder, f"{label}{match[1]}.jsonl.gz")):
                for _, record in records(path):
                    self.labels.setdefault(str(record.pop("cut_id", "")), {}).update(record)

    def point(self, entry: Entry) -> Entry:
        entry.path = self.tar
        entry.member = entry.id + ANY_SUFFIX
        return entry


def _duration(cut: Record, path: str, line: int) -> float:
    if "tracks" not in cut:
        return number(cut.get("duration"), "duration", path, line)
    ends = [
        number(track.get("offset", 0), "offset", path, line) + _duration(inner, path, line)
        for track in objects(cut["tracks"], "tracks", path, line)
        for inner in objects([track.get("cut")], "a track", path, line)
    ]
    return round(max(ends, default=0.0), 8)


def labelled_cuts(manifest: str, request: Request, shar: Shar) -> Iterator[tuple[Record, Entry]]:
    """Each entry has everything but where its data is."""
    wanted = request.wanted
    named = request.source.columns.model_dump(exclude_none=True) if request.source.columns else {}
    for line, cut in records(manifest, request.share):
        wholes = [part for part in objects_in(cut) if "supervisions" in part] if "tracks" in cut else [cut]
        supervisions = [
            one for whole in wholes for one in objects(whole.get("supervisions") or [], "supervisions", manifest, line)
        ]
        texts = [str(supervision["text"]) for supervision in supervisions if supervision.get("text") is not None]
        entry = Entry(str(cut.get("id", line)), "", text=" ".join(texts) if texts else None, line=line)
        entry.duration = _duration(cut, manifest, line)
        if wanted.field or wanted.fields or named:
            parts = [part for whole in (*wholes, *supervisions) for part in (whole, whole.get("custom"))]
            holders = [part for part in (shar.labels.get(entry.id), *parts) if isinstance(part, dict)]
            merged = ChainMap(*holders)
            if "text" in named:
                entry.text = first_field(merged, (named["text"],))
            if "speaker" in named:
                holders.insert(0, {"speaker": merged.get(named["speaker"], "")})
            entry.group = next((group for group in map(wanted.group_in, holders) if group is not None), None)
            found = (wanted.fields_in(holder) or {} for holder in reversed(holders))
            entry.fields = {name: value for fields in found for name, value in fields.items()}
            for name in _STRUCTURE if wanted.other_fields else ():
                entry.fields.pop(name, None)
        yield cut, entry


def _channels(value: Any, path: str, line: int) -> list[int]:
    return [integer(channel, "channel", path, line) for channel in (value if isinstance(value, list) else [value])]


def _place(source: Record, resolve: Resolver, line: int) -> str:
    kind = source.get("type")
    if kind not in ("file", "url", "command"):
        hint = ". Keep a Shar manifest beside its tar files, under its own name" if kind == "shar" else ""
        raise BadLine(resolve.manifest, line, f"a source of type {kind!r:.40} cannot be read here{hint}")
    place = string(source.get("source"), "source", resolve.manifest, line)
    if kind == "command":
        return resolve.command(f"{place} |", line)
    return resolve(place, line) if kind == "url" else resolve.file(place, line)


def _for_lhotse(cut: Record, entry: Entry, resolve: Resolver) -> Entry:
    def visit(part: Record) -> None:
        for source in objects(part.get("sources", []), "sources", resolve.manifest, entry.line):
            place = _place(source, resolve, entry.line)
            source.update(type="command" if is_command(place) else "file", source=place)
            entry.path = entry.path or place
        if entry.start is None and isinstance(recording := part.get("recording"), dict):
            # This only orders a recording's cuts. As a share of its length, it is the same at every speed.
            start = number(part.get("start", 0), "start", resolve.manifest, entry.line)
            entry.start = start / (_duration(recording, resolve.manifest, entry.line) or 1)

    entry.store, entry.key = "lhotse_audio", stripped(cut, "features", visit)
    entry.path = entry.path or entry.id
    return entry


def _of_custom_recording(cut: Record, recording: Record, key: str) -> Record:
    """As if that were the cut's own recording."""
    custom, name = cut["custom"], cut.get("id")
    channels = custom.get(f"{key}_channel_selector", recording.get("channel_ids", 0))
    span = {"start": cut.get("start"), "duration": cut.get("duration")}
    if custom.get(f"{key}_unaligned"):
        span = {"start": 0, "duration": recording.get("duration")}
    return {"id": name, **span, "channel": channels, "supervisions": [], "recording": recording, "type": "MultiCut"}


def _audio_entry(cut: Record, entry: Entry, resolve: Resolver) -> Entry:
    manifest, line = resolve.manifest, entry.line
    if is_composed(cut):
        return _for_lhotse(cut, entry, resolve)
    if "sources" not in cut and cut.get("recording") is None:
        raise BadLine(manifest, line, "this is not a cut with a recording. For features use type: lhotse_features")
    (recording,) = objects([cut.get("recording", cut)], "recording", manifest, line)
    sources = objects(recording.get("sources"), "sources", manifest, line)
    held = [_channels(source.get("channels", 0), manifest, line) for source in sources]
    every = [channel for channels in held for channel in channels]
    wanted = _channels(cut.get("channel", every), manifest, line)
    if not wanted or not set(wanted) <= set(every):
        raise BadLine(manifest, line, f"its recording does not have the channels {wanted}")
    holder = next((index for index, channels in enumerate(held) if set(wanted) <= set(channels)), None)
    if holder is None or recording.get("transforms"):
        return _for_lhotse(cut, entry, resolve)
    entry.path = _place(sources[holder], resolve, line)
    entry.channels = [held[holder].index(channel) for channel in wanted]
    if recording is not cut:
        entry.start, entry.length = number(cut.get("start"), "start", manifest, line), entry.duration
    return entry


def lhotse_entries(manifest: str, request: Request) -> Iterator[Entry]:
    """Cuts, or whole recordings."""
    resolve, shar = Resolver(manifest, request.source), Shar(manifest, request, "recording")
    for cut, entry in labelled_cuts(manifest, request, shar):
        if shar.exists:  # its member holds just the cut's own span and channels
            yield shar.point(entry)
            continue
        if (recording := custom_field(cut, request, manifest, entry.line)) is not None:
            if "sources" not in recording:
                raise BadLine(manifest, entry.line, f"the cut has no recording in a custom field {request.source.key}")
            cut = _of_custom_recording(cut, recording, str(request.source.key))
            entry.duration = _duration(cut, manifest, entry.line)
        yield _audio_entry(cut, entry, resolve)
