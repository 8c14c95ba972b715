"""Defaults taken from another tool's config: `from_caiman` and `from_lightning_cli`."""

from typing import Any

from featstats_pl.errors import ConfigError
from featstats_pl.yaml_files import load_yaml

_CAIMAN_TRIM_DB = -60


def _section(document: Any, path: str, *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} has no section {'.'.join(keys)}.")
    return document


def _picked(section: dict[str, Any], **names: str) -> dict[str, Any]:
    return {ours: section[theirs] for ours, theirs in names.items() if section.get(theirs) is not None}


def from_caiman(path: str) -> dict[str, Any]:
    document = load_yaml(path)
    dataset = _section(document, path, "input_train", "audio_dataset")
    features = _section(document, path, "input_train", "filterbank_features")
    frontend = {"preset": "caiman", **_picked(features, n_fft="n_fft", n_mels="n_filt", dither="dither")}
    try:
        rate = frontend["sample_rate"] = int(dataset.get("sample_rate", features.get("sample_rate", 16000)))
        size, stride = float(features["window_size"]), float(features["window_stride"])
        frontend |= {"win_length": round(size * rate), "hop_length": round(stride * rate)}
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ConfigError(f"{path}: sample_rate, window_size and window_stride must be numbers.") from None
    augment = {
        "speed": dataset.get("speed_perturbation"),
        "trim_silence": {"threshold_db": _CAIMAN_TRIM_DB} if dataset.get("trim_silence") else None,
        "spec_augment": document["input_train"].get("spec_augment"),
    }
    filters = _picked(dataset, **{name: name for name in ("min_duration", "max_duration", "max_transcript_len")})
    return {"frontend": frontend, "data": {**filters, "augment": augment}}


def from_lightning_cli(path: str) -> dict[str, Any]:
    data = _section(load_yaml(path), path, "data")
    if "class_path" not in data:  # the script fixes the class, and the section holds its arguments
        return {"data": {"init_args": data}}
    arguments = {**(data.get("init_args") or {}), **(data.get("dict_kwargs") or {})}
    return {"data": {"class_path": data["class_path"], "init_args": arguments}}


INHERITED = {"from_caiman": from_caiman, "from_lightning_cli": from_lightning_cli}
