"""Imports that can fail for the user: optional libraries, and their own code named in a config."""

import importlib
import os
import sys
from collections.abc import Mapping
from inspect import signature
from types import ModuleType
from typing import Any

from featstats_pl.errors import ConfigError, FeatstatsError


def optional(name: str, purpose: str) -> ModuleType:
    """Import a library of the `all` extra, or say how to install it."""
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise FeatstatsError(f"{purpose} needs {package} ({error}). Install it with: pip install {package}") from None


def torchaudio() -> ModuleType:
    try:
        return importlib.import_module("torchaudio")
    except (ImportError, OSError) as error:
        raise FeatstatsError(
            f"torchaudio does not load ({error}). Its build must match torch's: PyPI's does not work beside a "
            "CPU-only torch. Install both from one index with: pip install --force-reinstall torch torchaudio"
        ) from None


def user_object(dotted_path: str, key: str) -> Any:
    """The class or function that the config's `key` names as pkg.module.name."""
    module, _, name = dotted_path.rpartition(".")
    if not module or module.startswith("."):
        raise ConfigError(f"{key}: '{dotted_path}' must have the form pkg.module.name.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` looks there; the installed command would not
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{key}: cannot import '{dotted_path}': {error}. Run from your project's folder, or put it on PYTHONPATH."
        ) from None


def user_instance(class_path: str, init_args: Mapping[str, Any], key: str) -> Any:
    """Build the user's class. Arguments of the form {class_path, init_args} are built too, as LightningCLI does."""

    def build(value: Any) -> Any:
        if isinstance(value, list):
            return [build(element) for element in value]
        if isinstance(value, Mapping) and "class_path" in value:
            arguments = {**(value.get("init_args") or {}), **(value.get("dict_kwargs") or {})}
            return user_instance(value["class_path"], arguments, key)
        return value

    cls = user_object(class_path, key)
    try:
        signature(cls).bind(**init_args)
    except TypeError as error:
        raise ConfigError(f"{key}: the arguments do not fit {class_path}: {error}.") from None
    return cls(**{name: build(value) for name, value in init_args.items()})
