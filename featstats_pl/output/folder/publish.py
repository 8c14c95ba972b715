"""Writing a result's files into its folder. `ownership.py` decides what becomes of the files that are there."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from featstats_pl.base.errors import ConfigError, FeatstatsError, suggest
from featstats_pl.io.staging import Staging, Written, claimed, staged
from featstats_pl.output.details import DETAILS_FILE, Details
from featstats_pl.output.encoding import encode, encode_in_lines
from featstats_pl.output.findings import Finding
from featstats_pl.output.folder.neighbours import ownership_for, refuse_other_front_end
from featstats_pl.output.folder.owned_file import DUMP, EXPORT
from featstats_pl.output.folder.ownership import Ownership
from featstats_pl.output.folder.presentation import presentations
from featstats_pl.output.folder.utterance_files import listed_findings
from featstats_pl.output.formats.table import BEYOND_MOMENTS, FORMATS, needs_count
from featstats_pl.output.formats.tokens import codebooks_in
from featstats_pl.output.formats.writers import Files, Refused
from featstats_pl.output.result import STATS_FILE, StoredResult, note_published
from featstats_pl.stats.tally import Tally

log = logging.getLogger(__name__)

SKIPPED_FILE = "skipped.jsonl"
REFUSED = "refused"
Report = Callable[[StoredResult, list[Finding]], Files]


def _skipped_lines(result: StoredResult) -> Iterator[bytes]:
    for skip in sorted(result.tally.skips, key=lambda skip: skip[:3]):
        yield encode({"id": skip.id, "place": skip.place, "reason": skip.reason}) + b"\n"


def _stage(staging: Staging, files: Files, prefix: str = "") -> None:
    for name, content in files.items():
        staging.write(prefix + name, content)


def _stage_result(staging: Staging, result: StoredResult, prefix: str = "") -> None:
    _stage(staging, {SKIPPED_FILE: _skipped_lines(result), STATS_FILE: encode_in_lines(result.record())}, prefix)


def _format_files(result: StoredResult, name: str) -> Files:
    try:
        if needs_count(name) and result.settings.get("counted") is False:
            raise Refused("it stores the number of frames, which these statistics lack")
        return FORMATS[name](result.moments, result.groups)
    except Refused as refusal:
        of_output = f" for {result.output}" if result.output else ""
        raise Refused(f"The {name} format is refused{of_output}: {refusal}.") from None


def _stage_formats(staging: Staging, whole: StoredResult) -> None:
    for prefix, result in {"": whole, **whole.by_folder}.items():
        for presentation in presentations(result):
            _stage(staging, presentation.files(result), prefix)
    for prefix, result in whole.by_folder.items():
        for name in dict.fromkeys(name for name in result.formats if name not in BEYOND_MOMENTS):
            _stage(staging, _format_files(result, name), prefix)


@contextmanager
def sparing_the_statistics() -> Iterator[None]:
    """Hours of counting must not be lost to a chart."""
    try:
        yield
    except Exception as error:
        log.warning("The report failed (%s: %s). The statistics are written all the same.", type(error).__name__, error)


def _stage_exports(staging: Staging, whole: StoredResult, owner: Ownership) -> list[str]:
    """The formats that `export` added to the last result, again. Returns their files' names."""
    names = list[str]()
    exported = owner.present(EXPORT)
    for prefix, result in whole.by_folder.items():
        for name, row in FORMATS.items():
            if any(prefix + file in exported for file in row.files):
                try:
                    files = {file: _whole(content) for file, content in _format_files(result, name).items()}
                except FeatstatsError as error:
                    log.warning("%s is not exported again. %s", staging.folder / prefix / row.file, error)
                    continue
                _stage(staging, dict(files), prefix)
                names += [prefix + file for file in files]
    return names


def _whole(content: bytes | Iterable[bytes]) -> bytes:
    return content if isinstance(content, bytes) else b"".join(content)


def _stage_reports(
    staging: Staging, whole: StoredResult, report: Report | None, owner: Ownership
) -> dict[str, list[Finding]]:
    found: dict[str, list[Finding]] = {}
    for prefix, result in whole.by_folder.items():
        with sparing_the_statistics():
            found[prefix], lists = listed_findings(result, owner, prefix)
            _stage(staging, lists, prefix)
            _stage(staging, report(result, found[prefix]) if report else {}, prefix)
    if report and codebooks_in(whole.tally):
        with sparing_the_statistics():
            _stage(staging, report(whole, []))
    return found


def _keep_refused(result: StoredResult, owner: Ownership) -> None:
    with staged(owner.folder) as staging:
        _stage_result(staging, replace(result, formats=[]), f"{REFUSED}/")
        owner.commit(staging, outdates=f"{REFUSED}/")


