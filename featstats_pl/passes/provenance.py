"""How a result is made, as stats.json records it and as `output/identity.py` compares it."""

import os
import platform
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from featstats_pl.base.user_code import code_digest
from featstats_pl.base.version import __version__
from featstats_pl.config.frontend import LogMelOptions
from featstats_pl.config.load import recorded_config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.output.formats.tokens import recorded_settings
from featstats_pl.output.identity import PLANNED
from featstats_pl.output.public_result import Result
from featstats_pl.passes.job import Job
from featstats_pl.stats.tally import Tally

_LIBRARIES = ("torch", "torchaudio", "lightning", "numpy", "numba", "soundfile", "soxr", "av")


def _settings(prepared: PreparedData) -> dict[str, Any]:
    data, stats = prepared.config.data, prepared.config.stats
    return {
        "filters": data.filters,
        "exclude": prepared.excluded.record,
        "exclude_files": [os.path.abspath(path) for path in data.exclude] or None,
        "table": prepared.config.output.table or None,
        "mixture": prepared.mixture and asdict(prepared.mixture),
        "group_by": stats.group_by,
        "max_utterances": stats.max_utterances,
        "seed": data.seed if stats.max_utterances or stats.tolerance else None,
        "tokens": stats.tokens and recorded_settings(stats.tokens.model_dump()),
        "covariance": stats.covariance or None,
        "max_bad_share": data.max_bad_share,
    }


def _default_formats(prepared: PreparedData) -> list[str]:
    config = prepared.config
    if not config.stats.of_values:
        return []
    if isinstance(config.frontend, LogMelOptions) or config.data.batch:
        return ["caiman"]
    return list({name: None for source in prepared.sources for name in source.kind.formats})


def _versions() -> dict[str, str]:
    found = {"featstats_pl": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def frontend_provenance(prepared: PreparedData) -> Result:
    """Needs no listing."""
    probe = prepared.frontend.probe() if prepared.frontend else None
    return Result(
        Tally(), frontend=prepared.describe_frontend(), probe=probe, code=dict(prepared.code), command=PLANNED
    )


def provenance(job: Job, prepared: PreparedData) -> Result:
    """The job's result as far as it is known before anything is read."""
    config, result = job.config, frontend_provenance(prepared)
    if not config.data.sources:
        module = prepared.describe_own_loader()
        result.inputs = {"data_module": module}
        result.code["data"] = code_digest(None, module)
    result.settings, result.axis, result.part = _settings(prepared), prepared.reader.axis, job.part and list(job.part)
    result.formats = _default_formats(prepared) if config.output.formats is None else config.output.formats
    result.versions = _versions()
    if prepared.in_hand is None:
        result.config = recorded_config(config)
        result.working_directory = os.getcwd()
    return result
