"""A source's type, where its path shows it. `stored` says that the config has no front end."""

import glob
import os
import re
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import islice

from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.fetch import is_command, looks_like_command
from featstats_pl.io.remote import is_url
from featstats_pl.io.text import printable
from featstats_pl.sources.addresses import is_inside_a_file
from featstats_pl.sources.entry import Request
from featstats_pl.sources.kinds import SOURCES, SourceType
from featstats_pl.sources.manifests.files import is_table
from featstats_pl.sources.paths import (
    HEADERLESS_SUFFIXES,
    LIST_SUFFIXES,
    VIDEO_SUFFIXES,
    format_of,
    has_suffix,
    in_order,
    walk,
)
from featstats_pl.sources.resolver import Resolver, names_in
from featstats_pl.sources.rows.delimited import has_columns, holds_tokens
from featstats_pl.sources.rows.json_records import is_empty, is_json, records
from featstats_pl.sources.rows.nested import has_list_of_rows
from featstats_pl.sources.shard import NeededLabels

_FILES_LOOKED_AT = 2000
_TYPES = {suffix: name for name, kind in SOURCES.items() for suffix in kind.suffixes}
_TYPES |= {".npz": "npy"} | dict.fromkeys(HEADERLESS_SUFFIXES, "files")
# Such files often lie beside other data, as checkpoints, statistics or caches. So other files decide first.
_WEAK_SUFFIXES = (".npz", ".arrow", *SOURCES["torch"].suffixes, *SOURCES["hdf5"].suffixes, *HEADERLESS_SUFFIXES)
_WEAK_SUFFIXES += VIDEO_SUFFIXES
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz")
_STRONG_SUFFIXES = (*(_TYPES.keys() - _WEAK_SUFFIXES), *LIST_SUFFIXES, *_JSON_SUFFIXES)


def _by_suffix(place: str) -> str | None:
    place = redact(place).lower()
    return next((name for suffix, name in _TYPES.items() if place.endswith(suffix)), None)


def manifests_in(folder: str, kind: SourceType) -> list[str]:
    matches = (in_order(glob.glob(os.path.join(glob.escape(folder), pattern))) for pattern in kind.in_folder)
    return next(filter(None, matches), [])


def _by_files(folder: str, stored: bool) -> set[str]:
    @cache
    def is_result(inner: str) -> bool:
        """An output folder inside the source, which the plan leaves out."""
        if len(inner) <= len(folder.rstrip("/")):
            return False
        return os.path.exists(os.path.join(inner, "stats.json")) or is_result(os.path.dirname(inner))

    suffixes = tuple(suffix for suffix, name in _TYPES.items() if SOURCES[name].manifest is None)
    paths = list(islice(walk(folder, suffixes), _FILES_LOOKED_AT))
    paths = [path for path in paths if path.count("/") > 100 or not is_result(os.path.dirname(path))] or paths
    strong, weak = Counter[str](), Counter[str]()
    by_content: dict[str, str] = {}  # the first shard of a kind shows whether its suffix misleads
    for path in paths:
        name = str(_by_suffix(path))
        if SOURCES[name].shard and name not in by_content:
            by_content[name] = found if (found := format_of(path)) in ("webdataset", "parquet") else name
        (weak if has_suffix(path, _WEAK_SUFFIXES) else strong)[by_content.get(name, name)] += 1
    many = {name for name, count in weak.items() if 2 * count >= max(strong.values(), default=0)}
    fitting = [{name for name in names if SOURCES[name].stored == stored} for names in (strong, many)]
    return fitting[0] or fitting[1] or set(strong) or many or ({"table"} if glob.glob(f"{folder}/*.km") else set())


def _of_folder(folder: str, stored: bool) -> set[str]:
    children = os.listdir(folder)
    names = [os.path.basename(os.path.abspath(folder)), *children]
    scripts = [script for script in ("wav.scp", "feats.scp") if script in children]
    if scripts:
        return {_TYPES[scripts[-1 if stored else 0]]}
    if stored and "stats.json" in children:  # a dump, whose files of statistics must not pass for its data
        for suffix, name in {"tar": "webdataset", "km": "table"}.items():
            if any(re.fullmatch(rf".*\d_\d+\.{suffix}", child) for child in children):
                return {name}
    lhotse = "lhotse_features" if stored else "lhotse"
    corpora = {
        "librispeech": "LibriSpeech" in names,
        "tedlium": "TEDLIUM_release-3" in names,
        "mustc": any(re.fullmatch(r"en-\w\w", name) for name in names) and _holds_mustc(folder, children),
        "nemo": bool(manifests_in(folder, SOURCES["nemo"])),
        lhotse: any(name.endswith(".tar") for name in children) and bool(manifests_in(folder, SOURCES[lhotse])),
    }
    return {name for name, present in corpora.items() if present} or _by_files(folder, stored)


