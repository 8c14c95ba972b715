"""A source of the config, checked, with its type known and its paths found. Quick, so it runs before any work."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache

from featstats_pl.base.errors import ConfigError, FeatstatsError, first_few, suggest
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.config.source import FilterKeys, SourceConfig
from featstats_pl.io.fetch import is_command
from featstats_pl.io.remote import is_url
from featstats_pl.sources.addresses import needs_front_end, needs_no_front_end
from featstats_pl.sources.detect import detect_type, manifests_in
from featstats_pl.sources.entry import DEFAULT_KEY, Entry, Request
from featstats_pl.sources.kinds import SOURCES, SourceType
from featstats_pl.sources.manifests.files import data_suffixes
from featstats_pl.sources.paths import LIST_SUFFIXES, data_among, expand, has_suffix, lies_in, walk
from featstats_pl.sources.resolver import listed_in
from featstats_pl.sources.shard import NeededLabels
from featstats_pl.sources.stores.feature_axis import refuse_unclear_axis
from featstats_pl.sources.whole_dumps import refuse_partial_dump

_ARROW_CACHE = re.compile(r"/cache-[0-9a-f_of]+\.arrow$")
_NUMBERED_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.(?:arrow|parquet)")
_SHARD_SUFFIXES = tuple(suffix for kind in SOURCES.values() if kind.shard for suffix in kind.suffixes)
_FOR_EVERY_TYPE = (*FilterKeys.model_fields, "augment", "path", "type", "name", "weight", "repeat")


@dataclass(frozen=True)
class Source:
    config: SourceConfig
    name: str
    type: str
    places: list[str]
    stored: bool = False  # features, not audio
    passed_over: Counter[str] = field(default_factory=Counter)  # by globs, and in folders of shards

    @property
    def kind(self) -> SourceType:
        return SOURCES[self.type]

    @property
    def feature_axis_in_words(self) -> str | None:
        """For the summary. None where the source's arrays leave no choice."""
        if not self.stored or "feature_axis" not in self.kind.options:
            return None
        axis = self.config.feature_axis
        return {-1: "the last axis", "none": "no axis (one value a frame)"}.get(axis, f"axis {axis}")

    def reads_from(self, folder: str) -> bool:
        """Whether one of its paths is that folder or lies in it, and does not merely lead there."""
        stems = (re.split(r"[^/]*[*?\[]", os.path.expanduser(pattern))[0] for pattern in self.config.path)
        return any(lies_in(stem, folder) for stem in stems if not is_url(stem) and "\0" not in stem)

    def without(self, folder: str) -> "Source":
        inside = cache(lambda path: not is_url(path) and lies_in(path, folder))
        kept = [one for one in self.places if not inside(one if os.path.isdir(one) else os.path.dirname(one))]
        return replace(self, places=kept)


def _refuse_leftover_shards(files: list[str]) -> None:
    """Saving a data set again in another number of shards leaves the old ones in its folder."""
    totals: dict[str, str] = {}
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, files)):
        if (total := totals.setdefault(match[1], match[2])) != match[2]:
            raise FeatstatsError(
                f"{redact(match[1])}-* holds shards of {total} and shards of {match[2]}, which may be two copies of "
                f"the data. Give a glob for one set, such as *-of-{total}.*, and for the other a source of its own."
            )


def _shard_files(places: list[str], kind: SourceType, config: SourceConfig, passed_over: Counter[str]) -> list[str]:
    files = []
    for place in places:
        found = [place]
        if os.path.isdir(place):
            suffixes = kind.suffixes if any(walk(place, kind.suffixes)) else _SHARD_SUFFIXES  # which may mislead
            found = list(walk(place, suffixes, None, passed_over))
        elif has_suffix(place, LIST_SUFFIXES) and not is_command(place):
            found = listed_in(place, config)
        if not found:
            raise FeatstatsError(f"{place} holds no file that ends in {', '.join(kind.suffixes)}.")
        files += found
    _refuse_leftover_shards(files)
    # datasets keeps what map() and filter() computed beside the data.
    return [path for path in files if not _ARROW_CACHE.search(path)] or files


