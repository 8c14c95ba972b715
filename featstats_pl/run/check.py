"""`check`: do the statistics in a folder still fit this config and this data?"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from featstats_pl.config.schema import Config
from featstats_pl.data.pipeline import Pipeline
from featstats_pl.data.reader import Task
from featstats_pl.errors import FeatstatsError, first_few
from featstats_pl.results.compare import differences, frontend_differences, in_words
from featstats_pl.results.reference import FOREIGN, load_caiman_files, load_statistics
from featstats_pl.results.result import Result
from featstats_pl.run.engine import Engine
from featstats_pl.run.own_pass import own_loader, shard_of
from featstats_pl.run.progress import Progress
from featstats_pl.run.provenance import inputs_of, settings_of
from featstats_pl.run.sampled import SampledPass
from featstats_pl.run.session import Session
from featstats_pl.run.summing import Sums
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.sampling import Estimate, Sampler, Stratum
from featstats_pl.stats.tally import Tally

log = logging.getLogger(__name__)

CONFIDENCE = 0.999
SLACK = 0.02  # in deviations: float32 files, or another toolkit's decoder and resampler
_UNSHUFFLED_SLACK = 0.5  # an iterable loader's first items are no random sample
_OWN_ITEMS, _OWN_UNITS = 512, 64


def _input_differences(stored: dict[str, Any], now: dict[str, Any], folder: str) -> Iterator[str]:
    if "data_module" in stored or "data_module" in now:
        yield from in_words(
            differences(stored.get("data_module"), now.get("data_module"), "data"), folder, "the config"
        )
        return
    old, new = (
        {name: stamp for source in one["sources"] for name, stamp in source["files"].items()} for one in (stored, now)
    )
    old_stamps, new_stamps = set(old.values()), set(new.values())
    changes = {
        "added": [name for name in new if name not in old and new[name] not in old_stamps],
        "removed": [name for name in old if name not in new and old[name] not in new_stamps],
        "changed": [name for name in new if name in old and new[name] != old[name]],
    }
    yield from (f"inputs were {change}: {first_few(names)}" for change, names in changes.items() if names)
    if not any(changes.values()) and stored["shards"] != now["shards"]:
        yield f"inputs are listed another number of times: {stored['shards']:,} shards then, {now['shards']:,} now"


def _provenance_differences(result: Result, pipeline: Pipeline, folder: str) -> list[str]:
    settings = settings_of(pipeline.config)
    found = frontend_differences(result.frontend, pipeline.describe_frontend())
    found += differences(result.settings.get("filters", {}), settings["filters"], "data")
    found += differences(result.settings.get("tokens"), settings["tokens"], "stats.tokens")
    return [*in_words(found, folder, "the config"), *_input_differences(result.inputs, inputs_of(pipeline), folder)]


def _sample_own_loader(engine: Engine) -> tuple[Estimate | None, float]:
    shard, units = shard_of(own_loader(engine), engine, _OWN_ITEMS), list[Moments]()
    found = list(shard.found)

    def on_done(_: Task, tally: Tally) -> None:
        units.extend(filter(None, [tally.moments]))

    tasks = [Task(replace(shard, found=iter(found[start::_OWN_UNITS]))) for start in range(min(len(found), _OWN_UNITS))]
    engine.run_own(tasks, on_done, workers=0)
    whole = len(found) < _OWN_ITEMS
    stratum = Stratum(len(tasks) if whole else 1000 * len(tasks), len(tasks))
    sampler = Sampler([stratum], tolerance=0, seed=0, confidence=CONFIDENCE)
    sampler.draw()
    sampler.record(stratum, units)
    return sampler.estimate(), 0.0 if whole or shard.indices is not None else _UNSHUFFLED_SLACK


def _fresh_sample(pipeline: Pipeline) -> tuple[Estimate | None, float]:
    """(the estimate, more slack that it needs)."""
    engine = Engine(pipeline, Session(progress=Progress(shown=True)), Sums(tokens=None, profiled=False))
    if pipeline.config.data.class_path:
        return _sample_own_loader(engine)
    sample = SampledPass(engine, tolerance=0, seed=pipeline.config.data.seed + 1, confidence=CONFIDENCE)
    while sample.read_round() and sample.sampler.estimate() is None:
        pass
    return sample.sampler.estimate(), 0.0


def _own_error(result: Result) -> float:
    """How far stored statistics may lie from the corpus's because they are a sample themselves."""
    if not result.sample:
        return 0.0
    return float(result.sample.get("tolerance") or 4 / math.sqrt(result.sample["drawn"]))


def _sample_problems(result: Result, pipeline: Pipeline) -> Iterator[str]:
    estimate, slack = _fresh_sample(pipeline)
    if estimate is None:
        yield "no data is left to sample"
        return
    if len(estimate.mean) != len(result.mean):
        yield f"the statistics have {len(result.mean)} bins, but the features have {len(estimate.mean)}"
        return
    slack += SLACK + _own_error(result)
    tiny = 1e-6 * np.maximum(abs(result.mean), 1e-6)  # a constant bin's rounding
    ratio = np.maximum(np.sqrt(estimate.var), tiny) / np.maximum(result.std, tiny)
    mean = (estimate.mean - result.mean) / np.maximum(result.std, tiny / SLACK)
    excess = np.maximum(abs(mean) - estimate.mean_error * ratio, abs(np.log(ratio)) - np.log1p(estimate.std_error))
    worst = int(excess.argmax())
    if excess[worst] <= slack:
        log.info(
            "A fresh sample normalises to means of %.2f to %.2f and deviations of %.2f to %.2f, within its error.",
            *(mean.min(), mean.max(), ratio.min(), ratio.max()),
        )
        return
    yield (
        f"a fresh sample does not normalise to 0 and 1 in {(excess > slack).sum()} of {len(mean)} bins: bin {worst} "
        f"gets mean {mean[worst]:.2f} and deviation {ratio[worst]:.2f}{_scale_hint(estimate, result, pipeline)}"
    )


def _scale_hint(estimate: Estimate, result: Result, pipeline: Pipeline) -> str:
    axis = pipeline.reader.axis
    decibels = abs(np.median(estimate.mean - result.mean)) * axis["decibels"] if axis else 0
    return ". The shift is that of audio scaled by 32768 on one side only" if abs(decibels - 90.3) < 9 else ""


def _file_problems(result: Result, folder: Path) -> Iterator[str]:
    """CAIMAN reads its own files, not stats.json."""
    if result.tally.moments and (folder / "melmeans.pt").exists():
        files = load_caiman_files(folder)
        pairs = ((files.mean, result.mean), (files.var, result.var))
        if not all(
            ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=1e-12) for ours, theirs in pairs
        ):
            yield "melmeans.pt and melvars.pt do not hold the statistics of stats.json"


def check(folder: Path, config: Config) -> None:
    result, pipeline = load_statistics(folder), Pipeline(config)
    if result.command == FOREIGN:
        log.info("%s holds no stats.json, so only a fresh sample can be checked.", folder)
        problems = []
    else:
        problems = [*_provenance_differences(result, pipeline, str(folder)), *_file_problems(result, folder)]
    if result.tally.moments and not config.stats.tokens:
        problems += _sample_problems(result, pipeline)
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise FeatstatsError(f"The statistics in {folder} do not fit:{listed}\nRun `featstats fit` again.")
    log.info("The statistics in %s fit this config and data.", folder)
