"""Saved progress of format versions 1 and 2, with a dump's pieces, carried over into today's folder."""

import ast
import inspect
import json
import os
import shutil
import struct
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from featstats_pl.base.arrays import Array
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import BadItem
from featstats_pl.base.user_code import named_files
from featstats_pl.config.frontend import resampler_for
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.task import Task
from featstats_pl.frontends.base import Chunk
from featstats_pl.frontends.probe import same_values
from featstats_pl.migrations.fingerprints import EarlierPlan
from featstats_pl.migrations.records import time_written, upgraded_tally
from featstats_pl.migrations.trust import code_is_unchanged, is_unchanged
from featstats_pl.output.details import Block, read_block
from featstats_pl.output.encoding import decode
from featstats_pl.passes.dump.formats import Shape
from featstats_pl.passes.dump.labels import LABEL
from featstats_pl.passes.dump.pieces import HELD, add_to_index, new_piece, task_tag
from featstats_pl.passes.dump.shards import Dump
from featstats_pl.passes.resume.saved import task_record
from featstats_pl.passes.schedules.selection import in_stretches
from featstats_pl.stats import marks
from featstats_pl.stats.tokens import TOKENIZER_KEY

_LENGTH = struct.Struct("<Q")


def _source_of(code: Any) -> str | None:
    try:
        return inspect.getsource(inspect.getmodule(code) or code)
    except (OSError, TypeError):
        return None


def _code_stamp(code: Any, arguments: dict[str, Any]) -> str:
    files = [(path.stat().st_size, path.stat().st_mtime_ns) for path in named_files(arguments)]
    return digest(code and _source_of(code), files)


def _frontend_codes(prepared: PreparedData) -> Iterator[Any]:
    """As version 2 and version 1 knew the user's module."""
    frontend = prepared.frontend
    if frontend is None or "frontend" not in prepared.user_code:
        yield None
        return
    code, arguments = prepared.user_code["frontend"]
    source = _source_of(code)
    yield source and ast.unparse(ast.parse(source)), digest(arguments), _code_stamp(None, arguments)
    if frontend.selects_frames:  # version 1 counted them all
        return
    rate = frontend.options.sample_rate
    noise = torch.randn(2 * rate, generator=torch.Generator().manual_seed(0), dtype=torch.float32)[:rate] / 10
    with suppress(BadItem):
        trial = [torch.from_numpy(one).double() for one in frontend.features(Chunk(noise.numpy())).values()]
        yield " ".join([_code_stamp(code, arguments), *(f"{one.mean():.4g} {one.std():.4g}" for one in trial)])


def _folders(root: Path, prepared: PreparedData, dumping: bool) -> Iterator[tuple[Path, str]]:
    """Each with its resampler. The caiman preset has had others."""
    config, described, tokens = prepared.config, prepared.describe_frontend(), None
    if settings := config.stats.tokens:
        spec, tokenizer = settings.tokenizer, None
        if spec:
            code, arguments = prepared.user_code[TOKENIZER_KEY]
            tokenizer = spec if isinstance(spec, str) else spec.class_path, arguments, _code_stamp(code, arguments)
        tokens = settings.column, tokenizer
    later = {"exclude": prepared.excluded.record, "covariance": config.stats.covariance}
    rest: list[Any] = [
        config.data.filters,
        prepared.reader.wanted.field,
        tokens,
        config.output.report or config.output.table,
    ]
    rest += [dumping, later] if any(later.values()) else [dumping]
    for code in _frontend_codes(prepared):
        for resampler in dict.fromkeys([described["resampler"], "dali", "soxr"] if described else [""]):
            folder = root / digest(described and {**described, "resampler": resampler}, code, *rest)
            if folder.is_dir() and _gives_the_same_values(folder, prepared):
                yield folder, resampler


def _gives_the_same_values(folder: Path, prepared: PreparedData) -> bool:
    if not (folder / "probe.json").exists() or not prepared.frontend:
        return True
    with suppress(ValueError, KeyError):
        return same_values(json.loads((folder / "probe.json").read_text())["probe"], prepared.frontend.probe() or {})
    return False


def earlier_records(path: Path) -> Iterator[dict[str, Any]]:
    """Up to the first that is cut off or damaged."""
    with open(path, "rb") as file:
        while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
            try:
                yield decode(zlib.decompress(file.read(min(_LENGTH.unpack(header)[0], path.stat().st_size))))
            except (zlib.error, ValueError):
                return


def _counts_alike_today(record: dict[str, Any], task: Task, resampler: str, prepared: PreparedData) -> bool:
    tally, options = record["tally"], prepared.config.frontend
    doubtful = {marks.EXCLUDED, "other_duration"}
    if record["format_version"] == 1 and task.shard.count is None:  # it missed some of an archive's labels
        doubtful |= {marks.UNTRANSCRIBED, marks.UNGROUPED}
    if options and resampler != resampler_for(options.resampler, task.shard.source_type):
        doubtful.add(marks.RESAMPLED)
    return not tally["skips"] and doubtful.isdisjoint(tally["marks"])


def _copy_rows(old: Path, new: Path, keys: dict[str, str]) -> None:
    for path in old.glob("*.rows"):
        with open(path, "rb") as source, open(new / path.name, "wb") as target:
            while block := read_block(source):
                if block.head["task"] in keys:
                    target.write(Block({**block.head, "task": keys[block.head["task"]]}, block.body).encoded())


def _of_task(task: Task, dump: Dump, contents: dict[str, str]) -> Array:
    """HELD [positions], without frames yet. These versions took no digest of the values, so a random name serves."""
    positions = dump.layout.positions(task)
    held = np.zeros(len(positions), HELD)
    held["task"] = task_tag(task.key, contents[task.key])
    held["position"] = positions
    held["values"] = np.frombuffer(os.urandom(16 * len(held)), "S16")
    return held


