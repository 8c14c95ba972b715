"""A URL as its scheme, host and path. The digest of the rest stands in the user's place, so the suffix stays last."""

import re
from typing import NamedTuple

from featstats_pl.base.redaction.harmless import MASKED, is_data_file, masked, names_credential

_HOST = re.compile(r"(\[[^\]@]*\]|[^:@]*)(:\d*)?")
_WORD = re.compile(r"\S*")
_PARAMETER = re.compile(r"[?&][\w.%-]{1,100}=\S*")
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-(algorithm|date|expires|signedheaders|signature(-version)?|content-sha256)"
    r"|signature|sig|expires|policy|key-pair-id|\w*access(key)?id"
)
_AZURE_SIGNING = re.compile(r"s[etpvrsi]|spr|sip|srt|sk(oid|tid|[tesv])")  # only beside sig: sr may be a sample rate
_CLOSING = ":.,;)]}>'\""  # in a message, these belong to the sentence


class Url(NamedTuple):
    """What follows `://`."""

    address: str  # the host and the path
    selectors: list[str]  # the query's parameters that may choose the data, which a signature's do not
    others: list[str]  # whatever else is not known to be a credential


def _selectors(address: str, query: str) -> list[str]:
    parameters = [(one.partition("=")[0].lower(), one) for one in query.split("&")]
    names = [name for name, _ in parameters]
    if names == ["token"] and not is_data_file(address.rpartition("/")[2]):
        return [query]  # nothing else says which file is meant

    def signs(name: str) -> bool:
        return bool(
            _SIGNING.fullmatch(name) or names_credential(name) or ("sig" in names and _AZURE_SIGNING.fullmatch(name))
        )

    return [one for name, one in parameters if not signs(name)]


def _has_user(rest: str) -> bool:
    return not _HOST.fullmatch(re.split("[/?#]", rest, maxsplit=1)[0])


def parsed(rest: str) -> Url:
    others = list[str]()
    first_at = rest.find("@")
    if first_at >= 0 and (_has_user(rest) or "://" in rest[:first_at].partition("?")[0]):
        # A password may hold any character, so all up to the last @ before the query may be part of it.
        end = rest.find("?", first_at)
        last_at = rest.rfind("@", 0, end if end >= 0 else None)
        others += [rest[first_at:last_at]] if "/" in rest[first_at:last_at] else []
        others += [] if _has_user(rest) else [rest[:first_at]]  # a URL inside a URL
        rest = rest[last_at + 1 :]
    if _has_user(rest):  # a message has cut it short
        return Url("", [], [*others, rest])
    address, _, query = rest.partition("?")
    query, _, fragment = query.partition("#")
    if not is_data_file(address.rpartition("#")[2]):  # or the # is part of an object's name
        address, _, early_fragment = address.partition("#")
        fragment += early_fragment
    return Url(address, _selectors(address, query), [*others, fragment] if fragment else others)


def _shown(rest: str) -> str:
    url = parsed(rest)
    hidden = [*filter(None, url.selectors), *url.others]
    earlier = MASKED.match(rest)
    if hidden:
        return f"{masked(hidden, earlier and earlier[0])}@{url.address}"
    return f"{earlier[0]}@{url.address}" if earlier and rest.startswith("@", earlier.end()) else url.address


def _end_of_word(text: str, start: int) -> int:
    word = _WORD.match(text, start)
    assert word
    return word.end()


def _end_of_url(text: str, start: int) -> int:
    """A space does not end it if more of a query, or of a password, follows before the next URL."""
    end = _end_of_word(text, start)
    following = text.find("://", end)
    tail = text[end : following if following >= 0 else None].partition("\n")[0]
    ends = [end + found.end() for found in _PARAMETER.finditer(tail)]
    word = text[start:end].rstrip(_CLOSING)
    if "@" in tail and "@" not in word and _has_user(word):
        ends.append(end + tail.index("@"))
    return _end_of_word(text, max(ends, default=end))


def shown_urls(text: str) -> str:
    """The text with each URL in it redacted, in linear time."""
    pieces = list[str]()
    done = 0
    while (scheme_end := text.find("://", done)) >= 0:
        start = scheme_end + len("://")
        rest = text[start : _end_of_url(text, start)]
        is_whole_text = not done and text[:scheme_end].isalnum() and not text[start + len(rest) :]
        rest = rest if is_whole_text else rest.rstrip(_CLOSING)
        pieces += [text[done:start], _shown(rest)]
        done = start + len(rest)
    return "".join([*pieces, text[done:]])
