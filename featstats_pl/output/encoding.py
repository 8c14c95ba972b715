"""JSON that holds arrays. float64 survives the round trip exactly."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from featstats_pl.stats.moments import Moments


def _plain(value: Any) -> Any:
    if isinstance(value, Moments):
        return value.record()
    if isinstance(value, float):  # orjson takes no subclass of it
        return float(value)
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def encode(value: Any) -> bytes:
    import orjson  # opening a result needs only NumPy

    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_NON_STR_KEYS
    return orjson.dumps(value, _plain, options)


def encode_in_lines(record: dict[str, Any]) -> Iterator[bytes]:
    """A line for each key, and for each group: 100,000 speakers never become one string."""
    for index, (key, value) in enumerate(record.items()):
        yield (b",\n" if index else b"{\n") + encode(key) + b": "
        if key == "groups" and value:
            for number, (name, moments) in enumerate(value.items()):
                yield (b",\n  " if number else b"{\n  ") + encode(name) + b": " + encode(moments)
            yield b"\n}"
        else:
            yield encode(value)
    yield b"\n}\n"


def _with_arrays(record: dict[str, Any]) -> dict[str, Any]:
    for key in ("mean", "var"):
        if "frames" in record and isinstance(record.get(key), list):
            record[key] = np.array(record[key], np.float64)
    return record


def decode(text: str | bytes) -> Any:
    """Means and variances become arrays as they are parsed, at a quarter of the memory of lists."""
    return json.loads(text, object_hook=_with_arrays)
