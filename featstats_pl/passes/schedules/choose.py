"""Choosing a run's schedule."""

from featstats_pl.frontends.probe import same_values
from featstats_pl.passes.job import Run, Schedule
from featstats_pl.passes.schedules.own_loader import OwnLoader
from featstats_pl.passes.schedules.sampled import UntilPrecise
from featstats_pl.passes.schedules.whole import WholeCorpus


def schedule_for(run: Run) -> Schedule:
    job, config, pipeline = run.job, run.job.config, run.pipeline
    settings = (
        config.stats,
        config.data.seed,
        config.data.temperature,
        config.output.report,
        config.output.table,
        job.dumping,
    )
    filters = config.data.filters, pipeline.excluded.record
    run.ranks.require_same(
        {
            "front ends": pipeline.describe_frontend(),
            "code": run.result.code,
            "filters": filters,
            "parts": job.part,
            "settings": settings,
        }
    )
    if probe := run.result.probe:  # which rounding may move from machine to machine
        run.ranks.require_same({"front-end code": same_values(run.ranks.broadcast(probe) or {}, probe)})
    if config.data.sources:
        run.ranks.require_same({"inputs": pipeline.plan.order, "mixtures": pipeline.mixture})
    if job.schedule:
        return job.schedule(run)
    if not config.data.sources:
        return OwnLoader(run)
    return UntilPrecise(run, config.stats.tolerance, config.data.seed) if config.stats.tolerance else WholeCorpus(run)
