"""The plan: every shard of every source, in order."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from featstats_pl.base.digests import digest
from featstats_pl.base.errors import BadItem, ConfigError, FeatstatsError, counted, first_few
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.io import remote
from featstats_pl.io.fetch import is_command
from featstats_pl.io.spool import Spool
from featstats_pl.io.stamps import LOOKUP_THREADS, remote_state, stamp_of, stamp_of_states
from featstats_pl.io.text import printable
from featstats_pl.sources.entry import Entry, Request
from featstats_pl.sources.listing.overlap import Reach, refuse_overlap, sketch
from featstats_pl.sources.listing.parallel import packed_batches, processes_for
from featstats_pl.sources.listing.shards import Listing
from featstats_pl.sources.locate import Source
from featstats_pl.sources.paths import HEADERLESS_SUFFIXES, LIST_SUFFIXES, VIDEO_SUFFIXES, has_suffix
from featstats_pl.sources.shard import NeededLabels, Shard
from featstats_pl.sources.stores.opening import Reading

_UNKNOWN_BYTES = 100 << 20
_WORTH_LISTING = 100  # files in one remote folder
# They change what is read, and entries do not show them.
_READING_OPTIONS = {"column", "columns", "key", "feature_axis", "sample_rate"}


class PlannedSource(NamedTuple):
    source: Source
    containers: list[list[Shard]]  # the shards of each archive, manifest or folder


@dataclass(frozen=True)
class Plan:
    sources: list[PlannedSource]
    shards: list[Shard]
    order: str  # a digest of the outlines of all utterances, in the manifests' order
    sketch: list[str]  # as `overlap.sketch` gives it
    passed_over: dict[str, int]  # the files in folders that were not read, by suffix


class _LookedUp(NamedTuple):
    size: int | None
    stamp: str | None
    identity: Any  # the same under every name


def _look_up(place: str) -> _LookedUp:
    if is_command(place):
        return _LookedUp(None, None, redact(place))
    try:
        if remote.is_url(place):
            info = remote.info(place)
            return _LookedUp(info.size, stamp_of_states([remote_state(place, info)]), remote.identity(place))
        return _LookedUp(os.path.getsize(place), stamp_of([place]), os.path.realpath(place))
    except (BadItem, OSError) as error:
        raise FeatstatsError(f"Input not found: {printable(redact(place))}: {error}.") from None


def _look_up_all(places: list[str]) -> list[_LookedUp]:
    for place in {place.partition("://")[0]: place for place in places if remote.is_url(place)}.values():
        remote.forget_listings(place)
    folders = Counter(place.rpartition("/")[0] for place in places if remote.is_url(place))
    for folder in (folder for folder, count in folders.items() if count > _WORTH_LISTING):
        remote.list_folder(folder)
    size = len(places) // LOOKUP_THREADS + 1
    shares = [places[start : start + size] for start in range(0, len(places), size)]
    with ThreadPoolExecutor(LOOKUP_THREADS) as pool:
        return [one for found in pool.map(lambda share: list(map(_look_up, share)), shares) for one in found]


def _is_weighed(source: Source) -> bool:
    return bool(source.config.weight or source.config.repeat)


def _archives(source: Source) -> tuple[list[list[Shard]], list[Reach]]:
    assert source.kind.shard is not None
    shards, hashes = [], []
    for place, found in zip(source.places, _look_up_all(source.places), strict=True):
        name = printable(redact(place))
        weight = _UNKNOWN_BYTES if found.size is None else max(found.size, 1)
        shard: Shard = source.kind.shard(
            name=name,
            key=name,
            outline=str(found.size),
            weight=weight,
            place=place,
            source_config=source.config,
            listed_stamp=found.stamp,
            stored=source.stored,
        )
        shards.append(shard)
        hashes.append(int(digest(found.identity, source.config.payload_column)[:16], 16))
    locations, weighed = np.array(hashes, np.uint64), _is_weighed(source)
    if not any(has_suffix(path, LIST_SUFFIXES) for path in source.config.path) and not weighed:  # a list may repeat
        first = np.sort(np.unique(locations, return_index=True)[1])
        shards, locations = [shards[number] for number in first], locations[first]
    reach = Reach(source.name, weighed, locations, locations[:0], lambda number: shards[number].name)
    return [[shard] for shard in shards], [reach]


def _listings(source: Source, request: Request, spool: Spool) -> Iterator[Listing]:
    kind = source.kind

    def listing(name: str, read: Callable[[Request], Iterator[Entry]], processes: int = 1) -> Listing:
        packed = packed_batches(read, request, processes)
        return Listing(printable(redact(name)), packed, spool, Reading(source.config, kind.past_end))

    if kind.files:
        name = source.places[0] if len(source.places) == 1 else first_few(map(redact, source.config.path), 1)
        yield listing(name, partial(kind.files, source.places))
    elif kind.manifest:
        for place in source.places:
            yield listing(place, partial(kind.manifest, place), processes_for(place) if kind.by_line else 1)


def _reach_of(listing: Listing, source: Source) -> Reach:
    def name_at(number: int) -> str:
        return printable(redact(listing.entry_at(number).id))

    return Reach(listing.name, _is_weighed(source), listing.locations, listing.inodes, name_at)


def _check_found(source: Source, containers: list[list[Shard]], passed_over: Counter[str]) -> None:
    headerless = 0 if source.stored else sum(passed_over[suffix] for suffix in HEADERLESS_SUFFIXES)
    if headerless:
        raise FeatstatsError(
            f"{source.name} holds {counted(headerless, 'headerless file')} (.pcm or .raw). To read such files as "
            "16-bit mono samples, set the source's sample_rate. To leave them out, give a glob such as '**/*.flac'."
        )
    if not containers:
        usual = [suffix for suffix in source.kind.suffixes if suffix not in VIDEO_SUFFIXES]
        looked_for = f" Files must end in {first_few(usual, 8)}." if source.kind.files else ""
        raise FeatstatsError(f"The {source.type} source {source.name} holds no utterances.{looked_for}")


def _named_shards(sources: list[PlannedSource]) -> list[Shard]:
    shards, copies = list[Shard](), Counter[str]()
    containers = ((source, members) for source, of_source in sources for members in of_source)
    for number, (source, members) in enumerate(containers):
        options = source.config.model_dump(include=_READING_OPTIONS)
        filters = source.config.given_filters
        options |= filters
        for shard in members:
            shard.filters = filters or None
            shard.outline = digest(shard.outline, options, source.kind.past_end)
            key = digest(shard.key, shard.outline)
            copies[key] += 1
            shard.key = f"{key}.{copies[key]}"
            shard.source = source.name
            shard.source_type = source.type
            shard.container = number
        shards += members
    return shards


def make_plan(sources: list[Source], wanted: NeededLabels, *, ignore: str | None = None) -> Plan:
    """Folders and globs leave out what lies in the folder `ignore`, unless the source itself lies there."""
    spool, passed_over = Spool(), Counter[str]()
    planned: list[PlannedSource] = []
    all_listings: list[Listing] = []
    all_reaches: list[Reach] = []
    for source in sources:
        left_out = ignore if ignore and not source.reads_from(ignore) else None
        source = source.without(left_out) if left_out else source
        request = Request(source.config, wanted, source.stored, left_out)
        if source.kind.shard:
            containers, reaches = _archives(source)
        else:
            listings = list(_listings(source, request, spool))
            containers = [listing.shards for listing in listings if listing.shards]
            reaches = [_reach_of(listing, source) for listing in listings]
            all_listings += listings
        _check_found(source, containers, request.passed_over)
        planned.append(PlannedSource(source, containers))
        all_reaches += reaches
        passed_over += source.passed_over + request.passed_over

    all_listed = not any(source.kind.shard for source in sources)
    if wanted.field and all_listed and not any(listing.has_groups for listing in all_listings):
        raise ConfigError(f"stats.group_by: no utterance has a field '{wanted.field}'.")
    refuse_overlap(all_reaches)
    shards = _named_shards(planned)
    order = digest([shard.outline for shard in shards], [listing.order for listing in all_listings])
    return Plan(planned, shards, order, sketch(all_reaches), dict(passed_over.most_common()))
