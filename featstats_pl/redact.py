"""Keeping credentials out of logs and results."""

import re
from typing import Any

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*?(?=[:.,)]?(?:[\s'\"]|$))")


def redact(text: str) -> str:
    """The text with the user, password and query of each URL left out."""
    return _QUERY.sub(r"\1", _USER.sub("", text)) if "://" in text else text


def redact_values(value: Any) -> Any:
    """The same for all text inside lists and mappings."""
    if isinstance(value, dict):
        return {key: redact_values(one) for key, one in value.items()}
    if isinstance(value, list):
        return [redact_values(one) for one in value]
    return redact(value) if isinstance(value, str) else value
