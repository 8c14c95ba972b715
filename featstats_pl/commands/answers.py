"""What `--json` says of a result. docs/pipelines.md lists the keys."""

import os
from collections.abc import Iterable
from pathlib import Path

from featstats_pl.commands.json_output import Answer
from featstats_pl.output.findings import Finding
from featstats_pl.output.folder.owned_file import DUMP
from featstats_pl.output.folder.ownership import Ownership
from featstats_pl.output.folder.publish import Published
from featstats_pl.output.result import StoredResult


def paths_of(folder: Path, names: Iterable[str]) -> list[str]:
    return sorted({os.path.normpath(folder / name) for name in names})


def listed(findings: dict[str, list[Finding]]) -> list[Answer]:
    """`findings` are keyed as `StoredResult.by_folder`."""
    return [
        {
            "title": finding.title,
            "detail": finding.detail,
            "remedy": finding.remedy,
            "examples": finding.examples,
            "list": finding.list_file or None,
            "output": prefix.removesuffix("/") or None,
        }
        for prefix, some in findings.items()
        for finding in some
    ]


def answer_of(result: StoredResult, folder: Path, published: Published | None) -> Answer:
    """`published` is None on the other nodes of a job, which write nothing."""
    tally = result.tally
    answer: Answer = {
        "utterances": tally.utterances,
        "frames": tally.frames,
        "seconds": tally.seconds,
        "skipped": len(tally.skips),
        "filtered": tally.filtered,
        "sampled": bool(result.sample),
        "part": result.part,
    }
    if published:
        # A dump that was still current has not been written again.
        shards = Ownership(folder).present(DUMP) if result.command == "dump" else ()
        answer["findings"] = listed(published.findings)
        answer["files"] = paths_of(folder, [*published.names, *shards])
    return answer
