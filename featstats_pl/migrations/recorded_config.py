"""A config as format version 2 recorded it: with the queries of its URLs dropped, and no note of that."""

from collections.abc import Iterator
from typing import Any

from featstats_pl.config.load import LEFT_OUT


def _doubtful_keys(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict | list):
        for name, one in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _doubtful_keys(one, f"{key}.{name}")
    elif isinstance(value, str) and any(sign in value for sign in ("http://", "https://", " ***")):
        yield key.removeprefix(".")


def with_left_out(config: dict[str, Any]) -> dict[str, Any]:
    return {**config, LEFT_OUT: list(_doubtful_keys(config, ""))}
