"""A shell command as its programs, flags, URLs and data files."""

import re

from featstats_pl.base.redaction.harmless import (
    CREDENTIAL_FLAG,
    MASK,
    MASKED,
    is_data_file,
    is_plain,
    masked,
    names_credential,
)
from featstats_pl.base.redaction.urls import shown_urls

# An operator, or a word with its quotes. A quote that is never closed runs to the end.
_TOKEN = re.compile(r"""([|;&()`\n]+)|([<>]+&?)|((?:'[^']*'?|"(?:\\.|[^"\\])*"?|\\.?|[^\s|;&()`<>'"\\])+)""", re.DOTALL)
_WITHOUT_CREDENTIALS = re.compile(r"(.*/)?(b?z?cat|head|tail|sox|flac|sph2pipe|gunzip|gzip|xz|zstd|tar|wav-[a-z]+)")
# A flag without a value, an environment variable's name, and the usual words of cloud clients and ffmpeg.
_KNOWN = re.compile(
    r"-|-[a-zA-Z]|-[fsSLkqv]{2,5}|--[a-z][a-z0-9-]*|\$[A-Z_]+|\$\{[A-Z_]+\}|\d|/dev/(null|stdout)"
    r"|s3|cp|cat|get|storage|wav|flac|pcm_\w{2,5}|-(ar|ac|ss|to|vn|acodec|loglevel|nostdin)|quiet|error|(8|16|24|48)000"
)


class ShellText(str):
    """Text that is known to be a command, however it looks."""


def is_shell_text(text: str) -> bool:
    return text.startswith("pipe:") or text.endswith("|") or isinstance(text, ShellText)


def _shown_word(word: str, before: str, program: str | None) -> str:
    """`program` is None for the first word of a command."""
    bare = word.strip("'\"")
    if bare == MASK or MASKED.fullmatch(bare):
        return word
    if re.fullmatch(r"\w+://\S*", bare):
        return word.replace(bare, shown_urls(bare))
    if program and _WITHOUT_CREDENTIALS.fullmatch(program) and "://" not in word and not before.startswith("<<"):
        return word
    if CREDENTIAL_FLAG.fullmatch(before) or (before.startswith("--") and names_credential(before)):
        return word if word.startswith("--") else MASK
    name, equals, value = word.partition("=")
    if equals and re.fullmatch(r"--[a-z][a-z0-9-]*|[A-Z][A-Z_]*", name):
        is_credential = names_credential(name) or CREDENTIAL_FLAG.fullmatch(name)
        return f"{name}={MASK if is_credential else _shown_word(value, '', '')}"
    if names_credential(re.split("[:=]", bare, maxsplit=1)[0]) and re.search("[:=]", bare):  # a header, or name=value
        return MASK
    is_program = program is None and (is_plain(bare) or _WITHOUT_CREDENTIALS.fullmatch(bare)) and " " not in bare
    return word if is_program or _KNOWN.fullmatch(bare) or is_data_file(bare) else masked(word)


def shown_command(text: str) -> str:
    prefix = "pipe:" if text.startswith("pipe:") else ""
    program: str | None = None
    before = ""

    def shown(token: re.Match[str]) -> str:
        nonlocal program, before
        separator, _, word = token.groups()
        result = _shown_word(word, before, program) if word else token[0]
        if separator:
            program = None
        elif word and program is None and "=" not in word:
            program = word
        before = token[0]
        return result

    return prefix + _TOKEN.sub(shown, text.removeprefix(prefix))
