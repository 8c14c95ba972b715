"""The whole pass, from a session's ranks to the files. Every rank runs it."""

import logging
import time

from featstats_pl.data.pipeline import Pipeline
from featstats_pl.report.page import report_files
from featstats_pl.results.publish import publish
from featstats_pl.results.summary import summary_lines, warning_lines
from featstats_pl.results.verdict import check_error_budget, check_not_empty
from featstats_pl.run.bottleneck import describe_speed
from featstats_pl.run.engine import Engine
from featstats_pl.run.exact import ExactPass
from featstats_pl.run.job import Job
from featstats_pl.run.outcome import Outcome
from featstats_pl.run.own_pass import run_own_module
from featstats_pl.run.provenance import result_of
from featstats_pl.run.sampled import SampledPass
from featstats_pl.run.session import Session
from featstats_pl.run.summing import Sums

log = logging.getLogger(__name__)


def switched_off(pipeline: Pipeline) -> list[str]:
    config = pipeline.config
    names = [name for name, setting in config.data.augment if setting is not None]
    dither = ["dither"] if config.frontend and config.frontend.dither else []
    return dither + names + [f"{name} (by stats_args)" for name in config.data.stats_args]


def _read(engine: Engine, job: Job) -> Outcome:
    config, ranks = job.config, engine.session.ranks
    ranks.require_same(
        {"front ends": engine.pipeline.describe_frontend(), "filters": config.data.filters, "parts": job.part}
    )
    if config.data.class_path:
        return run_own_module(engine)
    ranks.require_same({"inputs": engine.pipeline.plan.inputs["outline"], "settings": (config.stats, config.data.seed)})
    if config.stats.tolerance:
        return SampledPass(engine, tolerance=config.stats.tolerance, seed=config.data.seed).run()
    return ExactPass(engine, job).run()


def run_stats_pass(pipeline: Pipeline, session: Session, job: Job) -> None:
    """Rank 0 must have claimed `job.folder`. It returns on the other ranks before the files are written."""
    config, started = job.config, time.perf_counter()
    engine = Engine(pipeline, session, Sums(config.stats.tokens, config.output.report))
    outcome = _read(engine, job)
    if not session.ranks.is_first:
        return
    result, seconds = result_of(outcome, pipeline, job), time.perf_counter() - started
    if not job.part:  # a part may be empty, or hold more than its share of the bad items; `merge` judges the whole
        check_error_budget(result)
        check_not_empty(result)
    for line in warning_lines(result):
        log.warning("%s", line)
    extras = (lambda: report_files(result)) if config.output.report and not job.part else dict
    written = publish(result, job.folder, extras=extras, shards=outcome.dump_files())
    outcome.after_publishing()
    more = {
        "Switched off": ", ".join(switched_off(pipeline)) or "nothing was on",
        "Time": describe_speed(engine, seconds),
    }
    log.info("%s", "\n".join(summary_lines(result, job.folder, written, more)))