class Published(NamedTuple):
    names: list[str]
    findings: dict[str, list[Finding]]  # as `StoredResult.by_folder`


def _names(planned: StoredResult, outputs: Collection[str], report_file: str | None) -> list[str]:
    """Of the files that `publish` will write, but for the findings' lists, which take names that are free."""
    names = [STATS_FILE, SKIPPED_FILE]
    if planned.part:
        return names
    each = [*names, *filter(None, [report_file])]
    each += [name for one in presentations(replace(planned, tally=Tally())) for name in one.names(planned)]
    each += [file for name in planned.formats if name not in BEYOND_MOMENTS for file in FORMATS[name].files]
    if report_file and (planned.settings.get("tokens") or {}).get("column") == "all":
        names.append(report_file)
    return names + [os.path.join(output, name) for output in outputs or [""] for name in each]


def refuse_clashes(
    planned: StoredResult,
    folder: Path,
    outputs: Collection[str],
    *,
    report_file: str | None = None,
    shards: Collection[str] = (),
    inputs: Iterable[str] = (),
) -> None:
    """Raise if publishing would displace an input or another tool's file, or part a dump from its statistics.

    It needs only the result's provenance, so a pass can ask before it reads anything.
    """
    owner = ownership_for(planned, folder, inputs)
    names = [*_names(planned, outputs, report_file), *shards]
    owner.refuse_clashes(names)
    refuse_other_front_end(planned, owner, shards)


def publish(
    result: StoredResult,
    folder: Path,
    *,
    report: Report | None = None,
    shards: Mapping[str, Written | None] | None = None,
    more: Files | None = None,
    inputs: Iterable[str] = (),
) -> Published:
    """Write `result.formats`, a dump's `shards`, any `more` files and the result itself into a claimed folder.

    The counting is done by now, so a file that has got in the way since `refuse_clashes` is kept under another name,
    and a result that cannot go in is kept in `refused/`.
    """
    owner = ownership_for(result, folder, inputs)
    shards = shards or {}
    try:
        refuse_other_front_end(result, owner, shards)
        with staged(folder) as staging:
            roles = dict.fromkeys(shards, DUMP)
            found: dict[str, list[Finding]] = {}
            if result.part is None:
                _stage_formats(staging, result)
                _stage(staging, more or {})
                roles |= dict.fromkeys(_stage_exports(staging, result, owner), EXPORT)
                for name, output in result.outputs.items():
                    _stage_result(staging, output, f"{name}/")
                found = _stage_reports(staging, result, report, owner)
            if result.details:
                staging.write(DETAILS_FILE, (block.encoded() for block in result.details.blocks_in_order()))
            for name, shard in shards.items():
                if shard:
                    staging.take(name, shard)
            _stage_result(staging, result)
            written = [name for name in staging.digests if name != DETAILS_FILE]
            owner.commit(staging, roles, outdates="")
            note_published(folder)
    except Refused as refusal:
        _keep_refused(result, owner)
        kept = folder / REFUSED
        exportable = all(one.moments for one in result.tally.by_output.values())
        advice = f" For another format: featstats export {kept} --formats NAME" if exportable else ""
        raise FeatstatsError(f"{refusal} The result is kept in {kept}.{advice}") from None
    result.details = result.details and Details(((folder.absolute() / DETAILS_FILE, 0),))
    return Published(written, found)


def export_files(whole: StoredResult, formats: list[str]) -> Files:
    return {
        prefix + file: content
        for prefix, result in whole.by_folder.items()
        for name in formats
        for file, content in _format_files(result, name).items()
    }


def add_files(owner: Ownership, files: Files, role: str | None = None) -> None:
    """More files for a result, in a claimed folder."""
    owner.refuse_clashes(files)
    with staged(owner.folder) as staging:
        _stage(staging, files)
        owner.commit(staging, dict.fromkeys(files, role) if role else None)


def checked_formats(names: list[str], key: str = "formats", *, of_a_pass: bool = False) -> list[str]:
    for name in names:
        if name not in FORMATS and name not in BEYOND_MOMENTS:
            raise ConfigError(f"{key}: unknown format '{name}'. {suggest(name, [*FORMATS, *BEYOND_MOMENTS])}")
        if name in BEYOND_MOMENTS and not of_a_pass:
            raise ConfigError(f"{key}: {name} cannot be made from a result: {BEYOND_MOMENTS[name]}.")
    return names


def save(result: StoredResult, folder: Path, formats: list[str]) -> None:
    result = replace(result, formats=checked_formats(formats))
    with claimed(folder):
        refuse_clashes(result, folder, result.outputs)
        publish(result, folder)
