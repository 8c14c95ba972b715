"""How format versions 1 and 2 knew their inputs: by absolute paths, sizes and times. Nothing here may ever change."""

import hashlib
import marshal
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.digests import digest
from featstats_pl.io import remote
from featstats_pl.io.fetch import is_command
from featstats_pl.sources.entry import Entry
from featstats_pl.sources.listing.shards import ListedShard
from featstats_pl.sources.locate import Source
from featstats_pl.sources.paths import LIST_SUFFIXES, has_suffix
from featstats_pl.sources.plan import Plan
from featstats_pl.sources.shard import FileShard, Shard

_FIELDS = ("id", "path", "store", "key", "start", "end", "length", "channels")
_FIELDS += ("text", "group", "duration", "samples", "size")  # type: ignore[assignment]
_DEFAULT_OPTIONS = {"column": None, "sample_rate": None, "feature_axis": -1}
_SIGNATURE = re.compile(r"x-amz-|x-goog-|signature|sig=|expires|token|s[etpv]=|policy|key-pair|\w*accessk?e?y?id", re.I)
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_SKETCH_SIZE = 512


class _EarlierShard(NamedTuple):
    contents: tuple[str, str]  # by version
    stamp: str | None
    locations: tuple[Array, Array]  # by version
    entries: Array | None = None  # [entries, 2]: version 2's hashes of their data and of their groups


def _of_bytes(data: Any) -> str:
    return hashlib.blake2b(data, digest_size=10).hexdigest()


def _hashes(texts: Iterable[str]) -> Array:
    encoded = (text.encode("utf-8", "surrogateescape") for text in texts)
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in encoded), "<u8")


def _checksums(values: Iterable[Any]) -> Array:
    return np.array([zlib.crc32(ascii(value).encode()) for value in values], np.uint32)