def _holds_mustc(folder: str, children: list[str]) -> bool:
    return any(os.path.isdir(os.path.join(folder, child, "data/train/txt")) for child in ("", *children))


def _of_json(path: str, request: Request) -> str | None:
    if has_list_of_rows(path, request):
        return "table"
    _, record = next(records(path), (0, {}))
    if record.keys() & {"audio_filepath", "audio_filename"}:
        has_own_columns = request.source.columns or request.source.column
        is_recording = "segments" in record and "duration" not in record
        return "table" if has_own_columns or is_recording or request.stored else "nemo"
    if "files" in record and not request.source.payload_column:
        return "caiman"
    is_cut = record.keys() & {"recording", "sources", "tracks", "storage_type", "supervisions"} or (
        isinstance(record.get("features"), dict) or record.get("type") == "PaddingCut"
    )
    if is_cut and not request.source.payload_column:
        return "lhotse_features" if request.stored else "lhotse"
    return "table" if record else None


def _of_text(place: str, request: Request) -> str | None:
    """For a manifest or a list under any name, such as filelist.train."""
    config = request.source
    if is_empty(place):
        raise FeatstatsError(f"{printable(place)} is empty, so it lists no utterances.")
    if is_json(place):
        return _of_json(place, request)
    if has_suffix(place, _JSON_SUFFIXES):
        return "table" if has_columns(place, request) else _of_json(place, request)
    first = next(names_in(place), (0, ""))[1]
    is_list = has_suffix(place, LIST_SUFFIXES)
    if config.payload_column or is_table(place) or holds_tokens(place, request):
        return "table"
    listed = _by_suffix(first)
    if not listed and is_inside_a_file(first):
        return "npy" if request.stored else "files"
    if listed and SOURCES[listed].files:
        return listed
    if is_list and (not listed or SOURCES[listed].shard) and not looks_like_command(first):
        listed = format_of(Resolver(place, config).file(first, 1)) or listed
    if is_list and listed in SOURCES and (SOURCES[listed].shard or SOURCES[listed].files):
        return listed
    return "table" if config.columns or has_columns(place, request) else None


def _of_file(place: str, request: Request) -> str | None:
    name = redact(place).lower().removesuffix(".gz")
    by_name = format_of(place) or _by_suffix(place)
    if is_command(place) or by_name not in (None, "fairseq", "ark"):
        return by_name
    if by_name == "ark" or name.endswith((".scp", ".ark")):
        return "kaldi_features" if request.stored else "kaldi"
    if name.endswith(".csv") or (by_name and (is_json(place) or has_columns(place, request))):
        return "table"
    if by_name or name.endswith(LIST_SUFFIXES + _JSON_SUFFIXES):
        return by_name or _of_text(place, request)
    with suppress(FeatstatsError):  # it need not be text
        return _of_text(place, request) if is_url(place) or os.path.isfile(place) else None
    return None


def detect_type(places: list[str], config: SourceConfig, stored: bool, key: str) -> str:
    one_of_each_suffix = {os.path.splitext(redact(place))[1].lower(): place for place in reversed(places)}
    strong, weak = set[str](), set[str]()
    for place in one_of_each_suffix.values():
        if os.path.isdir(place):
            strong |= _of_folder(place, stored)
            continue
        try:
            if name := _of_file(place, Request(config, NeededLabels(), stored)):
                (strong if name != "table" and has_suffix(place, _STRONG_SUFFIXES) else weak).add(name)
        except FeatstatsError:
            if len(one_of_each_suffix) == 1:  # among other files, it may be a mere note
                raise
    found = strong or weak - {"table"} or weak
    if len(found) != 1:
        shows = "holds data of several types" if found else "does not show its type"
        choices = ", ".join(sorted(found) or SOURCES)
        raise ConfigError(f"{key}: {printable(redact(places[0]))} {shows}. Set type to one of: {choices}.")
    return found.pop()
