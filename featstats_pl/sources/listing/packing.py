"""Entries as a listing keeps them: bytes for the spool, and a few numbers each."""

import marshal
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from functools import lru_cache, partial
from itertools import islice, repeat
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
import xxhash

from featstats_pl.base.arrays import Array
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.fetch import Command
from featstats_pl.sources.entry import Entry
from featstats_pl.sources.shard import NeededLabels
from featstats_pl.sources.stores.lhotse_calls import without_places
from featstats_pl.sources.stores.sidecars import load_transcript

Rows = list[tuple[Any, ...]]  # some entries, each as its fields
Columns = dict[str, Sequence[Any]]  # some entries, by the name of each field

BYTES_PER_SECOND = 32_000
USUAL_BYTES = 10 * BYTES_PER_SECOND
_BATCH = 1024  # entries; a column at a time is faster than an entry at a time
_MARSHAL_VERSION = 2  # later ones write equal values in different ways
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_NAMES = tuple(field.name for field in fields(Entry))
_all_fields = attrgetter(*_NAMES)
# With the last part of its id, its key and what a filter sees of its transcript, these are an entry's outline.
# Results record outlines, so a change to this list needs a new format version.
_OUTLINE = ("store", "start", "end", "length", "channels", "member", "group", "duration", "samples", "size", "padding")


class PackedEntries(NamedTuple):
    records: bytes  # the entries, end to end
    columns: dict[str, Array]  # each [entries]
    has_groups: bool


def _marshalled(*columns: Iterable[Any]) -> Iterator[bytes]:
    return map(marshal.dumps, zip(*columns, strict=True), repeat(_MARSHAL_VERSION))


def _hashes(*columns: Iterable[Any]) -> Array:
    """uint64, of each row."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, _marshalled(*columns)), np.uint64)


def unpack(record: bytes, source: SourceConfig) -> Entry:
    *values, is_command = marshal.loads(record)
    entry = Entry(*values)
    if is_command:
        entry.path = Command(entry.path, source, entry.id)
    return entry


def _numbers(values: Sequence[Any]) -> Array:
    """float64, with -1 for None."""
    if values[0] is None and values.count(None) == len(values):
        return np.full(len(values), -1.0)
    return np.fmax(np.array(values, np.float64), -1.0)


def _spans(entries: Columns) -> Array:
    """uint64: where in its file each utterance starts. Stored arrays and composed cuts say that with their key."""
    starts: Array = _numbers(entries["start"]).clip(0).view(np.uint64) * _MIXER
    if set(entries["store"]) == {"audio"} and not any(entries["channels"]) and not any(entries["member"]):
        return starts
    keys = [None if store == "audio" else key for store, key in zip(entries["store"], entries["key"], strict=True)]
    channels = [channels or [0] for channels in entries["channels"]]
    spans: Array = starts ^ _hashes(keys, channels, entries["member"]) ^ _hashes([None], [[0]], [None])
    return spans


def _real_paths(entries: Columns, real_folder: Callable[[str], str]) -> list[str]:
    """Links are followed in folders' names, and in those files' names that a folder's listing has seen."""
    parts = map(methodcaller("rpartition", "/"), entries["path"])
    return [
        target or (f"{real_folder(folder)}/{name}" if path[:1] == "/" else redact(path))
        for path, target, (folder, _, name) in zip(entries["path"], entries["link_target"], parts, strict=True)
    ]


def _runs(entries: Columns) -> tuple[Array, Array]:
    """For each entry: the file that is best read in one go with the others in it, or 0; and its turn there."""
    starts, files = _numbers(entries["start"]), _python_hashes(entries["path"])
    in_a_run = starts >= 0
    for number, member in enumerate(entries["member"] if any(entries["member"]) else ()):
        if isinstance(member, str):  # found by going through the archive, whose order the manifest keeps
            in_a_run[number], starts[number] = True, 0
        elif member:
            files[number] ^= hash(member)
    return np.where(in_a_run, files | 1, 0), starts.clip(0).astype(np.float32)


def _python_hashes(texts: Sequence[str]) -> Array:
    return np.fromiter(map(hash, texts), np.int64, len(texts))


def _weights(entries: Columns) -> Array:
    sizes = _numbers(entries["size"])
    durations = _numbers(entries["duration"])
    return np.select([sizes > 0, durations > 0], [sizes, durations * BYTES_PER_SECOND], USUAL_BYTES).astype(np.float32)


def _pack(wanted: NeededLabels, real_folder: Callable[[str], str], rows: Rows) -> PackedEntries:
    count = len(rows)
    entries: Columns = dict(zip(_NAMES, zip(*rows, strict=True), strict=True))
    lengths: list[int | None] = [None] * count
    if wanted.text_length:
        lengths = [None if text is None else len(text) for text in entries["text"]]
    if not wanted.text:
        entries["text"] = lengths
    are_commands = list(map(isinstance, entries["path"], repeat(Command)))
    if any(are_commands):
        entries["path"] = list(map(str, entries["path"]))
    records = list(_marshalled(*entries.values(), are_commands))

    ids = entries["id"]
    if ":" in (joined := "".join(ids)) or "|" in joined:
        ids = list(map(redact, ids))  # the same when a URL is signed again
    last_parts = [name.rpartition("/")[2].encode("utf-8", "replace") for name in ids]
    keys = entries["key"]
    if {"lhotse_audio", "lhotse_features"} & set(entries["store"]):
        keys = [without_places(key) if isinstance(key, str) else key for key in keys]
    are_sound = [problem is None for problem in entries["problem"]]
    spans = _spans(entries)
    inodes = np.array(entries["inode"], np.int64).view(np.uint64)
    files, starts = _runs(entries)
    columns: dict[str, Array] = {
        "size": np.fromiter(map(len, records), np.int32, count),
        "id": _hashes(ids),
        "outline": _hashes(last_parts, keys, lengths, are_sound, *(entries[name] for name in _OUTLINE)),
        "location": _hashes(_real_paths(entries, real_folder)) ^ spans,
        "inode": (inodes ^ spans)[inodes != 0],
        "name": np.fromiter(map(zlib.crc32, last_parts), np.uint32, count),
        "weight": _weights(entries),
        "duration": np.array(entries["duration"], np.float32),  # None becomes NaN
        "recording": files,
        "start": starts,
    }
    return PackedEntries(b"".join(records), columns, entries["group"].count(None) < count)


def packer(wanted: NeededLabels) -> Callable[[Rows], PackedEntries]:
    """For one listing, during which links are taken to stay as they are."""
    return partial(_pack, wanted, lru_cache(maxsize=1 << 16)(os.path.realpath))


def batches(entries: Iterable[Entry], wanted: NeededLabels) -> Iterator[Rows]:
    entries = iter(entries)
    while some := list(islice(entries, _BATCH)):
        if wanted.text_length:
            for one in filter(attrgetter("transcript"), some):
                load_transcript(one)  # a filter goes by it, so it is part of the outline
        yield list(map(_all_fields, some))
