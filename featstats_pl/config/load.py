"""A YAML file and overrides to a checked `Config`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from featstats_pl.base.documents import as_document, escaped, omegaconf_errors, plain, without_keys
from featstats_pl.base.errors import ConfigError, FeatstatsError, first_few, suggest
from featstats_pl.base.imports import HYDRA_KEYS
from featstats_pl.base.redaction.secrets import redact_message, redact_values
from featstats_pl.config.combinations import check_combinations
from featstats_pl.config.inherited import INHERITED
from featstats_pl.config.overrides import apply_override
from featstats_pl.config.schema import Config
from featstats_pl.config.section import validated
from featstats_pl.config.values import as_list
from featstats_pl.io.yaml_files import load_yaml

# A DictConfig is a Mapping. It comes before PathLike, or LightningCLI would take an inline config for a file name.
ConfigLike = str | Mapping[str, Any] | os.PathLike[str] | Config

# The rest of Trainer's arguments, which belong to training. Listed here so that checking a config needs no Lightning.
TRAINING_ARGUMENTS = frozenset(
    """strategy precision logger callbacks fast_dev_run max_epochs min_epochs max_steps min_steps max_time
    limit_train_batches limit_val_batches limit_test_batches limit_predict_batches overfit_batches val_check_interval
    check_val_every_n_epoch num_sanity_val_steps log_every_n_steps enable_checkpointing enable_progress_bar
    enable_model_summary accumulate_grad_batches gradient_clip_val gradient_clip_algorithm deterministic benchmark
    inference_mode use_distributed_sampler profiler detect_anomaly barebones plugins sync_batchnorm
    reload_dataloaders_every_n_epochs default_root_dir enable_autolog_hparams model_registry""".split()  # noqa: SIM905
)
_NOT_FOR_THE_PASS = TRAINING_ARGUMENTS | {"_target_"}
LEFT_OUT = "left_out"  # in a recorded or printed config: the keys whose values it does not hold whole


def laid_over(defaults: Any, given: Any) -> Any:
    """`given` wins. Mappings merge key by key, unless `given` names another class."""
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    if any(key in given and key in defaults and given[key] != defaults[key] for key in ("class_path", "_target_")):
        return given
    return {**defaults, **{key: laid_over(defaults.get(key), value) for key, value in given.items()}}


def _interpolated(document: dict[str, Any]) -> dict[str, Any]:
    """Resolve ${...} as OmegaConf does, outside `model`, which is not ours to read."""
    ours = [key for key in document if key != "model"]
    if "${" not in repr([document[key] for key in ours]):
        return {key: document[key] for key in ours}
    from omegaconf import OmegaConf

    with omegaconf_errors():
        tree = OmegaConf.create(document, flags={"allow_objects": True})
        return {
            key: OmegaConf.to_container(tree[key], resolve=True) if OmegaConf.is_config(tree[key]) else tree[key]
            for key in ours
        }


def _refuse_unless_supplied(left_out: list[str], overrides: Sequence[str]) -> None:
    """Without its query, a URL may well name other data."""
    supplied = tuple(re.sub(r"\[(\d+)\]", r".\1", override.partition("=")[0].strip()) + "." for override in overrides)
    if missing := [key for key in left_out if not f"{key}.".startswith(supplied)]:
        raise ConfigError(
            f"it was recorded without all of {first_few(missing)}, which might hold a secret. "
            "Give each on the command line, as key=value, or use the original config."
        )


def _own_keys(given: Any, overrides: Sequence[str]) -> dict[str, Any]:
    """Plain data with the overrides applied, and without what belongs to training."""
    if not isinstance(given, Mapping):
        raise ConfigError("the config must be a mapping with a data section.")
    document = without_keys(given, frozenset())
    _refuse_unless_supplied(as_list(plain(document.pop(LEFT_OUT, []))), overrides)
    if isinstance(document.get("trainer"), Mapping):
        document["trainer"] = without_keys(document["trainer"], _NOT_FOR_THE_PASS)
    document = {key: value if key == "model" else plain(value) for key, value in document.items()}
    if isinstance(document.get("frontend"), str):  # so that an override adds to it
        document["frontend"] = {"preset": document["frontend"]}
    for override in overrides:
        apply_override(document, override)
    for key in document:
        if key not in (known := [*Config.model_fields, *INHERITED, "model"]):
            raise ConfigError(f"unknown key '{key}'. {suggest(str(key), known)}")
    if isinstance(document.get("trainer"), dict):  # again, for the overrides
        document["trainer"] = without_keys(document["trainer"], _NOT_FOR_THE_PASS)
    return _interpolated(document)


def _our_modules_arguments(inherited: dict[str, Any], document: dict[str, Any]) -> dict[str, Any] | None:
    """Where the training config builds `AudioDataModule`, the pass wants its config, not its batches."""
    theirs, data = inherited["data"], document.get("data")
    if isinstance(data, dict) and data.keys() & {"batch", "class_path"}:
        return None
    arguments: dict[str, Any] = theirs.get("init_args", {})
    # Where the script fixes the class, only the arguments show it.
    may_be_ours = "class_path" not in theirs or str(theirs["class_path"]).startswith("featstats_pl.")
    return arguments if may_be_ours and arguments.keys() - HYDRA_KEYS - {"overrides"} == {"config"} else None


def _document(given: Any, overrides: Sequence[str], followed: frozenset[str] = frozenset()) -> dict[str, Any]:
    """The user's keys over those of other tools' configs. Two configs may name each other, hence `followed`."""
    document = _own_keys(given, overrides)
    for key, read in INHERITED.items():
        if (source := document.pop(key, None)) is None or key in followed:
            continue
        inherited = read(source)
        if arguments := _our_modules_arguments(inherited, document):
            config = arguments["config"]
            config = load_yaml(config) if isinstance(config, str) else escaped(config)
            inherited = _document(config, as_list(arguments.get("overrides")), followed | {key})
        document = laid_over(inherited, document)
    return document


def _resolve(given: Any, overrides: Sequence[str]) -> Config:
    document = _document(given, overrides)
    redact_values(document)  # from here on, messages leave out its secrets
    if isinstance(document.get("data"), dict) and document["data"].get("max_duration") == "MAX_DURATION":
        raise ConfigError("max_duration is still CAIMAN's placeholder MAX_DURATION. Set data.max_duration, in seconds.")
    config = validated(Config, document)
    check_combinations(config)
    return config


def load_config(config: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """From a YAML file, or a mapping or DictConfig of the same shape. `overrides` are key=value.

    >>> load_config({"data": {"sources": ["speech/"]}, "frontend": "kaldi"}, ["frontend.n_mels=40"]).frontend.n_mels
    40
    """
    overrides = [overrides] if isinstance(overrides, str) else overrides
    if isinstance(config, Config):
        return _resolve(escaped(config.model_dump(exclude_unset=True)), overrides) if overrides else config
    name = "config" if isinstance(config, Mapping) else os.fspath(config)
    try:
        return _resolve(config if isinstance(config, Mapping) else load_yaml(name), overrides)
    except FeatstatsError as error:
        message = str(error) if str(error).startswith(name) else f"{name}: {error}"
        raise ConfigError(redact_message(message)) from None


def _changed_keys(whole: Any, shown: Any, key: str = "") -> Iterator[str]:
    if isinstance(whole, dict) and isinstance(shown, dict):
        for name, value in whole.items():
            below = f"{key}.{name}".removeprefix(".")
            yield from _changed_keys(value, shown[name], below) if name in shown else [below]
    elif isinstance(whole, list | tuple):
        for number, (value, other) in enumerate(zip(whole, shown, strict=True)):
            yield from _changed_keys(value, other, f"{key}.{number}")
    elif type(whole) is not type(shown) or whole != shown:
        yield key


def recorded_config(config: Config) -> dict[str, Any]:
    """As a result holds it. `load_config` refuses it until overrides supply what it leaves out."""
    document = as_document(config)
    if config.frontend:  # so that the run can be repeated under another default
        document["frontend"]["resampler"] = config.frontend.resampler
    shown = redact_values(document)
    return {**shown, LEFT_OUT: list(_changed_keys(document, shown))}


def as_yaml(config: Config) -> str:
    document = config.model_dump()
    for key in ("sources", "val_sources", "test_sources", "predict_sources"):
        document["data"][key] = [source.model_dump(exclude_unset=True) for source in getattr(config.data, key)]
    if (
        config.frontend
        and "preset" not in document["frontend"]
        and "sample_rate" not in config.frontend.model_fields_set
    ):
        del document["frontend"]["sample_rate"]  # a model or module may have its own
    shown = redact_values(document)
    if left_out := list(_changed_keys(document, shown)):
        shown[LEFT_OUT] = left_out
    return yaml.safe_dump(escaped(shown), sort_keys=False, allow_unicode=True)
