"""Which folder of saved progress belongs to a run."""

import json
import shutil
from pathlib import Path

from featstats_pl.base.digests import digest
from featstats_pl.data.prepared import PreparedData
from featstats_pl.frontends.probe import Probe, same_values
from featstats_pl.io.staging import PRIVATE, writing_to
from featstats_pl.output.result import FORMAT_VERSION
from featstats_pl.passes.job import Job

_PROBE_FILE = "probe.json"


def saved_progress_of(job: Job, prepared: PreparedData) -> Path:
    """On rank 0. Its name stands for all but the input that decides a task's tally."""
    config, tokens = job.config, job.config.stats.tokens
    key = digest(
        prepared.describe_frontend(),
        prepared.code,
        [arguments for _, arguments in prepared.user_code.values()],
        prepared.reader.settings,
        tokens and (tokens.column, tokens.tokenizer),
        config.stats.covariance,
        config.output.report or config.output.table,
        job.dumping,
    )
    if tokens and tokens.size:
        key = digest(key, tokens.size)
    if job.dumping and config.dump.format == "text":  # which may hold one column alone
        key = digest(key, "text", tokens and tokens.chosen_column)
    folder = job.folder / PRIVATE / "progress" / f"{key}.{FORMAT_VERSION}"
    with writing_to(job.folder):
        if job.recompute:
            shutil.rmtree(folder, ignore_errors=True)
        if probe := prepared.frontend and prepared.frontend.probe():
            _tie_to_values(folder, probe)
    return folder


def _tie_to_values(folder: Path, probe: Probe) -> None:
    """A module may give other values though the user's code is the same, if a library has changed."""
    try:
        same = same_values(json.loads((folder / _PROBE_FILE).read_text())["probe"], probe)
    except (FileNotFoundError, ValueError, KeyError):
        same = False
    if not same:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / _PROBE_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, "probe": probe}))