def _time_of_change(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except (OSError, ValueError):
        return 0


def _options(source: Source) -> dict[str, Any]:
    given = {name: getattr(source.config, name) for name in _DEFAULT_OPTIONS}
    return {name: value for name, value in given.items() if value != _DEFAULT_OPTIONS[name]}


def _place_identity(place: str) -> str:
    if not remote.is_url(place):
        return os.path.abspath(place)
    url = urlsplit(place)
    bare = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    return digest(bare, [part for part in url.query.split("&") if not _SIGNATURE.match(part)])


def _root_of_rows(source: Source) -> list[str]:
    root, listed = source.config.root, any(has_suffix(path, LIST_SUFFIXES) for path in source.config.path)
    return [_place_identity(root)] if source.type == "parquet" and root and not listed else []


def _of_file(shard: FileShard, source: Source) -> _EarlierShard:
    if is_command(shard.place):
        content, stamp = digest(shard.name, None), None
    elif remote.is_url(shard.place):
        size, stamp = remote.info(shard.place)
        content = digest(_place_identity(shard.place), size)
    else:
        content = digest(os.path.abspath(shard.place), os.path.getsize(shard.place))
        stamp = str(_time_of_change(shard.place))
    options = _options(source)
    second = digest(content, options, *_root_of_rows(source))
    if source.type == "parquet":
        options.pop("column", None)
    first = digest(content, options) if options else content
    return _EarlierShard((first, second), stamp, (_hashes([first]), _hashes([second])))


def _record(entry: Entry) -> bytes:
    row = tuple(str(entry.path) if name == "path" else getattr(entry, name) for name in _FIELDS)
    later = {name: getattr(entry, name) for name in ("member", "other_channels", "problem") if getattr(entry, name)}
    return marshal.dumps((*row, later) if later else row, 2)


def _had_a_time(entry: Entry, source: Source) -> bool:
    in_own_tar = source.type in ("nemo", "lhotse") and isinstance(entry.member, str)
    return source.stored or bool(entry.inode) or source.type == "librispeech" or in_own_tar


def _data_hashes(entries: Sequence[Entry], hashes: Array) -> Array:
    names = [zlib.crc32(entry.id.rpartition("/")[2].encode("utf-8", "replace")) for entry in entries]
    parts = [np.array(names, np.uint32)]
    parts += [_checksums(getattr(entry, name) for entry in entries) for name in ("store", "other_channels")]
    for name in ("text", "end", "length", "duration", "samples", "size"):
        values = [None if isinstance(value := getattr(entry, name), str) else value for entry in entries]
        parts.append(np.fmax(np.array(values, np.float64), -1.0).view(np.uint64))
    for part in parts:
        hashes = (hashes ^ part) * _MIXER
        hashes ^= hashes >> np.uint64(32)
    return hashes


def _of_listed(shard: ListedShard, source: Source) -> _EarlierShard:
    entries, options = shard.entries(), _options(source)
    spans = [f" {one.key or ''} {one.start or '0'} {one.channels or '[0]'}{one.member or ''}" for one in entries]
    paths = [one.path if remote.is_url(one.path) else os.path.normpath(one.path) for one in entries]
    written = _hashes(one.path + span for one, span in zip(entries, spans, strict=True))
    normalised = _hashes(f"{path}{span}{options or ''}" for path, span in zip(paths, spans, strict=True))
    data = _data_hashes(entries, normalised)
    first = _of_bytes(b"".join(map(_record, entries)))
    times = np.array([_time_of_change(one.path) if _had_a_time(one, source) else 0 for one in entries], np.int64)
    return _EarlierShard(
        (digest(first, options) if options else first, _of_bytes(data)),
        digest(zlib.crc32(times.data)),
        (written, normalised),
        np.stack([data, _checksums(one.group for one in entries)], axis=1),
    )


def _smallest(parts: list[Array]) -> Array:
    return np.unique(np.sort(np.concatenate([np.empty(0, np.uint64), *parts]))[:_SKETCH_SIZE])


class EarlierPlan:
    """What those versions would have made of today's plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._shards: dict[Shard, _EarlierShard] = {}
        self.keys: dict[Shard, str] = {}  # in saved progress and the training index
        copies = Counter[str]()
        for source, containers in plan.sources:
            for shard in (shard for members in containers for shard in members):
                describe: Any = _of_listed if isinstance(shard, ListedShard) else _of_file
                old = self._shards[shard] = describe(shard, source)
                key = digest(old.contents[0], old.stamp, source.config.column, *_root_of_rows(source))
                copies[key] += 1
                self.keys[shard] = f"{key}.{copies[key]}"

    def _fingerprints(self, version: int) -> dict[str, Any]:
        def stamped(shards: list[Shard]) -> str:
            return digest([(self._shards[one].contents[version - 1], self._shards[one].stamp) for one in shards])

        old = self._shards.values()
        of_files = _smallest([one.locations[version - 1] for one in old if one.entries is None])
        of_entries = _smallest([one.locations[version - 1] for one in old if one.entries is not None])
        return {
            "outline": digest([one.contents[version - 1] for one in old]),
            "sources": [
                {"name": source.name, "type": source.type, "files": {one[0].name: stamped(one) for one in containers}}
                for source, containers in self._plan.sources
            ],
            "sketch": [f"{value:016x}" for value in np.union1d(of_files, of_entries).tolist()],
        }

    def inputs(self) -> dict[str, Any]:
        """As stats.json held them."""
        orders, labels = [], []
        for members in (one for _, containers in self._plan.sources for one in containers if one[0].count):
            order = np.concatenate([shard.order(shard.count or 0) for shard in members]).argsort()
            data, groups = np.concatenate([self._shards[shard].entries for shard in members])[order].T
            orders.append(_of_bytes(data.tobytes()))
            labels.append(_of_bytes(groups.astype(np.uint32).tobytes()))
        second = self._fingerprints(2)
        second |= {"order": digest(second["outline"], orders), "labels": digest(labels)}
        return {**self._fingerprints(1), "shards": len(self._shards), "v2": second}
