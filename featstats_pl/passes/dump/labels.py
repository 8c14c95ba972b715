"""The ids, transcripts and other fields that go with a dump's frames.

They are listed afresh in every run and are no part of saved progress, so mending a transcript computes nothing again.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import xxhash

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, FeatstatsError
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.reader import Reader
from featstats_pl.data.task import Task
from featstats_pl.data.workers import NumberedTasks, SharedTasks, SpeechDataset, run_in_workers
from featstats_pl.io.staging import writing_to
from featstats_pl.io.text import printable
from featstats_pl.sources.plan import make_plan
from featstats_pl.sources.shard import Item

LABEL = np.dtype([("task", "<i4"), ("position", "<i8"), ("offset", "<i8"), ("size", "<i4"), ("digest", "<u8")])


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {printable(str(name)): _plain(one) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63):
        return value
    return printable(str(value))


def _encoded(item: Item) -> bytes:
    own: dict[str, Any] = {"id": printable(item.id), "text": item.text}
    own |= {} if item.duration is None else {"duration": item.duration}
    # A duration that was not read as the utterance's would be taken for that when the dump is read.
    others = {name: value for name, value in (item.fields or {}).items() if name not in ("id", "text", "duration")}
    try:
        return orjson.dumps(own | others)
    except TypeError:
        return orjson.dumps(_plain(own | others))


@dataclass(frozen=True)
class _Labelling:
    """The workers' last stage."""

    folder: Path

    def __call__(self, reader: Reader, tasks: NumberedTasks) -> Iterator[tuple[int, bytes]]:
        for number, task in tasks:
            rows = []
            # The pass will name a broken shard, or skip it.
            with writing_to(self.folder), open(self.folder / task.key, "wb") as file, suppress(BadItem):
                for item in reader.items(task):
                    data = _encoded(item)
                    rows.append((0, item.position, file.tell(), len(data), xxhash.xxh3_64_intdigest(data)))
                    file.write(data)
            yield number, np.array(rows, LABEL).tobytes()


class DumpLabels:
    """Every rank makes one and lists its share into `folder`. Only rank 0 can then read them."""

    def __init__(self, folder: Path, tasks: list[Task], prepared: PreparedData, ranks: Ranks, workers: int) -> None:
        self._folder = folder
        self._tasks = tasks
        wanted = replace(prepared.bare_reader.wanted, text=True, fields=("speaker",), other_fields=True)
        plan = make_plan(prepared.sources, wanted, ignore=prepared.config.output.dir)
        if plan.order != prepared.plan.order:
            raise FeatstatsError("The inputs changed while they were listed. Run it again.")
        with_labels = dict(zip(prepared.plan.shards, plan.shards, strict=True))
        mine = [replace(task, shard=with_labels[task.shard]) for task in tasks[ranks.rank :: ranks.size]]
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
        start_method = prepared.config.data.start_method
        reader = replace(prepared.bare_reader, wanted=wanted)
        dataset = SpeechDataset(reader, SharedTasks(mine, start_method), _Labelling(folder))
        workers = max(0, min(workers, len(mine) - 1))
        found = dict(run_in_workers(dataset, workers, start_method=start_method, in_order=False, pinned=False))
        self._of_ranks = ranks.gather(found)

    def of_task(self, number: int) -> Array:
        """LABEL [items]."""
        ranks = len(self._of_ranks)
        labels = np.frombuffer(self._of_ranks[number % ranks][number // ranks], LABEL).copy()
        labels["task"] = number
        return labels

    def read(self, label: Any) -> bytes:
        """Of one LABEL."""
        with open(self._folder / self._tasks[label["task"]].key, "rb", buffering=0) as file:
            file.seek(label["offset"])
            return file.read(label["size"])
