"""The files with a line for each utterance: the table, and the lists behind the findings."""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.output.details import Block, Details
from featstats_pl.output.encoding import encode
from featstats_pl.output.findings import Finding, findings, unusualness
from featstats_pl.output.folder.ownership import Ownership
from featstats_pl.output.formats.writers import Files, Refused
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.profile import Profile
from featstats_pl.stats.utterances import TRAITS

TABLE_FILE = "utterances.jsonl"


def _complete_details(result: StoredResult) -> Details | None:
    """Saved progress may lack its rows, and some of them would mislead."""
    details = result.details
    return details if details and details.count(result.output) == result.utterances else None


def table_files(result: StoredResult) -> Files:
    if not (details := _complete_details(result)):
        raise Refused("output.table: some utterances' rows are missing. Run fit again with --recompute.")
    how_unusual = unusualness(result)
    names_in = details.naming(result.output)

    def lines_of(block: Block) -> Iterator[tuple[int, bytes]]:
        ids, (_, groups, rows) = names_in(block), block.rows()
        columns = {"id": ids, "frames": rows["frames"].tolist(), "seconds": rows["seconds"].tolist()}
        columns |= {"source": [block.head["source"] or None] * len(ids), "group": groups}
        if result.tally.moments:
            measured = {name: rows[name] for name in (*TRAITS, "clipping", "bandwidth")}
            measured |= {"silence": rows["flat_frames"] / rows["frames"], "unusual": how_unusual(rows)}
            columns |= {"sample_rate": [rate or None for rate in rows["sample_rate"].tolist()]}
            columns |= {name: list(values.astype(np.float32)) for name, values in measured.items()}
        lines = (encode(dict(zip(columns, row, strict=True))) + b"\n" for row in zip(*columns.values(), strict=True))
        return zip(rows["order"].tolist(), lines, strict=True)

    return {TABLE_FILE: details.lines_in_order(result.output, lines_of)}


def _ids_where(details: Details, output: str | None, selects: Callable[[Array], Array]) -> Iterator[bytes]:
    names_in = details.naming(output)

    def lines_of(block: Block) -> Iterator[tuple[int, bytes]]:
        if len(chosen := np.flatnonzero(selects(block.values))):
            ids, rows = names_in(block), block.values
            yield from ((int(rows["order"][row]), f"{ids[row]}\n".encode()) for row in chosen)

    return details.lines_in_order(output, lines_of)


def _command(result: StoredResult, folder: Path, path: Path) -> str:
    """That leaves out the list's items, beside those that are left out already."""
    if result.config is None:
        return f"Add {path} to data.exclude."
    earlier = result.config["data"].get("exclude") or []
    lists = json.dumps([*earlier, str(path)], ensure_ascii=False) if earlier or str(path)[0] in "[{'\"" else str(path)
    words = ["featstats", "dump" if result.command == "dump" else "fit", "--config", str(folder)]
    words += [] if Path(result.config.get("output", {}).get("dir", "stats")) == folder else ["--output", str(folder)]
    return shlex.join([*words, f"data.exclude={lists}"])


def _name_for_list(kind: str, ids: bytes, owner: Ownership, prefix: str) -> tuple[str, bool]:
    """(the name, whether to write it). A list that has become the user's stays where their configs expect it."""
    for number in count(1):
        name = f"findings/{kind}{f'-{number}' * (number > 1)}.txt"
        path = owner.folder / prefix / name
        if not os.path.lexists(path) or (owner.is_unchanged(prefix + name) and not owner.is_input(prefix + name)):
            return name, True
        if path.is_file() and path.read_bytes() == ids:
            return name, False
    raise AssertionError("count has no end")


def listed_findings(result: StoredResult, owner: Ownership, prefix: str) -> tuple[list[Finding], Files]:
    """The findings, each with the name of its list and the command that uses it, and those lists."""
    found, files, details = list[Finding](), Files(), _complete_details(result)
    folder = owner.folder
    for finding in findings(result):
        if finding.selects and finding.examples and details:
            ids = b"".join(_ids_where(details, result.output, finding.selects))
            name, is_ours = _name_for_list(finding.kind, ids, owner, prefix)
            files |= {name: ids} if is_ours else {}
            command = "" if "data_module" in result.inputs else _command(result, folder, folder / prefix / name)
            finding = replace(finding, list_file=str(folder / prefix / name), command=command)
        elif finding.selects and finding.examples and result.tally.get(Profile):
            finding = replace(finding, remedy=f"{finding.remedy} To list them all, run fit with --recompute.")
        found.append(finding)
    return found, files
