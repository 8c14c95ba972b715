"""How a result was made, as stats.json records it and as later runs compare it."""

import os
import platform
from importlib.metadata import version
from typing import Any

from featstats_pl import __version__
from featstats_pl.config.schema import ClassSpec, Config
from featstats_pl.data.pipeline import Pipeline
from featstats_pl.digests import code_stamp, digest
from featstats_pl.formats.tokens import read_vocabulary
from featstats_pl.frontends.options import LogMelOptions
from featstats_pl.imports import user_object
from featstats_pl.own.module import describe_module
from featstats_pl.results.result import Result
from featstats_pl.run.job import Job
from featstats_pl.run.outcome import Outcome

_LIBRARIES = ("torch", "torchaudio", "lightning", "numpy", "numba", "soundfile", "soxr", "av")


def settings_of(config: Config) -> dict[str, Any]:
    data, stats = config.data, config.stats
    tokens = stats.tokens and stats.tokens.model_dump()
    if tokens and tokens["vocabulary"]:
        tokens["vocabulary"] = os.path.abspath(tokens["vocabulary"])  # `merge` may run from elsewhere
        tokens["vocabulary_size"] = len(read_vocabulary(tokens["vocabulary"]))
    return {
        "filters": data.filters,
        "group_by": stats.group_by,
        "max_utterances": stats.max_utterances,
        "seed": data.seed if stats.max_utterances or stats.tolerance else None,
        "tokens": tokens,
        "max_bad_share": data.max_bad_share,
    }


def inputs_of(pipeline: Pipeline) -> dict[str, Any]:
    data = pipeline.config.data
    return {"data_module": describe_module(data)} if data.batch else dict(pipeline.plan.inputs)


def _tokenizer_stamp(spec: str | ClassSpec) -> Any:
    path, arguments = (spec.class_path, spec.init_args) if isinstance(spec, ClassSpec) else (spec, {})
    return path, arguments, code_stamp(user_object(path, "stats.tokens.tokenizer"), arguments)


def settings_key(pipeline: Pipeline, job: Job) -> str:
    """Stands for everything but the input that decides a task's tally."""
    config, frontend, tokens = pipeline.config, pipeline.frontend, pipeline.config.stats.tokens
    return digest(
        pipeline.describe_frontend(),
        frontend and frontend.code_stamp(),
        config.data.filters,
        pipeline.reader.wanted.field,
        tokens and (tokens.column, tokens.tokenizer and _tokenizer_stamp(tokens.tokenizer)),
        config.output.report,
        job.dumping,
    )


def default_formats(pipeline: Pipeline) -> list[str]:
    config = pipeline.config
    if config.stats.tokens:
        return []
    if isinstance(config.frontend, LogMelOptions) or config.data.batch:
        return ["caiman"]
    return list({name: None for source in pipeline.sources for name in source.kind.formats})


def result_of(outcome: Outcome, pipeline: Pipeline, job: Job) -> Result:
    config, tally = pipeline.config, outcome.tally
    if config.stats.group_by == "source":
        tally.groups = dict(tally.sources)
    return Result(
        tally,
        frontend=pipeline.describe_frontend(),
        settings=settings_of(config),
        inputs={**inputs_of(pipeline), "survey": outcome.survey},
        axis=pipeline.reader.axis,
        part=job.part and list(job.part),
        sample=outcome.sample,
        formats=default_formats(pipeline) if config.output.formats is None else config.output.formats,
        command="dump" if job.dumping else "fit",
        versions={
            "featstats_pl": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
    )
