"""A data module that is already built: the arguments that it shows, and a copy of it with others."""

import copy
import inspect
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

from featstats_pl.base.errors import ConfigError, suggest
from featstats_pl.base.imports import built

_MOST_DEPTH, _MOST_ELEMENTS = 6, 100  # of a description; beyond them lies data rather than settings


def dotted_name(thing: Any) -> str:
    """Of a class or a function, or else of the object's class."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


def _hparams(thing: Any) -> Any:
    hparams = getattr(thing, "hparams", None)
    return hparams if isinstance(hparams, Mapping) else {}


def shown_arguments(thing: Any, depth: int = 0) -> dict[str, Any]:
    """Its `hparams`, and the attributes that are named after its constructors' arguments, as data for JSON."""
    constructors = [vars(cls).get("__init__") for cls in type(thing).__mro__]
    names = [name for one in constructors if inspect.isfunction(one) for name in inspect.signature(one).parameters]
    attributes = getattr(thing, "__dict__", {}) | getattr(thing, "_modules", {})  # torch keeps submodules apart
    found = {name: attributes[held] for name in names for held in (f"_{name}", name) if held in attributes}
    return {name: _described(value, depth + 1) for name, value in {**found, **_hparams(thing)}.items()}


def _described(value: Any, depth: int) -> Any:
    """The same in every process, which a repr with its addresses is not."""
    if isinstance(value, os.PathLike | Enum):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if getattr(value, "shape", None) == ():  # a number of NumPy's or torch's
        return value.item()
    is_collection = isinstance(value, Mapping | list | tuple | set) or type(value).__name__ == "ListConfig"
    if depth > _MOST_DEPTH or hasattr(value, "__qualname__") or (is_collection and len(value) > _MOST_ELEMENTS):
        return dotted_name(value)
    if isinstance(value, Mapping):
        return {str(key): _described(one, depth + 1) for key, one in value.items()}
    if is_collection:
        elements = [_described(one, depth + 1) for one in value]
        return sorted(elements, key=repr) if isinstance(value, set) else elements
    return {"class_path": dotted_name(value), "init_args": shown_arguments(value, depth)}


def _own_containers(value: Any, depth: int = 2) -> Any:
    """A `setup` that fills `self.datasets["train"]` must not fill the original's."""
    if not depth or not isinstance(value, dict | list | set):
        return value
    value = copy.copy(value)
    if isinstance(value, dict):
        value.update({key: _own_containers(one, depth - 1) for key, one in value.items()})
    return value


def _merged(current: Any, given: Any, key: str) -> Any:
    """A mapping changes the keys or attributes that it names, unless it names a class to build."""
    if not isinstance(given, dict) or given.keys() & {"class_path", "_target_"}:
        return built(given, key)
    if isinstance(current, Mapping):
        merged: Any = copy.copy(current) if isinstance(current, dict) else copy.deepcopy(current)
        for name, value in given.items():
            if name not in current:
                raise ConfigError(f"{key}: unknown key '{name}'. {suggest(str(name), map(str, current))}")
            merged[name] = _merged(current[name], value, f"{key}.{name}")
        return merged
    return with_arguments(current, given.get("init_args", given), key) if hasattr(current, "__dict__") else given


def with_arguments(thing: Any, arguments: Mapping[str, Any], key: str) -> Any:
    """A shallow copy with these attributes and `hparams`. `key` is the config key that errors name."""
    twin = copy.copy(thing)
    vars(twin).update({name: _own_containers(value) for name, value in vars(thing).items()})
    hparams = _hparams(twin)
    if not isinstance(hparams, dict):
        twin._hparams = hparams = copy.deepcopy(hparams)  # saved from a DictConfig
    for name, given in arguments.items():
        attributes = [held for held in (name, f"_{name}") if held in vars(twin) | getattr(twin, "_modules", {})]
        if not attributes and name not in hparams:
            known = [*hparams, *(held for held in vars(twin) if not held.startswith("_"))]
            raise ConfigError(
                f"{key}: {type(thing).__name__} keeps no '{name}' as an attribute or in hparams. {suggest(name, known)}"
            )
        for held in attributes:
            setattr(twin, held, _merged(getattr(twin, held), given, f"{key}.{name}"))
        if name in hparams:
            hparams[name] = _merged(hparams[name], given, f"{key}.{name}")
    return twin
