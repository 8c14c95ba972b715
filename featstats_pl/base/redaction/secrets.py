"""What may be recorded of a URL, a command or an argument: only what is known to be harmless.

The rest becomes `***` and a digest, so that ids stay distinct. What is known to be a credential stays out of the digest
too: it may be renewed, and a digest would let a weak password be guessed.
"""

import logging
import os
import re
from collections.abc import Iterator
from typing import Any

from featstats_pl.base.redaction.commands import ShellText, is_shell_text, shown_command
from featstats_pl.base.redaction.harmless import (
    CREDENTIAL_FLAG,
    MASK,
    is_harmless_argument,
    is_plain,
    masked,
    names_credential,
)
from featstats_pl.base.redaction.urls import shown_urls

USER_SECTIONS = ("init_args", "stats_args")  # the config's keys whose content is not ours to know
_VALUE = r"""'[^'\n]*'|"[^"\n]*"|[^\s'",)]+"""
_ASSIGNMENT = re.compile(rf"""(?<![\w-])([\w-]{{1,60}})(=|['"]: )({_VALUE})""")
_FLAG = re.compile(rf"( (?:{CREDENTIAL_FLAG.pattern}|-H|--header) )(?!\*\*\*)(?:{_VALUE})")
_HEADER = re.compile(r"""(?i)\b(authorization: |cookie: |bearer )[^'"\n]+""")
_SHORTEST_SECRET = 4  # shorter texts turn up everywhere
# For messages to leave out: the environment's credentials, and what was left out of any arguments so far.
_secrets = {value for name, value in os.environ.items() if names_credential(name) and name != "PWD" and len(value) > 5}


def redact(text: str) -> str:
    """A place or an id as it may be recorded. It ends in the same suffix, and redacting it again changes nothing."""
    if is_shell_text(text):
        return shown_command(text)
    return shown_urls(text) if "://" in text else text


def redact_message(text: str) -> str:
    """A message or a traceback, which may quote URLs, arguments and commands anywhere."""

    def assignment(found: re.Match[str]) -> str:
        return f"{found[1]}{found[2]}{MASK}" if names_credential(found[1]) else found[0]

    text = shown_urls(text)
    for secret in sorted(_secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", MASK, text) if secret in text else text
    text = _HEADER.sub(rf"\1{MASK}", _FLAG.sub(rf"\1{MASK}", text))
    return _ASSIGNMENT.sub(assignment, text)


def redact_stderr(said: str, command: str) -> str:
    """What a command printed: its plain words, but none that it may have got from its arguments or its environment."""
    shown = shown_command(ShellText(command))
    inherited = (value for name, value in os.environ.items() if names_credential(name) and name != "PWD")
    given = " ".join([command, *inherited])
    private = set(re.findall(r"\w+", given)) - set(re.findall(r"\w+", shown))
    words = list[str]()
    for line in redact_message(said).splitlines():
        follows_credential = False
        for word in line.split():
            bare = word.strip("`'\"():;,.")
            known = bare in shown or (is_plain(bare) and private.isdisjoint(re.findall(r"\w+", word)))
            words.append(word if known and not follows_credential else MASK)
            follows_credential = follows_credential or names_credential(bare)
    return " ".join(words)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for one in value.values() if isinstance(value, dict) else value:
            yield from _texts(one)
    elif isinstance(value, str):
        yield value


def _keep_out_of_messages(value: Any) -> None:
    _secrets.update(text for text in _texts(value) if len(text) >= _SHORTEST_SECRET and MASK not in text)


def _is_credential(name: str, value: Any) -> bool:
    return not isinstance(value, bool | None) and names_credential(name, is_number=isinstance(value, int | float))


def without_secrets(arguments: Any, name: str = "") -> Any:
    """A copy of the arguments of the user's own class, without credentials, and with digests for unknown texts."""
    if isinstance(arguments, dict):
        credentials = {key: value for key, value in arguments.items() if _is_credential(str(key), value)}
        _keep_out_of_messages(credentials)
        return {key: without_secrets(value, str(key)) for key, value in arguments.items() if key not in credentials}
    if isinstance(arguments, list | tuple):
        return [without_secrets(value, name) for value in arguments]
    if isinstance(arguments, int | float | None):
        return arguments
    if hasattr(arguments, "tolist"):
        return without_secrets(arguments.tolist(), name)
    text = str(arguments)
    if is_shell_text(text) or re.fullmatch(r"[\w+.-]+://\S*", text):
        return redact(text)
    if is_harmless_argument(name, text):
        return text
    _keep_out_of_messages(text)
    return masked(text)


def redact_values(document: Any) -> Any:
    """A copy of a config as it may be recorded."""
    if isinstance(document, dict):
        return {
            key: without_secrets(value) if key in USER_SECTIONS else redact_values(value)
            for key, value in document.items()
        }
    if isinstance(document, list):
        return [redact_values(value) for value in document]
    return redact(document) if isinstance(document, str) else document


def _redact_our_log() -> None:
    """For whatever handlers the user's script has. A filter on our top logger would not see the loggers below it."""
    make_record = logging.getLogRecordFactory()

    def make_redacted(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if str(record.name).partition(".")[0] == "featstats_pl":
            record.msg = redact_message(record.getMessage())
            record.args = ()
        return record

    logging.setLogRecordFactory(make_redacted)


_redact_our_log()
