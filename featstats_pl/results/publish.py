"""Writing a result's files into its folder, and removing those of ours that it outdates."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from featstats_pl.errors import ConfigError, FeatstatsError
from featstats_pl.formats.table import FORMATS, check_format_names
from featstats_pl.formats.tokens import token_files
from featstats_pl.formats.writers import Files, Refused
from featstats_pl.results.encoding import encode, encode_in_lines
from featstats_pl.results.result import STATS_FILE, Result
from featstats_pl.results.staging import PRIVATE, Staging, claimed, staged

SKIPPED_FILE = "skipped.jsonl"
REFUSED = "refused"
_LEDGER = f"{PRIVATE}/files.json"


def _ours(folder: Path) -> list[str]:
    """What earlier runs wrote here."""
    try:
        return [str(name) for name in json.loads((folder / _LEDGER).read_text())["files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _commit(staging: Staging, ours: list[str], remove: list[str]) -> None:
    staging.write(_LEDGER, encode({"format_version": 1, "files": sorted(set(ours))}))
    staging.commit(remove)


def _skipped_lines(result: Result) -> Iterator[bytes]:
    for skip in sorted(result.tally.skips, key=lambda skip: skip[:3]):
        yield encode({"id": skip.id, "place": skip.place, "reason": skip.reason}) + b"\n"


def _stage(staging: Staging, files: Files) -> None:
    for name, content in files.items():
        staging.write(name, content)


def _stage_result(staging: Staging, result: Result, prefix: str = "") -> None:
    staging.write(prefix + SKIPPED_FILE, _skipped_lines(result))
    staging.write(prefix + STATS_FILE, encode_in_lines(result.record()))


def _stage_formats(staging: Staging, result: Result, formats: list[str]) -> None:
    if tokens := result.settings.get("tokens"):
        try:
            _stage(staging, token_files(result.tally.tokens, tokens))
        except Refused as refusal:
            raise Refused(f"The vocabulary cannot be pruned: {refusal}.") from None
    for name in dict.fromkeys(formats):
        try:
            _stage(staging, FORMATS[name](result.moments, result.tally.groups))
        except Refused as refusal:
            raise Refused(f"The {name} format is refused: {refusal}.") from None


def _keep_refused(result: Result, folder: Path) -> None:
    kept = folder / REFUSED
    with staged(folder) as staging:
        _stage_result(staging, result, f"{REFUSED}/")
        _commit(staging, _ours(folder) + staging.names, _of_refused(kept))


def _of_refused(kept: Path) -> list[str]:
    """What `export` or `report` added to a refused result."""
    names = [*_ours(kept), _LEDGER, f"{PRIVATE}/lock"] if kept.is_dir() else []
    return [f"{REFUSED}/{name}" for name in names]


def publish(
    result: Result, folder: Path, *, extras: Callable[[], Files] = dict, shards: Files | None = None
) -> list[str]:
    """Write `result.formats` and the result itself into a claimed folder. Returns the names.

    `extras` gives more files that belong to this result. `shards` go in with them, but no later run removes those.
    """
    kept = folder / REFUSED
    try:
        with staged(folder) as staging:
            if result.part is None:
                if (field := result.settings.get("group_by")) and not result.tally.groups:
                    raise Refused(f"stats.group_by: no utterance has a field '{field}'.")
                _stage_formats(staging, result, result.formats)
            _stage(staging, extras())
            _stage(staging, shards or {})
            _stage_result(staging, result)
            written, vocabulary = list(staging.names), (result.settings.get("tokens") or {}).get("vocabulary")
            inputs = {name for name in (*written, *_ours(folder)) if vocabulary and _is_same(folder / name, vocabulary)}
            if inputs & set(written):
                raise Refused(f"The vocabulary {vocabulary} would be overwritten. Use another output.dir.")
            outdated = set(_ours(folder)) - set(written) - inputs
            ours = [name for name in written if name not in (shards or {})]
            _commit(staging, ours, [*sorted(outdated), *_of_refused(kept)])
    except Refused as refusal:
        _keep_refused(result, folder)
        advice = f" For another format: featstats export {kept} --formats NAME" if result.tally.moments else ""
        raise FeatstatsError(f"{refusal} The result is kept in {kept}.{advice}") from None
    for empty in (kept / PRIVATE, kept):
        with suppress(OSError):
            empty.rmdir()
    return written


def _is_same(path: Path, other: str) -> bool:
    return path.exists() and os.path.exists(other) and path.samefile(other)


def add_files(result: Result, folder: Path, formats: list[str], extras: Files) -> list[str]:
    """More files for the result that `folder` holds. Returns their names."""
    with staged(folder) as staging:
        if formats:
            _stage_formats(staging, result, formats)
        _stage(staging, extras)
        written = list(staging.names)
        _commit(staging, _ours(folder) + written, [])
    return written


def checked_formats(names: list[str]) -> list[str]:
    try:
        check_format_names(names)
    except ValueError as error:
        raise ConfigError(f"formats: {error}") from None
    return names


def save(result: Result, folder: Path, formats: list[str]) -> None:
    result = replace(result, formats=checked_formats(formats))
    with claimed(folder):
        publish(result, folder)
