"""What a result must get on with in its folder: its own inputs, and a dump."""

import os
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.io.staging import with_its_parts
from featstats_pl.output.folder.owned_file import DUMP
from featstats_pl.output.folder.ownership import Ownership
from featstats_pl.output.formats.table import FORMATS
from featstats_pl.output.formats.writers import Refused
from featstats_pl.output.identity import frontend_differences
from featstats_pl.output.result import StoredResult, holds_result


def _recorded_inputs(result: StoredResult) -> Iterator[str]:
    yield from result.settings.get("exclude_files") or ()
    if vocabulary := (result.settings.get("tokens") or {}).get("vocabulary"):
        yield vocabulary
    data = (result.config or {}).get("data", {})
    for source in chain.from_iterable(sources for key, sources in data.items() if key.endswith("sources")):
        yield from (os.path.join(result.working_directory or "", path) for path in source["path"])


def ownership_for(result: StoredResult, folder: Path, more_inputs: Iterable[str] = ()) -> Ownership:
    return Ownership(folder, chain(_recorded_inputs(result), more_inputs))


def _difference(home: Path, result: StoredResult) -> str | None:
    """Between the front end of the result in `home`, and this one's."""
    try:
        stored = StoredResult.load(home)
    except FeatstatsError:
        return f"{home} no longer records which"
    return "; ".join(frontend_differences(stored, result, (str(home), "this run"))[:3]) or None


def _dump_left_in(top: Path, owner: Ownership, replaced: set[str]) -> tuple[Path, list[str]] | None:
    """(the folder of the result that came with it, its shards). One stands for all, as each was held to the others."""
    for home in with_its_parts(top):
        paths = (os.path.abspath(home / name) for name, entry in owner.record_in(home).items() if entry.role == DUMP)
        if left := [os.path.relpath(path, top) for path in paths if path not in replaced and os.path.exists(path)]:
            return home, left
    return None


def refuse_other_front_end(result: StoredResult, owner: Ownership, shards: Collection[str] = ()) -> None:
    """Whoever reads a dump normalises it with the statistics beside it. `shards` are those about to be written."""
    folder = owner.folder
    if result.part and not shards:  # nothing goes beside a dump
        return
    top = folder.parent.parent if result.part else folder
    dump = _dump_left_in(top, owner, {os.path.abspath(folder / name) for name in shards})
    if dump and (difference := _difference(dump[0], result)):
        raise Refused(
            f"{top} holds a dump ({first_few(dump[1], 3)}) of another front end: {difference}. "
            "Use another output folder, or remove the dump."
        )
    if not shards:
        return
    # A whole dump replaces our statistics. A part leaves them, and nothing is known of another tool's.
    difference = _difference(top, result) if result.part and holds_result(top) else None
    homes = {os.path.dirname(name) for name in shards}
    files = [os.path.join(home, row.file) for home in sorted(homes) for row in FORMATS.values()]
    if result.part and not holds_result(top):
        unknown = [name for name in files if (folder / name).exists()]
    else:
        unknown = owner.strangers(files)
    if difference or unknown:
        what = f"statistics of another front end: {difference}"
        what = what if difference else f"{first_few(map(os.path.basename, unknown))}, of an unknown front end"
        raise Refused(f"{top} holds {what}. Dump into another output folder.")