def _refuse_tarred_set(shards: list[str], key: str) -> None:
    """NeMo reads only the members that its manifest lists, and only their spans."""
    for folder in sorted({os.path.dirname(shard) or "." for shard in shards if os.path.isfile(shard)}):
        if manifests := manifests_in(folder, SOURCES["nemo"]):
            raise ConfigError(
                f"{key}: these shards belong to a NeMo tarred set, where {manifests[0]} says what is read. Give the "
                f"folder {folder} as the path. To count every member whole instead, set type: webdataset."
            )


def _entries(places: list[str], kind: SourceType, request: Request) -> Iterator[Entry]:
    if kind.files:
        yield from kind.files(places, request)
    elif kind.manifest:
        for place in places:
            yield from kind.manifest(place, request)
    elif kind.shard:
        for place in places:
            shard = kind.shard(name=redact(place), weight=1, place=place, source_config=request.source, stored=True)
            yield from (row.entry for row in shard.rows(request))


def _places(matches: list[str], kind: SourceType, config: SourceConfig, passed_over: Counter[str]) -> list[str]:
    """Of one path or glob."""
    if not kind.manifest:
        suffixes = data_suffixes(kind.suffixes, config, lambda usual: any(has_suffix(one, usual) for one in matches))
        return data_among(matches, suffixes, passed_over)
    places = []
    for place in matches:
        found = manifests_in(place, kind) if kind.in_folder and os.path.isdir(place) else [place]
        if not found:
            raise FeatstatsError(f"The folder {place} holds no {kind.in_folder[0]}. Give the manifest itself.")
        places += found
    return places


def _locate(config: SourceConfig, stored: bool, key: str) -> Source:
    if config.type is not None and config.type not in SOURCES:
        raise ConfigError(f"{key}.type: unknown type '{config.type}'. {suggest(config.type, SOURCES)}")
    matches = expand(config.path, config, f"{key}.path")
    for pattern in config.path:
        refuse_partial_dump(pattern)
    name = config.type or detect_type([place for found in matches for place in found], config, stored, key)
    kind = SOURCES[name]
    passed_over = Counter[str]()
    places = [place for found in matches for place in _places(found, kind, config, passed_over)]
    given = config.model_dump(exclude_defaults=True, exclude={"key"} if config.key == DEFAULT_KEY else None)
    for option in given.keys() - {*_FOR_EVERY_TYPE, *kind.options}:
        raise ConfigError(f"{key}.{option}: a {name} source has no such option. It has: {first_few(kind.options, 9)}.")
    for role in (config.columns.model_dump(exclude_none=True) if config.columns else {}).keys() - set(kind.roles):
        raise ConfigError(f"{key}.columns.{role}: a {name} source has no such role. It has: {first_few(kind.roles)}.")
    if kind.stored != stored and not kind.either:
        raise (needs_front_end if stored else needs_no_front_end)(f"{key}: a {name} source")
    if config.root and not is_url(config.root) and not os.path.isdir(config.root):
        raise FeatstatsError(f"{key}.root: there is no folder {config.root}.")
    for place in places:
        runs = kind.shard or (name == "files" and has_suffix(place, kind.suffixes))
        if (is_url(place) and kind.is_local) or (is_command(place) and not runs):
            raise ConfigError(f"{key}.path: this {name} source must be local, but is {redact(place)}.")
    shown = config.name or first_few(map(redact, config.path), 1)
    if kind.shard:
        places = _shard_files(places, kind, config, passed_over)
    if name == "webdataset" and not config.type:
        _refuse_tarred_set(places, key)
    if stored and "feature_axis" in kind.options and not config.gives_axis:
        entries = _entries(places, kind, Request(config, NeededLabels(), stored))
        refuse_unclear_axis(entries, config, key, is_kaldi=name == "kaldi_features")
    return Source(config, shown, name, places, stored, passed_over)


def locate(configs: list[SourceConfig], *, stored: bool, key: str = "data.sources") -> list[Source]:
    """`stored` says that the config has no front end."""
    return [_locate(config, stored, f"{key}.{index}") for index, config in enumerate(configs)]
