"""The shape of each utterance's audio or stored features, found by decoding it without running the front end."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from featstats_pl.base.digests import digest
from featstats_pl.base.errors import NothingToCount
from featstats_pl.data.reader import TOO_SHORT, End, Reader
from featstats_pl.data.task import Task
from featstats_pl.data.verifying import digests_now
from featstats_pl.data.workers import NumberedTasks, SharedTasks, SpeechDataset, run_in_workers
from featstats_pl.frontends.base import UNNAMED, Chunk
from featstats_pl.io.staging import PRIVATE, replace_file, writing_to
from featstats_pl.passes.espnet.splits import Split
from featstats_pl.passes.schedules.base import Schedule
from featstats_pl.stats.utterance import Skip, Utterance

FORMAT_VERSION = 3


class ShardShapes(NamedTuple):
    content: str | None  # its digest
    shapes: dict[str, str]  # by id, as speech_shape spells them
    skips: list[Skip]


def _audio_shape(utterance: Utterance, rate: int) -> str:
    """At the front end's `rate`, to which ESPnet's formatting stage brings the audio."""
    facts = utterance.facts
    samples = -(-facts.samples * rate // facts.sample_rate)
    return f"{samples},{facts.channels}" if facts.channels > 1 else str(samples)


def _measure(reader: Reader, tasks: NumberedTasks) -> Iterator[tuple[str, ShardShapes]]:
    """The workers' last stage."""
    for _, task in tasks:
        shapes, skips = dict[str, str](), list[Skip]()
        length = width = 0
        for event in reader.events(task):
            if isinstance(event, End):
                if event.lost:
                    shapes, skips = {}, [event.lost]
                yield task.key, ShardShapes(event.content, shapes, skips)
            elif isinstance(event, Chunk):
                length += len(event.samples)
            elif not isinstance(event, Utterance):
                length += len(event[UNNAMED])
                width = event[UNNAMED].shape[1]
            else:
                if not length:
                    reader.reject(event, NothingToCount(TOO_SHORT))
                if event.skip:
                    skips.append(event.skip)
                elif not event.filtered_by:
                    rate = reader.frontend and reader.frontend.options.sample_rate
                    shapes[event.id] = _audio_shape(event, rate) if rate else f"{length},{width}"
                length = 0


def _load(path: Path, settings: str) -> dict[str, ShardShapes]:
    with suppress(OSError, ValueError, KeyError, TypeError):  # it is only a cache
        saved = json.loads(path.read_bytes())
        if (saved["format_version"], saved["settings"]) == (FORMAT_VERSION, settings):
            return {
                key: ShardShapes(content, shapes, [Skip(*skip) for skip in skips])
                for key, (content, shapes, skips) in saved["shards"].items()
            }
    return {}


def speech_shapes(name: str, split: Split, schedule: Schedule) -> list[ShardShapes]:
    """On rank 0, one for each shard. The ranks share the work, and a shard that holds what it did is not decoded."""
    job, ranks, reader = schedule.job, schedule.ranks, split.reader
    start_method = job.config.data.start_method
    path = job.folder / PRIVATE / f"{name}.shapes"
    settings = digest(schedule.prepared.describe_frontend(), schedule.prepared.code, reader.settings, reader.skip_bad)
    found = _load(path, settings) if ranks.is_first and not job.recompute else {}
    saved = ranks.broadcast({key: one.content for key, one in found.items()})

    tasks = [Task(shard) for shard in split.plan.shards]
    known = [task for task in tasks if task.key in saved]
    contents = digests_now(reader, known, ranks, workers=schedule.workers, start_method=start_method)
    unchanged = {task.key for task, content in zip(known, contents, strict=True) if content == saved[task.key]}
    mine = [task for task in tasks if task.key not in unchanged][ranks.rank :: ranks.size]

    dataset = SpeechDataset(reader, SharedTasks(mine, start_method), _measure)
    workers = min(schedule.workers, len(mine))
    measured = dict(run_in_workers(dataset, workers, start_method=start_method, in_order=False, pinned=False))
    for of_rank in ranks.gather(measured):
        found |= of_rank
    if not ranks.is_first:
        return []
    shards = {task.key: found[task.key] for task in tasks}
    if len(unchanged) < len(tasks):
        record = {"format_version": FORMAT_VERSION, "settings": settings, "shards": shards}
        with writing_to(job.folder):
            replace_file(path, json.dumps(record).encode())
    return list(shards.values())
