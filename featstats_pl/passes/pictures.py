"""Pictures of the utterances that the report names. The pass keeps no features, so these few are read again."""

import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.reader import Reader
from featstats_pl.data.task import Task
from featstats_pl.output.details import Picture
from featstats_pl.output.findings import pictured_ids
from featstats_pl.output.result import StoredResult
from featstats_pl.sources.shard import Shard

_COLUMNS, _ROWS, _MOST_FRAMES = 240, 80, 2000
_MOST_SECONDS = 10.0  # a streamed archive must be read up to its member, and a large model is slow on the CPU


def _shrunk(values: Array, size: int) -> Array:
    """The means of at most `size` stretches of the first axis."""
    starts = np.unique(np.arange(size) * len(values) // size)
    means: Array = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))[:, None]
    return means


def _start_of(reader: Reader, shard: Shard, position: int, output: str) -> Array | None:
    parts: list[Array] = []
    events: Any = reader.features(Task(shard, np.array([position])))
    with closing(events):
        for event in events:
            if not isinstance(event, dict) or sum(map(len, parts)) >= _MOST_FRAMES:
                break
            parts += [np.array(event[output][:_MOST_FRAMES], np.float64)] if len(event[output]) else []
    return np.concatenate(parts)[:_MOST_FRAMES] if parts else None


def add_pictures(whole: StoredResult, prepared: PreparedData) -> None:
    """To the file of its rows."""
    if whole.details is None or not prepared.config.data.sources:
        return
    shards, reader = {shard.key: shard for shard in prepared.plan.shards}, replace(prepared.reader, skip_bad=True)
    places: dict[tuple[str, str], list[tuple[Shard, int]]] = defaultdict(list)
    results = {result.output or "": result for result in whole.by_folder.values() if result.tally.moments}
    for output, result in results.items():
        wanted = pictured_ids(result)
        for block in whole.details.blocks("rows", output) if wanted else ():
            ids, _, rows = block.rows()
            for name in wanted.intersection(ids):
                places[output, name] += [
                    (shards[block.head["shard"]], int(rows["position"][row]))
                    for row, one in enumerate(ids)
                    if one == name
                ]
    deadline = time.monotonic() + _MOST_SECONDS
    with open(whole.details.files[0][0], "ab") as file:
        for (output, name), found in places.items():
            if len(found) > 1 or time.monotonic() > deadline:  # of several with one id, we might show the wrong one
                continue
            if (frames := _start_of(reader, *found[0], output)) is not None:
                mean, std = results[output].mean, results[output].std
                deviations = ((frames - mean) / np.where(std > 0, std, 1)).clip(-100, 100)
                file.write(
                    Picture(_shrunk(_shrunk(deviations, _COLUMNS).T, _ROWS).T, len(frames))
                    .block(output, name)
                    .encoded()
                )
