"""The small files beside an utterance's own: its transcript, or the JSON of an array."""

import json
import os
from typing import Any

from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem
from featstats_pl.io.fetch import fetch, is_command
from featstats_pl.io.text import is_text
from featstats_pl.sources.entry import Entry


def decoded(data: bytes) -> str:
    """Raises `UnicodeError` unless it is UTF-8 or UTF-16 text."""
    text = data.decode(json.detect_encoding(data))
    if not is_text(text):  # UTF-16 without its byte-order mark can pass for UTF-8 with zeros in it
        raise UnicodeError
    return text


def json_beside(entry: Entry) -> str | None:
    """Where an array that has a local file of its own may have a JSON file."""
    is_own = entry.store in ("npy", "array", "safetensors") and not entry.member and not entry.held
    is_dump = entry.store == "npy" and entry.key
    is_local = entry.path.startswith("/") and not is_command(entry.path)
    return os.path.splitext(entry.path)[0] + ".json" if is_own and is_local and not is_dump else None


def load_json(path: str | None) -> dict[str, Any]:
    """Empty if there is no such file, or it is too large to be one utterance's."""
    if path is None or not os.path.isfile(path) or os.path.getsize(path) > limits.SIDECAR_BYTES:
        return {}
    try:
        record = json.loads(bytes(fetch(path).data))
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":  # JSON Lines, such as a manifest of the same name
            return {}
        raise BadItem(f"{path}, which may hold its padding mask, is not valid JSON") from None
    return record if isinstance(record, dict) else {}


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