def _lay_out(held: Array, rows: Array, frames: Array, start: int, stop: int) -> int:
    """Those `rows` fill a file's bytes from `start` to `stop`, as float32. Returns their width."""
    width = (stop - start) // max(1, 4 * int(frames.sum()))
    sizes = 4 * width * frames
    held["frames"][rows] = frames
    held["size"][rows] = sizes
    held["offset"][rows] = start + sizes.cumsum() - sizes
    held["width"] = width
    held["dtype"] = held["stored_as"] = b"<f4"
    return width


def _carry_shards(dump: Dump, tasks: list[Task], contents: dict[str, str]) -> None:
    lines = np.zeros(dump.shards[-1].span.stop, HELD)
    for task in tasks:
        lines[dump.lines_of(task)] = _of_task(task, dump, contents)
    for shard in dump.shards:
        data, lengths = (dump.folder / name for name in shard.names)
        held = lines[shard.lines].copy()
        frames = np.array(lengths.read_text().split(), np.int64)
        with open(data, "rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            width = _lay_out(held, np.arange(len(held)), frames, file.tell(), data.stat().st_size)
        state = dump.state(held, np.empty(0, LABEL), Shape(int(frames.sum()), width, "<f4"))
        dump.record(shard, held, state, {name: dump.digests.of(name) for name in shard.names})


def _carry_dump(old: Path, dump: Dump, tasks: dict[str, Task], contents: dict[str, str], order: list[str]) -> None:
    """`tasks` are by their old keys, in the plan's order."""
    for output in dump.outputs:
        for key, task in tasks.items():
            with suppress(OSError, ValueError, KeyError):
                record = json.loads((old / "pieces" / output / f"{key}.json").read_text())
                positions, frames = np.array(record["index"], np.int64).reshape(-1, 2).T
                held = _of_task(task, dump, contents)
                _lay_out(held, held["position"].searchsorted(positions), frames, 0, record["bytes"])
                os.replace(old / "pieces" / output / f"{key}.rows", piece := new_piece(dump.pieces / output))
                add_to_index(piece, held)
    with suppress(OSError, ValueError):
        paths = [dump.folder / name for shard in dump.shards for name in shard.names]
        stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        states = [digest(list(tasks), dump.layout.starts, stamps, *more) for more in ([], order)]
        regrouped = any(
            (starts := task.shard.cluster_starts()) is not None and len(starts) != task.shard.count
            for task in tasks.values()
        )
        if json.loads((old / "dumped.json").read_text())["state"] == states[regrouped]:
            _carry_shards(dump, list(tasks.values()), contents)


def carry_over(
    folder: Path,
    tasks: list[Task],
    prepared: PreparedData,
    dump: Dump | None,
    digests: Callable[[list[Task]], list[str]],
) -> None:
    """Into today's `folder`, for the tasks whose files have not changed since. `digests` reads them once for that."""
    config = prepared.config
    if (
        prepared.centroids
        or (config.stats.tokens and config.stats.tokens.size)
        or (dump and config.dump.format != "npy")
    ):
        return  # these versions had no such keys, so their folders' names do not show them
    for old, resampler in list(_folders(folder.parent, prepared, dump is not None)):
        files = [*sorted(old.glob("*.units")), *sorted(old.glob("*.journal"))]
        records = [(record, time_written(path)) for path in files for record in earlier_records(path)]
        saved = {key for record, _ in records for key in record["tasks"]}
        split = {key.rpartition(".")[0] for key in saved}
        earlier, by_old_key = EarlierPlan(prepared.plan), dict[str, Task]()
        for task in tasks:
            key = earlier.keys[task.shard]
            for one in in_stretches(task) if task.count is None and key in split and key not in saved else [task]:
                by_old_key[key + one.key.removeprefix(task.shard.key)] = one

        code_holds = records and code_is_unchanged(prepared, min(written for _, written in records))
        trusted = [
            record
            for record, written in records
            if code_holds
            and all(
                key in by_old_key and is_unchanged(by_old_key[key].shard, written) is not False
                for key in record["tasks"]
            )
            and _counts_alike_today(record, by_old_key[record["tasks"][0]], resampler, prepared)
        ]
        wanted = list(dict.fromkeys(by_old_key[key] for record in trusted for key in record["tasks"]))
        contents = dict(zip((task.key for task in wanted), digests(wanted), strict=True))
        # Reading them has shown which are held whole by files that have a stamp.
        cached = prepared.reader.cache.load() if prepared.reader.cache else {}
        contents = {task.key: contents[task.key] for task in wanted if prepared.reader.stamp(task) in cached}
        kept = {key: task for key, task in by_old_key.items() if task.key in contents}

        folder.mkdir(parents=True, exist_ok=True)
        _copy_rows(old, folder, {key: task.key for key, task in kept.items()})
        with open(folder / f"{uuid.uuid4().hex}.tasks", "wb") as file:
            for record in (record for record in trusted if all(key in kept for key in record["tasks"])):
                own = {kept[key].key: contents[kept[key].key] for key in record["tasks"]}
                rows = record.get("rows") or {"file": None, "tasks": 1}  # version 1 kept none
                file.write(task_record(own, upgraded_tally(record["tally"]), rows))
        if dump:
            _carry_dump(old, dump, kept, contents, [earlier.inputs()["v2"]["order"]])
        if len(kept) == len(saved) and not (old / "dumped.json").exists():  # which alone shows that shards are ours
            shutil.rmtree(old)
