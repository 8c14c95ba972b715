"""`check`: do the statistics in a folder still fit this config and this data?"""

import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from featstats_pl.base.differences import Names
from featstats_pl.base.errors import FailedCheck
from featstats_pl.cluster.layout import RankLayout
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.schema import Config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.output.folder.verify import file_problems
from featstats_pl.output.identity import frontend_differences, setting_differences
from featstats_pl.output.reference import FOREIGN
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.fit import run_job
from featstats_pl.passes.inputs import InputChanges, input_changes
from featstats_pl.passes.job import Job
from featstats_pl.passes.module import StatsModule
from featstats_pl.passes.provenance import provenance
from featstats_pl.passes.schedules.loader_sample import LoaderSample
from featstats_pl.passes.schedules.sampled import UntilPrecise
from featstats_pl.stats.sampling import Estimate

log = logging.getLogger(__name__)

SLACK = 0.02  # in deviations: float32 files, or another toolkit's decoder and resampler

RunPass = Callable[[Job, PreparedData], StatsModule]


def _fresh_sample(config: Config, prepared: PreparedData, run_pass: RunPass) -> tuple[dict[str, Estimate], float]:
    """(the estimate for each output, more slack that it needs)."""
    bare = {
        "stats": config.stats.model_copy(update={"covariance": False}),
        "output": config.output.model_copy(update={"report": False, "table": False}),
    }
    schedule = run_pass(Job(config.model_copy(update=bare), writes=False, purpose="sample"), prepared).schedule
    assert isinstance(schedule, UntilPrecise | LoaderSample)
    return schedule.estimator.estimates(), schedule.slack


def _own_error(result: StoredResult) -> float:
    """How far stored statistics may lie from the corpus's because they are a sample themselves."""
    if not result.sample:
        return 0.0
    return float(result.sample.get("tolerance") or 4 / math.sqrt(result.sample["drawn"]))


def _sample_problems(result: StoredResult, estimate: Estimate, slack: float, prepared: PreparedData) -> Iterator[str]:
    if len(estimate.mean) != len(result.mean):
        yield f"the statistics have {len(result.mean)} bins, but the features have {len(estimate.mean)}"
        return
    slack += SLACK + _own_error(result)
    tiny = 1e-6 * np.maximum(abs(result.mean), 1e-6)  # a constant bin's rounding
    ratio = np.maximum(np.sqrt(estimate.var), tiny) / np.maximum(result.std, tiny)
    mean = (estimate.mean - result.mean) / np.maximum(result.std, tiny / SLACK)
    excess = np.maximum(abs(mean) - estimate.mean_error * ratio, abs(np.log(ratio)) - np.log1p(estimate.std_error))
    worst, sample = int(excess.argmax()), f"fresh sample{f' of {result.output}' if result.output else ''}"
    if excess[worst] <= slack:
        log.info(
            "A %s normalises to means of %.2f to %.2f and deviations of %.2f to %.2f, within its error.",
            *(sample, mean.min(), mean.max(), ratio.min(), ratio.max()),
        )
        return
    yield (
        f"a {sample} does not normalise to 0 and 1 in {(excess > slack).sum()} of {len(mean)} bins: bin {worst} "
        f"gets mean {mean[worst]:.2f} and deviation {ratio[worst]:.2f}{_scale_hint(estimate, result, prepared)}"
    )


def _scale_hint(estimate: Estimate, result: StoredResult, prepared: PreparedData) -> str:
    axis = prepared.reader.axis
    decibels = abs(np.median(estimate.mean - result.mean)) * axis["decibels"] if axis else 0
    return ". The shift is that of audio scaled by 32768 on one side only" if abs(decibels - 90.3) < 9 else ""


def sample_problems(stored: StoredResult, job: Job, prepared: PreparedData, run_pass: RunPass) -> Iterator[str]:
    """Reads a fresh sample, and holds the statistics against it."""
    with_moments = [one for one in stored.by_folder.values() if one.tally.moments]
    if not with_moments or not job.config.stats.of_values:
        return
    estimates, slack = _fresh_sample(job.config, prepared, run_pass)
    for result in with_moments:
        if estimate := estimates.get(result.output or ""):
            yield from _sample_problems(result, estimate, slack, prepared)
        else:
            yield "the front end gives other outputs" if estimates else "no data is left to sample"


def as_stored(stored: StoredResult, config: Config, folder: Path) -> Config:
    """Digests cover the groups that a run looked up, so the same are looked up. Their cache is in `folder`."""
    group_by = stored.settings.get("group_by") if config.data.sources else None
    changes = {
        "stats": config.stats.model_copy(update={"group_by": group_by}),
        "output": config.output.model_copy(update={"dir": str(folder)}),
    }
    return config.model_copy(update=changes)


def data_changes(stored: StoredResult, job: Job, prepared: PreparedData, ranks: Ranks, names: Names) -> InputChanges:
    """Of one of our own results. The config of `prepared` is `as_stored`. Every rank must call it."""
    found = setting_differences(stored, provenance(job, prepared), names)
    if found or "sources" not in stored.inputs or not job.config.data.sources:
        return InputChanges(found, certain=False)
    return input_changes(stored, prepared, ranks, names)


def check(stored: StoredResult, folder: Path, config: Config, name: str) -> None:
    """`stored` was loaded from `folder`, which the user knows as `name`."""
    problems = list[str]()
    if stored.command == FOREIGN:
        log.info("%s holds no stats.json, so only a fresh sample can be checked.", name)
        job, prepared = Job(config), PreparedData(config)
    else:
        stats = config.stats.model_copy(update={"max_utterances": stored.settings.get("max_utterances")})
        job = Job(config.model_copy(update={"stats": stats}))
        prepared, names = (
            PreparedData(as_stored(stored, job.config, folder.parent if stored.output else folder)),
            (name, "the config"),
        )
        problems += frontend_differences(stored, provenance(job, prepared), names)
        problems += data_changes(stored, job, prepared, Ranks(), names).found
        problems += file_problems(stored, folder)
    problems += sample_problems(stored, job, prepared, lambda job, prepared: run_job(job, RankLayout(), prepared))
    if reasons := list(dict.fromkeys(problems)):
        listed = "".join(f"\n  - {reason}" for reason in reasons)
        raise FailedCheck(
            f"The statistics in {name} do not fit:{listed}\n"
            "Run `featstats fit` again, once any file of another tool is moved out.",
            {"fits": False, "reasons": reasons},
        )
    log.info("The statistics in %s fit this config and data.", name)
