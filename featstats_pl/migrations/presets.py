"""Presets whose defaults have changed since a model's statistics were taken."""

from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.config.frontend import LogMelOptions
from featstats_pl.config.schema import Config
from featstats_pl.output.identity import PLANNED, frontend_differences
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.tally import Tally

_CHANGED = {"caiman": "resampler", "nemo": "n_fft"}


def refuse_changed_preset(config: Config) -> None:
    """For a config whose output folder holds a result of an earlier release."""
    options = config.frontend
    if not isinstance(options, LogMelOptions) or options.preset not in _CHANGED:
        return
    try:
        stored = StoredResult.load(config.output.dir)
    except FeatstatsError:  # so the model does not use it either
        return
    if not stored.frontend or stored.frontend.get("preset") != options.preset:
        return
    key = _CHANGED[options.preset]
    planned = StoredResult(Tally(), frontend={**stored.frontend, key: getattr(options, key)}, command=PLANNED)
    if frontend_differences(stored, planned, ("", "")):
        raise ConfigError(
            f"The statistics in {config.output.dir} were taken with frontend.{key}: {stored.frontend[key]}, but the "
            f"{options.preset} preset now has {getattr(options, key)}. To go on with a trained model, set "
            f"frontend.{key}: {stored.frontend[key]}. For a new one, run `featstats fit` again."
        )
