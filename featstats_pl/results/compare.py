"""Naming the differences between how two results were made."""

from typing import Any

import orjson

from featstats_pl.results.encoding import encode


def differences(first: Any, second: Any, name: str) -> list[tuple[str, Any, Any]]:
    """(dotted key, its value in `first`, its value in `second`), after the round trip through JSON."""
    first, second = orjson.loads(encode([first, second]))
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return [] if first == second else [(name, first, second)]
    keys = {**first, **second}
    return [found for key in keys for found in differences(first.get(key), second.get(key), f"{name}.{key}")]


def frontend_differences(first: dict[str, Any] | None, second: dict[str, Any] | None) -> list[tuple[str, Any, Any]]:
    """A preset's name, or the place of a model, is no difference when all the values are the same."""
    if (first is None) != (second is None):
        return [("frontend", _short_name(first), _short_name(second))]
    found = differences(first, second, "frontend")
    return found if any(key not in ("frontend.preset", "frontend.model") for key, _, _ in found) else []


def _short_name(frontend: dict[str, Any] | None) -> Any:
    return frontend and (frontend.get("preset") or frontend.get("model") or frontend.get("class_path"))


def in_words(found: list[tuple[str, Any, Any]], first: str, second: str) -> list[str]:
    """'frontend.n_mels is 80 in stats but 64 in the config'."""

    def shown(value: Any) -> str:
        return "unset" if value is None else f"{value!s:.80}"

    return [f"{key} is {shown(ours)} in {first} but {shown(theirs)} in {second}" for key, ours, theirs in found]
