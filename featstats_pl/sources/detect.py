"""A source's type, where its path shows it."""

import os
import re
from itertools import islice

from featstats_pl.sources.json_records import records
from featstats_pl.sources.paths import LIST_SUFFIXES, has_suffix, walk
from featstats_pl.sources.table import SOURCES
from featstats_pl.text import lines

_FILES_LOOKED_AT = 2000


def _by_suffix(place: str) -> str | None:
    return next((name for name, kind in SOURCES.items() if kind.suffixes and has_suffix(place, kind.suffixes)), None)


def _of_folder(folder: str, stored: bool) -> str | None:
    children = os.listdir(folder)
    names = [os.path.basename(os.path.abspath(folder)), *children]
    scripts = [script for script in ("wav.scp", "feats.scp") if script in children]
    if scripts:
        return _by_suffix(scripts[-1 if stored else 0])
    corpora = {
        "librispeech": "LibriSpeech" in names,
        "tedlium": "TEDLIUM_release-3" in names,
        "mustc": any(re.fullmatch(r"en-\w\w", name) for name in names) and _holds_mustc(folder, children),
    }
    found = {name for name, present in corpora.items() if present}
    if not found:
        kinds = {name: kind for name, kind in SOURCES.items() if kind.manifest is None}
        suffixes = tuple(suffix for kind in kinds.values() for suffix in kind.suffixes)
        found = {str(_by_suffix(path)) for path in islice(walk(folder, suffixes), _FILES_LOOKED_AT)}
        found = {name for name in found if kinds[name].stored == stored} or found
    return found.pop() if len(found) == 1 else None


def _holds_mustc(folder: str, children: list[str]) -> bool:
    return any(os.path.isdir(os.path.join(folder, child, "data/train/txt")) for child in ("", *children))


def _of_json(path: str, stored: bool) -> str | None:
    _, record = next(records(path), (0, {}))
    if "audio_filepath" in record:
        return "nemo"
    if "files" in record:
        return "caiman"
    if record.keys() & {"recording", "features", "sources", "tracks", "storage_type", "supervisions"}:
        return "lhotse_features" if stored else "lhotse"
    return None


def detect_type(place: str, stored: bool) -> str | None:
    """`stored` says that the config has no front end, which decides for a place that has audio and features."""
    if os.path.isdir(place):
        return _of_folder(place, stored)
    if (by_suffix := _by_suffix(place)) or not os.path.isfile(place):
        return by_suffix
    name = place.lower().removesuffix(".gz")
    if name.endswith((".json", ".jsonl", ".ndjson")):
        return _of_json(place, stored)
    if name.endswith(LIST_SUFFIXES):
        listed = _by_suffix(next(lines(place), (0, ""))[1].strip('"'))
        return listed if listed and not SOURCES[listed].manifest else None
    return None
