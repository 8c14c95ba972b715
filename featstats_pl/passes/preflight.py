"""What must hold before any audio is read: the ranks agree, and the result can be written."""

import os

from featstats_pl.cluster.ranks import Ranks
from featstats_pl.data.prepared import PreparedData
from featstats_pl.frontends.probe import same_values
from featstats_pl.output.folder.publish import refuse_clashes
from featstats_pl.output.report.page import REPORT_FILE
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.dump.layout import shard_paths
from featstats_pl.passes.dump.values import check_one_codebook
from featstats_pl.passes.job import Job
from featstats_pl.stats.tokens import CODEBOOK


def require_same_job(job: Job, prepared: PreparedData, planned: StoredResult, ranks: Ranks) -> None:
    config = job.config
    settings = (
        config.stats,
        config.data.seed,
        config.data.temperature,
        config.output.report,
        config.output.table,
        job.dumping and config.dump,
    )
    ranks.require_same(
        {
            "front ends": prepared.describe_frontend(),
            "code": planned.code,
            "filters": (config.data.filters, prepared.excluded.record),
            "parts": job.part,
            "settings": settings,
        }
    )
    if planned.probe:  # which rounding may move from machine to machine
        ranks.require_same({"front-end code": same_values(ranks.broadcast(planned.probe) or {}, planned.probe)})
    if config.data.sources:
        ranks.require_same({"inputs": prepared.plan.order, "mixtures": prepared.mixture})


def input_files(job: Job, prepared: PreparedData) -> list[str]:
    """Those that the result's provenance does not name."""
    places = [place for source in prepared.sources for place in source.places]
    return [*places, job.config_file] if job.config_file else places


def check_folder(job: Job, prepared: PreparedData, planned: StoredResult) -> None:
    """Only with the front end built are the files' names known, and whether a dump there is of the same one."""
    outputs = prepared.reader.outputs
    shards = [os.path.relpath(path, job.folder) for path in shard_paths(job, outputs) if job.dumping]
    if job.dumping:
        check_one_codebook(len(prepared.reader.codebook_sizes), job.config)
    if job.config.stats.tokens and job.config.stats.tokens.column == "all":
        # How many there are may show only in the data, but only those that are there can be in the way.
        outputs = tuple({f"{CODEBOOK}0", *(path.name for path in job.folder.glob(f"{CODEBOOK}[0-9]*"))})
    report_file = REPORT_FILE if job.config.output.report else None
    inputs = input_files(job, prepared)
    refuse_clashes(planned, job.folder, outputs, report_file=report_file, shards=shards, inputs=inputs)
