"""An argument that is set on a built data module changes nothing, unless code that still runs refers to it."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from featstats_pl.user_loaders.module_hooks import own_hooks


def held_by(module: Any) -> list[Any]:
    """Its attributes, and the values of those that are dicts."""
    attributes = list(vars(module).values())
    return attributes + [value for one in attributes if isinstance(one, dict) for value in one.values()]


def _names_in(code: CodeType) -> Iterator[str]:
    """Its attributes and keys."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _names_in(constant)


def _code_of(module: Any, method: str) -> Iterator[CodeType]:
    for cls in type(module).__mro__:
        member = vars(cls).get(method)
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            yield inspect.unwrap(function).__code__


def names_read(module: Any, loader: Any, held_before_setup: list[Any]) -> set[str]:
    """By the methods that make the module's batches, and by those that they call."""
    old = set(map(id, held_before_setup))
    dataset = getattr(loader, "dataset", None)
    kept_dataset = dataset is not None and id(dataset) in old
    waiting = ["train_dataloader", *own_hooks(module)]
    if not kept_dataset and not old.issuperset(map(id, held_by(module))):
        waiting.append("setup")
    read: set[str] = set()
    while waiting:
        name = waiting.pop()
        if name not in read and name != "__init__":
            read.add(name)
            waiting += [inner for code in _code_of(module, name) for inner in _names_in(code)]
    return read
