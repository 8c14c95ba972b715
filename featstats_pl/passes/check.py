"""`check`: do the statistics in a folder still fit this config and this data?"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from featstats_pl.base.differences import Names
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.cluster.layout import RankLayout
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.schema import Config
from featstats_pl.data.pipeline import Pipeline
from featstats_pl.data.reader import Task
from featstats_pl.output.folder.verify import file_problems
from featstats_pl.output.identity import frontend_differences, setting_differences
from featstats_pl.output.reference import FOREIGN
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.fit import run_job
from featstats_pl.passes.inputs import InputChanges, input_changes
from featstats_pl.passes.job import Job, Round, Run, Schedule
from featstats_pl.passes.provenance import provenance
from featstats_pl.passes.schedules.own_loader import shard_of_loader
from featstats_pl.passes.schedules.sampled import Estimator, Unit, UntilPrecise
from featstats_pl.stats.sampling import Estimate, Sampler, Stratum
from featstats_pl.stats.tally import Tally

log = logging.getLogger(__name__)

CONFIDENCE = 0.999
SLACK = 0.02  # in deviations: float32 files, or another toolkit's decoder and resampler
_UNSHUFFLED_SLACK = 0.5  # an iterable loader's first items are no random sample
_OWN_ITEMS, _OWN_UNITS = 512, 64

RunPass = Callable[[Job, Pipeline], object]


class _LoaderSample(Schedule):
    gives_result = False

    def rounds(self) -> Iterator[Round]:
        shard, self._units = shard_of_loader(self.run, _OWN_ITEMS), list[Unit]()
        found = list(shard.found)
        tasks = [Task(replace(shard, found=iter(found[n::_OWN_UNITS]))) for n in range(min(len(found), _OWN_UNITS))]
        yield Round("Sampling", tasks, shared=False)
        of_ranks = self.run.ranks.all_gather((len(found), len(tasks), self._units))
        self._units = [unit for _, _, units in of_ranks for unit in units]
        whole = sum(count for count, _, _ in of_ranks) < _OWN_ITEMS and not any(
            self.run.ranks.all_gather(shard.cut_short)
        )
        drawn = sum(count for _, count, _ in of_ranks)
        stratum = Stratum(drawn if whole else 1000 * drawn, drawn)
        sampler = Sampler([stratum], tolerance=0, seed=0, confidence=CONFIDENCE)
        sampler.draw()
        self.estimator = Estimator(sampler, self.run.pipeline.reader.outputs)
        self.estimator.record({stratum: self._units} if self._units else {})
        self.slack = 0.0 if whole or shard.indices is not None else _UNSHUFFLED_SLACK

    def finished(self, task: Task, tally: Tally) -> None:
        self._units += [Unit.of(tally)] if tally.frames else []


def _fresh_sample(job: Job, pipeline: Pipeline, run_pass: RunPass) -> tuple[dict[str, Estimate], float]:
    """(the estimate for each output, more slack that it needs)."""
    config, made = pipeline.config, list[UntilPrecise | _LoaderSample]()

    def schedule(run: Run) -> Schedule:
        made.append(
            UntilPrecise(run, 0, config.data.seed + 1, CONFIDENCE) if config.data.sources else _LoaderSample(run)
        )
        return made[0]

    bare = {
        "stats": config.stats.model_copy(update={"covariance": False}),
        "output": config.output.model_copy(update={"report": False, "table": False}),
    }
    run_pass(replace(job, config=config.model_copy(update=bare), writes=False, schedule=schedule), pipeline)
    return made[0].estimator.estimates(), getattr(made[0], "slack", 0.0)


def _own_error(result: StoredResult) -> float:
    """How far stored statistics may lie from the corpus's because they are a sample themselves."""
    if not result.sample:
        return 0.0
    return float(result.sample.get("tolerance") or 4 / math.sqrt(result.sample["drawn"]))


def _sample_problems(result: StoredResult, estimate: Estimate, slack: float, pipeline: Pipeline) -> Iterator[str]:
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
        f"gets mean {mean[worst]:.2f} and deviation {ratio[worst]:.2f}{_scale_hint(estimate, result, pipeline)}"
    )


def _scale_hint(estimate: Estimate, result: StoredResult, pipeline: Pipeline) -> str:
    axis = pipeline.reader.axis
    decibels = abs(np.median(estimate.mean - result.mean)) * axis["decibels"] if axis else 0
    return ". The shift is that of audio scaled by 32768 on one side only" if abs(decibels - 90.3) < 9 else ""


def sample_problems(stored: StoredResult, job: Job, pipeline: Pipeline, run_pass: RunPass) -> Iterator[str]:
    """Reads a fresh sample, and holds the statistics against it."""
    with_moments = [one for one in stored.by_folder.values() if one.tally.moments]
    if not with_moments or not job.config.stats.of_values:
        return
    estimates, slack = _fresh_sample(job, pipeline, run_pass)
    for result in with_moments:
        if estimate := estimates.get(result.output or ""):
            yield from _sample_problems(result, estimate, slack, pipeline)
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


def data_changes(stored: StoredResult, job: Job, pipeline: Pipeline, ranks: Ranks, names: Names) -> InputChanges:
    """Of one of our own results. The pipeline's config is `as_stored`. Every rank must call it."""
    found = setting_differences(stored, provenance(job, pipeline), names)
    if found or "sources" not in stored.inputs or not job.config.data.sources:
        return InputChanges(found, certain=False)
    return input_changes(stored, pipeline, ranks, names)


def check(stored: StoredResult, folder: Path, config: Config, name: str) -> None:
    """`stored` was loaded from `folder`, which the user knows as `name`."""
    problems = list[str]()
    if stored.command == FOREIGN:
        log.info("%s holds no stats.json, so only a fresh sample can be checked.", name)
        job, pipeline = Job(config), Pipeline(config)
    else:
        stats = config.stats.model_copy(update={"max_utterances": stored.settings.get("max_utterances")})
        job = Job(config.model_copy(update={"stats": stats}))
        pipeline, names = (
            Pipeline(as_stored(stored, job.config, folder.parent if stored.output else folder)),
            (name, "the config"),
        )
        problems += frontend_differences(stored, provenance(job, pipeline), names)
        problems += data_changes(stored, job, pipeline, Ranks(), names).found
        problems += file_problems(stored, folder)
    problems += sample_problems(stored, job, pipeline, lambda job, pipeline: run_job(job, RankLayout(), pipeline))
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in dict.fromkeys(problems))
        raise FeatstatsError(
            f"The statistics in {name} do not fit:{listed}\nRun `featstats fit` again, once any file of another tool is moved out."
        )
    log.info("The statistics in %s fit this config and data.", name)
