"""Imports that can fail for the user: optional libraries, and their own code named in a config."""

import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from traceback import walk_tb
from types import ModuleType
from typing import Any

from featstats_pl.base.documents import escaped
from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.base.redaction.harmless import MASKED
from featstats_pl.base.redaction.secrets import redact_message

HYDRA_KEYS = frozenset({"_args_", "_convert_", "_recursive_"})  # among `init_args`, they have Hydra build the class


def _torchaudio_failure(error: BaseException | None) -> BaseException | None:
    """The error of `import torchaudio`, if that is behind this one. Hydra and transformers wrap it in their own."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name == "torchaudio":
            return error
        for frame, _ in walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == "torchaudio" and frame.f_code.co_name == "<module>":
                return error
        error = error.__cause__
    return None


def _torchaudio_mismatch(purpose: str, failure: BaseException) -> FeatstatsError:
    from importlib import metadata

    import torch

    try:
        problem = f"torchaudio {metadata.version('torchaudio')} does not load"
    except metadata.PackageNotFoundError:
        problem = "none is installed"
    # Each torch had a torchaudio of its own until 2.11, which serves all later ones.
    release = re.split(r"[^\d.]", torch.__version__)[0].rstrip(".")
    fitting = f"torchaudio=={release}" if torch.__version__ < "2.11.0a0" else "torchaudio>=2.11"
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    return FeatstatsError(
        f"{purpose} needs torchaudio, but {problem} beside torch {torch.__version__} ({failure}). Install the one that "
        f"matches, from the index that your torch came from ({build}): "
        f'pip install --force-reinstall --no-deps "{fitting}"'
    )


@contextmanager
def _explaining_torchaudio(purpose: str) -> Iterator[None]:
    """pip installs a torchaudio beside a torch that it was not built for, and its own error names only a symbol."""
    try:
        yield
    except FeatstatsError:
        raise
    except Exception as error:
        failure = _torchaudio_failure(error)
        if failure is None:
            raise
        raise _torchaudio_mismatch(purpose, failure) from None


def optional(name: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import a library of the `all` extra, or say how to install it. `package` is its name for pip, if that differs."""
    package = package or name.partition(".")[0]
    try:
        with _explaining_torchaudio(purpose):
            return importlib.import_module(name)
    except ImportError as error:
        raise FeatstatsError(f"{purpose} needs {package} ({error}). Install it with: pip install {package}") from None


def _holder(dotted_path: str) -> Any:
    """A module, or the class in one whose method is meant, as in pkg.module.Class.from_folder."""
    try:
        return importlib.import_module(dotted_path)
    except ModuleNotFoundError as error:
        outer, _, name = dotted_path.rpartition(".")
        if error.name != dotted_path or not hasattr(sys.modules.get(outer), name):
            raise
        return getattr(sys.modules[outer], name)


def user_object(dotted_path: str, key: str) -> Any:
    """The class or function that the config's `key` names as pkg.module.name."""
    module, _, name = dotted_path.rpartition(".")
    if not module or module.startswith("."):
        raise ConfigError(f"{key}: '{dotted_path}' must have the form pkg.module.name.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` looks there; the installed command would not
    try:
        with _explaining_torchaudio(f"{key}: '{dotted_path}'"):
            return getattr(_holder(module), name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{key}: cannot import '{dotted_path}': {error}. Run from your project's folder, or put it on PYTHONPATH."
        ) from None


def _built_by_hydra(node: Mapping[str, Any], key: str) -> Any:
    hydra = optional("hydra", f"{key}: _target_", "hydra-core")
    from omegaconf import OmegaConf

    try:
        with _explaining_torchaudio(key):
            return hydra.utils.instantiate(OmegaConf.create(escaped(dict(node)), flags={"allow_objects": True}))
    except hydra.errors.InstantiationException as error:
        raise ConfigError(redact_message(f"{key}: {' '.join(str(error).split())}")) from None


def built(value: Any, key: str) -> Any:
    """An argument, with each LightningCLI {class_path, init_args} and each Hydra {_target_, ...} in it built."""
    if isinstance(value, str) and MASKED.search(value):
        raise ConfigError(f"{key}: {value} stands for an argument that results leave out. Give the argument itself.")
    if isinstance(value, list):
        return [built(element, key) for element in value]
    if type(value) is not dict:
        return value
    if "class_path" in value:
        arguments = {**(value.get("init_args") or {}), **(value.get("dict_kwargs") or {})}
        return user_instance(value["class_path"], arguments, key)
    if "_target_" in value:
        return _built_by_hydra(value, key)
    return {name: built(element, key) if _has_target(element) else element for name, element in value.items()}


def _has_target(value: Any) -> bool:
    if isinstance(value, dict):
        return "_target_" in value or any(map(_has_target, value.values()))
    return isinstance(value, list) and any(map(_has_target, value))


def user_instance(class_path: str, init_args: Mapping[str, Any], key: str) -> Any:
    """Build the user's class, and the objects among its arguments. `key` is the config key that errors name."""
    cls = user_object(class_path, key)
    arguments = {name: value for name, value in init_args.items() if name not in HYDRA_KEYS}
    try:
        signature(cls).bind(*init_args.get("_args_", ()), **arguments)
    except TypeError as error:
        raise ConfigError(f"{key}: the arguments do not fit {class_path}: {error}.") from None
    if HYDRA_KEYS & init_args.keys():
        return _built_by_hydra({"_target_": class_path, **init_args}, key)
    with _explaining_torchaudio(f"{key}: '{class_path}'"):
        return cls(**{name: built(value, key) for name, value in arguments.items()})
