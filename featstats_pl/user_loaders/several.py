"""The single loaders in what a user hands over, which may combine several or loop over one."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from featstats_pl.base.errors import ConfigError
from featstats_pl.user_loaders.foreign import comes_from

_WRAPPED_IN = {"CombinedLoader": "iterables", "LoopedLoader": "loader"}  # Lightning's, and SpeechBrain's


def _wrapped(thing: Any) -> Any:
    names = [_WRAPPED_IN[cls.__name__] for cls in type(thing).__mro__ if cls.__name__ in _WRAPPED_IN]
    return getattr(thing, names[0], None) if names else None


def _holds_loaders(thing: Any) -> bool:
    """A list may also be one loader, whose elements are batches."""
    if isinstance(thing, Mapping | list | tuple):
        return any(map(_holds_loaders, thing.values() if isinstance(thing, Mapping) else thing[:1]))
    is_loader = isinstance(thing, DataLoader | IterableDataset | Iterator)
    return is_loader or comes_from(thing, "datasets.iterable_dataset") or _wrapped(thing) is not None


def _walk(thing: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if (inner := _wrapped(thing)) is not None:
        yield from _walk(inner, keys)
    elif isinstance(thing, Mapping) or (isinstance(thing, list | tuple) and _holds_loaders(thing)):
        for key, one in thing.items() if isinstance(thing, Mapping) else enumerate(thing):
            yield from _walk(one, (*keys, key))
    else:
        label = "loader" + "".join(f"[{key!r}]" for key in keys)
        if isinstance(thing, str) or not (hasattr(thing, "__iter__") or hasattr(thing, "__getitem__")):
            raise ConfigError(f"Your {label} is a {type(thing).__name__}, which gives no batches.")
        yield label if keys else "", thing


def loaders_in(thing: Any) -> dict[str, Any]:
    """By a label such as "loader['clean']", which is empty for a loader that came alone."""
    loaders = dict(_walk(thing, ()))
    if not loaders:
        raise ConfigError("Your collection of loaders is empty.")
    return loaders
