"""A transcript that has a file of its own."""

import json

from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem
from featstats_pl.io.fetch import fetch
from featstats_pl.io.text import is_text
from featstats_pl.sources.entry import Entry


def decoded(data: bytes) -> str:
    """Raises `UnicodeError` unless it is UTF-8 or UTF-16 text."""
    text = data.decode(json.detect_encoding(data))
    if not is_text(text):  # UTF-16 without its byte-order mark can pass for UTF-8 with zeros in it
        raise UnicodeError
    return text


def load_transcript(entry: Entry) -> None:
    """Sets the entry's text, or its problem."""
    assert entry.transcript is not None
    path, named_by_manifest = entry.transcript
    entry.transcript = entry.text = None
    try:
        blob = fetch(path)
        if len(blob) > limits.SIDECAR_BYTES:
            raise BadItem(f"is over {limits.SIDECAR_BYTES >> 20} MiB")
        text = decoded(blob.read(0, len(blob))).rstrip("\r\n").replace("\r\n", "\n")
        entry.text = text.replace("\n", "") if named_by_manifest else text  # as NeMo joins its lines
    except UnicodeError:
        entry.problem = f"its transcript, {path}, is not UTF-8 or UTF-16 text"
    except BadItem as error:
        entry.problem = f"its transcript, {path}, {error}"
