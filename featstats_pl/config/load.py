"""A YAML file and overrides to a checked `Config`."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from featstats_pl.config.combinations import check_combinations
from featstats_pl.config.inherited import INHERITED
from featstats_pl.config.overrides import apply_override
from featstats_pl.config.schema import Config
from featstats_pl.errors import ConfigError, FeatstatsError, suggest
from featstats_pl.redact import redact_values
from featstats_pl.yaml_files import load_yaml

Model = TypeVar("Model", bound=BaseModel)
ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config

# The rest of Trainer's arguments, which belong to training. Listed here so that checking a config needs no Lightning.
TRAINING_ARGUMENTS = frozenset(
    """strategy precision logger callbacks fast_dev_run max_epochs min_epochs max_steps min_steps max_time
    limit_train_batches limit_val_batches limit_test_batches limit_predict_batches overfit_batches val_check_interval
    check_val_every_n_epoch num_sanity_val_steps log_every_n_steps enable_checkpointing enable_progress_bar
    enable_model_summary accumulate_grad_batches gradient_clip_val gradient_clip_algorithm deterministic benchmark
    inference_mode use_distributed_sampler profiler detect_anomaly barebones plugins sync_batchnorm
    reload_dataloaders_every_n_epochs default_root_dir enable_autolog_hparams model_registry""".split()  # noqa: SIM905
)


def laid_over(defaults: Any, given: Any) -> Any:
    """`given` wins. Mappings merge key by key, unless `given` names another class."""
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    if given.get("class_path", defaults.get("class_path")) != defaults.get("class_path", given.get("class_path")):
        return given
    return {**defaults, **{key: laid_over(defaults.get(key), value) for key, value in given.items()}}


def _interpolated(document: dict[str, Any]) -> dict[str, Any]:
    """Resolve ${...} as OmegaConf does, outside `model`, which is not ours to read."""
    ours = [key for key in document if key != "model"]
    if "${" not in repr([document[key] for key in ours]):
        return {key: document[key] for key in ours}
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        tree = OmegaConf.create(document)
        return {
            key: OmegaConf.to_container(tree[key], resolve=True) if OmegaConf.is_config(tree[key]) else tree[key]
            for key in ours
        }
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _describe(error: Any) -> str:
    # Pydantic adds the branch of a union to the place: a type's name.
    place = [part for part in map(str, error["loc"]) if re.fullmatch(r"(?!int$|str$)[a-z0-9_]+", part)]
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        problem = "this key is required."
    elif error["type"] == "model_type":
        problem = f"should be a section of keys and values, but is {error['input']!r:.80}."
    elif error["type"] != "value_error":
        problem = f"{problem.removeprefix('Input ')}, but is {error['input']!r:.80}."
    return f"{'.'.join(place)}: {problem}" if place else problem


def validated(model: type[Model], document: Any) -> Model:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        problems = error.errors()
        deepest = max(problems, key=lambda one: (one["type"] == "value_error", one["type"] != "literal_error"))
        raise ConfigError(_describe(deepest)) from None


def _resolve(document: Any, overrides: Sequence[str]) -> Config:
    if not isinstance(document, Mapping):
        raise ConfigError("the config must be a mapping with a data section.")
    document = dict(document)
    if isinstance(document.get("frontend"), str):  # so that an override adds to it
        document["frontend"] = {"preset": document["frontend"]}
    for override in overrides:
        apply_override(document, override)
    for key in document:
        if key not in (known := [*Config.model_fields, *INHERITED, "model"]):
            raise ConfigError(f"unknown key '{key}'. {suggest(str(key), known)}")
    if isinstance(document.get("trainer"), dict):
        document["trainer"] = {
            key: value for key, value in document["trainer"].items() if key not in TRAINING_ARGUMENTS
        }
    document = _interpolated(document)
    for key, read in INHERITED.items():
        if (path := document.pop(key, None)) is not None:
            document = laid_over(read(str(path)), document)
    if isinstance(document.get("data"), dict) and document["data"].get("max_duration") == "MAX_DURATION":
        raise ConfigError("max_duration is still CAIMAN's placeholder MAX_DURATION. Set data.max_duration, in seconds.")
    config = validated(Config, document)
    check_combinations(config)
    return config


def load_config(config: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """From a YAML file or a mapping of the same shape."""
    overrides = [overrides] if isinstance(overrides, str) else overrides
    if isinstance(config, Config):
        return _resolve(config.model_dump(exclude_unset=True), overrides) if overrides else config
    name = "config" if isinstance(config, Mapping) else os.fspath(config)
    try:
        return _resolve(config if isinstance(config, Mapping) else load_yaml(name), overrides)
    except FeatstatsError as error:
        raise ConfigError(str(error) if str(error).startswith(name) else f"{name}: {error}") from None


def as_yaml(config: Config) -> str:
    document = config.model_dump()
    for key in ("sources", "val_sources"):
        document["data"][key] = [source.model_dump(exclude_defaults=True) for source in getattr(config.data, key)]
    return yaml.safe_dump(redact_values(document), sort_keys=False, allow_unicode=True)
