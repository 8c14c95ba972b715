"""What a result records of its inputs, and whether they still hold that.

For each archive, manifest or folder it has the `outlines` of its shards, and under `read` each task that was read: its
shard's number, its positions as runs [start, stop) or null for all, and the digest of its content.
"""

import logging
import os
import posixpath
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from featstats_pl.base.arrays import Int64
from featstats_pl.base.differences import Names, differences
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.load import load_config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.task import Task
from featstats_pl.data.verifying import digests_now
from featstats_pl.output.result import StoredResult
from featstats_pl.sources.plan import Plan
from featstats_pl.sources.shard import Shard

log = logging.getLogger(__name__)

Runs = list[list[int]] | None


def _as_runs(positions: Int64 | None) -> Runs:
    if positions is None:
        return None
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [[int(run[0]), int(run[-1]) + 1] for run in runs if len(run)]


def _positions(runs: Runs) -> Int64 | None:
    return None if runs is None else np.concatenate([np.arange(start, stop) for start, stop in runs])


def inputs_record(plan: Plan, tasks: Iterable[Task], contents: Mapping[str, str]) -> dict[str, Any]:
    """`contents` are the tasks' digests, by their keys."""
    of_shard = defaultdict(list)
    for task in tasks:
        of_shard[task.shard].append([_as_runs(task.positions), contents[task.key]])

    def container(shards: list[Shard]) -> dict[str, Any]:
        read = [[number, *task] for number, shard in enumerate(shards) for task in of_shard.get(shard, ())]
        return {"name": shards[0].name, "outlines": [shard.outline for shard in shards], "read": read}

    return {
        "corpus": digest([(shard.name, shard.key) for shard in plan.shards]),
        "order": plan.order,
        "sketch": plan.sketch,
        "sources": [
            {"name": source.name, "type": source.type, "containers": list(map(container, containers))}
            for source, containers in plan.sources
        ],
    }


@dataclass(eq=False)
class _StoredShard:
    source: str
    name: str
    outline: str
    read: list[tuple[Runs, str]] = field(default_factory=list)


def _stored_shards(inputs: dict[str, Any]) -> Iterator[_StoredShard]:
    for source in inputs["sources"]:
        for container in source["containers"]:
            shards = [_StoredShard(source["name"], container["name"], outline) for outline in container["outlines"]]
            for number, runs, content in container["read"]:
                shards[number].read.append((runs, content))
            yield from shards


def _paired(stored: list[_StoredShard], planned: list[Shard]) -> dict[Shard, _StoredShard]:
    """By their outlines. Names only settle ties, since the data may have moved."""
    pairs: dict[Shard, _StoredShard] = {}
    for part_of in (str, posixpath.basename, lambda name: ""):
        taken = set(pairs.values())
        waiting: dict[tuple[str, str], deque[_StoredShard]] = defaultdict(deque)
        for old in (one for one in stored if one not in taken):
            waiting[old.outline, part_of(old.name)].append(old)
        for shard in planned:
            if shard not in pairs and (found := waiting.get((shard.outline, part_of(shard.name)))):
                pairs[shard] = found.popleft()
    return pairs


def mixture_differences(
    stored: StoredResult, prepared: PreparedData, renamed: Mapping[str, str], names: Names
) -> list[str]:
    """`renamed` gives the stored name of each source, by today's."""
    mixture = prepared.mixture and asdict(prepared.mixture)
    if mixture and len(set(renamed.values())) == len(renamed):
        mixture["values"] = {renamed.get(name, name): value for name, value in mixture["values"].items()}
    return list(differences(stored.settings.get("mixture"), mixture, "the mixture", names).values())


class InputChanges(NamedTuple):
    found: list[str]
    certain: bool  # False if some input cannot be judged by its content, and so only a sample can tell


def input_changes(stored: StoredResult, prepared: PreparedData, ranks: Ranks, names: Names) -> InputChanges:
    """`prepared` must filter and group as the stored result did. Every rank must call it."""
    planned = prepared.plan.shards
    ranks.require_same({"inputs": prepared.plan.order})
    if "earlier" in stored.inputs:
        from featstats_pl.migrations.inputs import earlier_input_changes

        changes, certain = ranks.broadcast(earlier_input_changes(stored, prepared) if ranks.is_first else ([], True))
        return InputChanges(changes + mixture_differences(stored, prepared, {}, names), certain)

    old = list(_stored_shards(stored.inputs))
    pairs = _paired(old, planned)
    old_names, new_names = {one.name for one in old}, {shard.name for shard in planned}
    taken = set(pairs.values())
    differing = dict.fromkeys(shard.name for shard in planned if shard not in pairs)
    differing |= dict.fromkeys(one.name for one in old if one not in taken)
    changed, certain = ([], True) if differing else _of_other_content(pairs, prepared, ranks)
    by_change = {
        "added": [name for name in differing if name not in old_names],
        "removed": [name for name in differing if name not in new_names],
        "changed": [name for name in differing if name in old_names and name in new_names] + changed,
    }
    found = [f"inputs were {change}: {first_few(files)}" for change, files in by_change.items() if files]
    renamed = {shard.source: one.source for shard, one in pairs.items()}
    return InputChanges(found + mixture_differences(stored, prepared, renamed, names), certain)


def _of_other_content(pairs: dict[Shard, _StoredShard], prepared: PreparedData, ranks: Ranks) -> tuple[list[str], bool]:
    """(the names of the containers that differ, whether all could be judged)."""
    reader, workers = prepared.bare_reader, prepared.workers(ranks.on_this_node())

    def digests(tasks: list[Task]) -> list[str]:
        return digests_now(reader, tasks, ranks, workers=workers, start_method=prepared.config.data.start_method)

    in_order = [shard for shard in prepared.plan.shards if shard in pairs]
    then = {Task(shard, _positions(runs)): content for shard in in_order for runs, content in pairs[shard].read}
    now = dict(zip(then, digests(list(then)), strict=True))
    differing = [task for task in then if now[task] != then[task]]
    # A command such as sox dithers, and so gives other bytes each time.
    of_commands = [task for task in differing if task.shard.runs_commands()]
    random = {task for task, again in zip(of_commands, digests(of_commands), strict=True) if again != now[task]}
    return list(dict.fromkeys(task.shard.name for task in differing if task not in random)), not random


def refuse_changed_content(merged: StoredResult) -> None:
    """Parts that were run days apart may have read other audio under the same names. Only the data can tell."""
    there = merged.working_directory
    if not (merged.config and merged.inputs.get("sources") and "earlier" not in merged.inputs):
        return
    try:
        prepared = PreparedData(load_config(merged.config))
        at_hand = there and os.path.samefile(there, ".") and prepared.plan.order == merged.inputs["order"]
    except (FeatstatsError, OSError):
        at_hand = False
    if not at_hand:
        log.info("The data is not at hand as the parts listed it. `featstats check` will say if the result fits it.")
        return
    pairs = _paired(list(_stored_shards(merged.inputs)), prepared.plan.shards)
    if changed := _of_other_content(pairs, prepared, Ranks())[0]:
        raise FeatstatsError(
            f"Some inputs were changed since they were read: {first_few(changed)}. Run the parts again, which reads "
            "only what has changed."
        )
