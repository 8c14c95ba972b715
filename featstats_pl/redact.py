"""Keeping credentials out of logs and results."""

import re
from typing import Any

_USER = re.compile(r"(?<=://)(?:[^/\s:@]+:(?!\d+/)[^\s@]*|[^/\s]*)@")  # a secret key may hold slashes
_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*?(?=[:.,)]?(?:[\s'\"]|$))")
_CURL_SECRET = re.compile(
    r"""( (?:-[Hu]|--(?:header|user|(?:http-)?password|oauth2-bearer))[ =]?)('[^']*'|"[^"]*"|\S+)"""
)


def redact(text: str) -> str:
    """The text without each URL's user, password and query, or the headers and logins of a command that fetches one."""
    return _CURL_SECRET.sub(r"\1***", _QUERY.sub(r"\1", _USER.sub("", text))) if "://" in text else text


def redact_values(value: Any) -> Any:
    """The same for all text inside lists and mappings."""
    if isinstance(value, dict):
        return {key: redact_values(one) for key, one in value.items()}
    if isinstance(value, list):
        return [redact_values(one) for one in value]
    return redact(value) if isinstance(value, str) else value
