"""The plan: every shard of every source, in order, with the fingerprints that later runs compare."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from featstats_pl.digests import digest, hash64
from featstats_pl.errors import BadItem, ConfigError, FeatstatsError, first_few
from featstats_pl.redact import redact
from featstats_pl.sources import remote
from featstats_pl.sources.entry import Entry, Request
from featstats_pl.sources.fetch import is_command
from featstats_pl.sources.listing import Listing, smallest
from featstats_pl.sources.locate import Source
from featstats_pl.sources.shard import Shard, Wanted
from featstats_pl.sources.spool import Spool
from featstats_pl.text import printable

log = logging.getLogger(__name__)

_LOOKUP_THREADS = 32
_UNKNOWN_BYTES = 100 << 20
_WORTH_LISTING = 100  # files in one remote folder


@dataclass(frozen=True)
class Plan:
    shards: list[Shard]
    inputs: dict[str, Any]  # for stats.json


def _describe_file(place: str) -> dict[str, Any]:
    """The fields of the shard that one file is."""
    name = printable(redact(place))
    try:
        if is_command(place):
            identity, size, stamp = name, None, None
        elif remote.is_url(place):
            identity, (size, stamp) = remote.identity(place), remote.info(place)
        else:
            status = os.stat(place)
            identity, size, stamp = os.path.abspath(place), status.st_size, str(status.st_mtime_ns)
    except (BadItem, OSError) as error:
        raise FeatstatsError(f"Input not found: {name}: {error}.") from None
    weight = _UNKNOWN_BYTES if size is None else max(size, 1)
    return {"name": name, "place": place, "content": digest(identity, size), "stamp": stamp, "weight": weight}


def _file_shards(source: Source) -> list[Shard]:
    assert source.kind.shard is not None
    folders = Counter(place.rpartition("/")[0] for place in source.places if remote.is_url(place))
    for folder in (folder for folder, count in folders.items() if count > _WORTH_LISTING):
        remote.list_folder(folder)
    size = -(-len(source.places) // _LOOKUP_THREADS)
    batches = [source.places[start : start + size] for start in range(0, len(source.places), size)]
    with ThreadPoolExecutor(_LOOKUP_THREADS) as pool:  # each look-up may be a round trip
        described = list(pool.map(lambda places: [_describe_file(place) for place in places], batches))
    return [source.kind.shard(source.config, fields) for batch in described for fields in batch]


def _with_times(entries: Iterator[Entry]) -> Iterator[Entry]:
    """Extracting features again rewrites their store, but leaves its manifest the same to the byte."""

    @lru_cache(maxsize=4096)
    def modified(path: str) -> int:
        try:
            return os.stat(path).st_mtime_ns
        except (OSError, ValueError):
            return 0

    for entry in entries:
        entry.modified = entry.modified or modified(entry.path)
        yield entry


def _listings(source: Source, wanted: Wanted, spool: Spool) -> Iterator[Listing]:
    kind, request = source.kind, Request(source.config, wanted)

    def listing(name: str, entries: Iterator[Entry]) -> Listing:
        return Listing(printable(redact(name)), _with_times(entries) if kind.stored else entries, spool, wanted)

    if kind.files:
        name = source.places[0] if len(source.places) == 1 else first_few(source.config.path, 1)
        yield listing(name, kind.files(source.places, request))
    elif kind.manifest:
        for place in source.places:
            yield listing(place, kind.manifest(place, request))


def _warn_of_repeats(listings: list[Listing], files: list[Shard]) -> None:
    hashes = np.concatenate([np.empty(0, np.int64), *(listing.id_hashes for listing in listings)])
    hashes.sort()
    repeats = hashes[1:][hashes[1:] == hashes[:-1]]
    if len(repeats):
        listing, found = next(
            (one, at) for one in listings if len(at := np.flatnonzero(np.isin(one.id_hashes, repeats)))
        )
        example = redact(listing.id_at(found[0]))
        log.warning("%d ids are repeated, such as %s in %s. Each line counts.", len(repeats), example, listing.name)
    counts = Counter(shard.content for shard in files)
    if repeated := {shard.name: None for shard in files if counts[shard.content] > 1}:
        log.warning("Shards are repeated, and count each time: %s.", first_few(repeated))


def _check_groups(wanted: Wanted, listings: list[Listing], files: list[Shard]) -> None:
    if wanted.field and not files and not any(listing.has_groups for listing in listings):
        raise ConfigError(f"stats.group_by: no utterance has a field '{wanted.field}'.")


def make_plan(sources: list[Source], wanted: Wanted) -> Plan:
    spool, shards, described, copies = Spool(), list[Shard](), [], Counter[str]()
    listings: list[Listing] = []
    files: list[Shard] = []
    container = 0
    for source in sources:
        new_files = _file_shards(source) if source.kind.shard else []
        new_listings = list(_listings(source, wanted, spool))
        containers = [[shard] for shard in new_files] + [listing.shards for listing in new_listings if listing.shards]
        if not containers:
            looked_for = f" Files must end in {first_few(source.kind.suffixes, 8)}." if source.kind.files else ""
            raise FeatstatsError(f"The {source.type} source {source.name} holds no utterances.{looked_for}")
        fingerprints = {}
        for members in containers:
            for shard in members:
                key = digest(shard.content, shard.stamp, source.config.column)
                copies[key] += 1
                shard.key, shard.source, shard.container = f"{key}.{copies[key]}", source.name, container
            fingerprints[members[0].name] = digest([(shard.content, shard.stamp) for shard in members])
            shards += members
            container += 1
        described.append({"name": source.name, "type": source.type, "files": fingerprints})
        listings += new_listings
        files += new_files
    _check_groups(wanted, listings, files)
    _warn_of_repeats(listings, files)
    of_files = np.array([hash64(shard.content) for shard in files], np.uint64)
    sketch = np.union1d(smallest(of_files), smallest(np.concatenate([of_files[:0], *(one.sketch for one in listings)])))
    inputs = {
        "fingerprint": digest([(shard.content, shard.stamp) for shard in shards]),
        "outline": digest([shard.content for shard in shards]),
        "shards": len(shards),
        "sources": described,
        "sketch": [f"{value:016x}" for value in sketch.tolist()],
    }
    return Plan(shards, inputs)
