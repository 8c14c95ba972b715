"""The survey's findings on disk, so that a second start reads no shard. Without the file, a start is only slower."""

import io
import json
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from featstats_pl.data.survey import ShardIndex
from featstats_pl.io.staging import replace_file
from featstats_pl.sources.shard import Shard

log = logging.getLogger(__name__)

FORMAT = 3


def load_index(path: Path, version: int = FORMAT) -> dict[str, ShardIndex]:
    """By shard key. Empty if the file is absent, damaged or of another format."""
    try:
        with open(path, "rb") as stream, np.load(stream) as file:  # a zip file, whose checksums show damage
            header = json.loads(file["header"].tobytes())
            if header["format"] != version:
                return {}
            ends = np.cumsum([shard["items"] for shard in header["shards"]], dtype=np.int64)
            states, lengths = np.split(file["states"], ends), np.split(file["lengths"], ends)
        return {
            shard["key"]: ShardIndex(
                state,
                length,
                shard["in_frames"],
                tuple(shard["fields"]),
                tuple(shard["excluded"]),
                shard["problem"],
                shard.get("stamp"),
            )
            for shard, state, length in zip(header["shards"], states, lengths, strict=False)
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        log.warning("The index %s cannot be read (%s), so it is made again.", path, error)
        return {}


def save_index(path: Path, indexes: Mapping[Shard, ShardIndex], known: Mapping[str, ShardIndex]) -> None:
    """Replaces the file in one step, unless all that it would hold is `known` from it."""
    lasting = {shard.key: index for shard, index in indexes.items() if index.stamp}
    if all(key in known and known[key].stamp == index.stamp for key, index in lasting.items()):
        return
    shards = [
        {"key": key, "items": len(index.states), **{name: getattr(index, name) for name in ShardIndex._fields[2:]}}
        for key, index in lasting.items()
    ]
    np.savez(
        file := io.BytesIO(),
        header=np.frombuffer(json.dumps({"format": FORMAT, "shards": shards}).encode(), np.uint8),
        states=np.concatenate([index.states for index in lasting.values()]),
        lengths=np.concatenate([index.lengths for index in lasting.values()]),
    )
    try:
        replace_file(path, file.getvalue())
    except OSError as error:
        log.warning("Cannot keep the index in %s (%s), so each start will make it again.", path.parent, error.strerror)
