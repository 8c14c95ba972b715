"""Recognising and copying other libraries' objects, without importing those libraries."""

from typing import Any


def comes_from(thing: Any, module: str) -> bool:
    """Whether its class, or a base of that, is defined in the module."""
    return any(cls.__module__ == module for cls in type(thing).__mro__)


def is_a(thing: Any, prefix: str, *names: str) -> bool:
    """Whether its very class has one of the dotted paths `prefix + name`."""
    return f"{type(thing).__module__}.{type(thing).__name__}" in [prefix + name for name in names]


def changed(thing: Any, **attributes: Any) -> Any:
    """A shallow copy. copy.copy would leave a Lhotse sampler sharing its attributes with the original."""
    twin = object.__new__(type(thing))
    vars(twin).update(vars(thing), **attributes)
    return twin
