"""Choosing a job's schedule."""

from featstats_pl.config.espnet_stage import wants_stage
from featstats_pl.passes.espnet.stage import EspnetDryRun, EspnetStage
from featstats_pl.passes.job import Job
from featstats_pl.passes.schedules.base import Schedule
from featstats_pl.passes.schedules.dry_run import DryRun
from featstats_pl.passes.schedules.loader_sample import LoaderSample
from featstats_pl.passes.schedules.own_loader import OwnLoader
from featstats_pl.passes.schedules.sampled import UntilPrecise
from featstats_pl.passes.schedules.whole import WholeCorpus


def schedule_for(job: Job) -> type[Schedule]:
    if job.purpose == "dry run":
        return EspnetDryRun if wants_stage(job.config) else DryRun
    if not job.config.data.sources:
        return LoaderSample if job.purpose == "sample" else OwnLoader
    if job.purpose == "sample" or job.config.stats.tolerance:
        return UntilPrecise
    return EspnetStage if wants_stage(job.config) else WholeCorpus
