"""How two nested records differ, in words."""

import json
from collections.abc import Iterator
from typing import Any

Names = tuple[str, str]  # of the two sides, for the messages


def _different(first: Any, second: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(first, dict) and isinstance(second, dict):
        for name in {**first, **second}:
            yield from _different(first.get(name), second.get(name), f"{key}.{name}")
    elif first != second:
        yield key, first, second


def _as_stored(value: Any) -> Any:
    """One side has been through JSON, and the other may not have."""
    import orjson  # opening a result needs only NumPy

    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_NON_STR_KEYS
    return json.loads(orjson.dumps(value, str, options))


def differences(first: Any, second: Any, key: str, names: Names) -> dict[str, str]:
    """By dotted key: 'frontend.n_mels is 80 in stats but 64 in the config'."""

    def shown(value: Any) -> str:
        return "unset" if value is None else f"{value!s:.80}"

    return {
        key: f"{key} is {shown(ours)} in {names[0]} but {shown(theirs)} in {names[1]}"
        for key, ours, theirs in _different(_as_stored(first), _as_stored(second), key)
    }
