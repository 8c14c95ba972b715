"""Judging and merging results of format versions 1 and 2, which recorded no digests of their inputs."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.config.load import load_config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.migrations.fingerprints import EarlierPlan
from featstats_pl.migrations.records import upgraded_inputs
from featstats_pl.migrations.trust import code_is_unchanged, is_unchanged
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.marks import EXCLUDED


def _stamps(inputs: dict[str, Any], version: int) -> dict[str, str]:
    sources = (inputs["v2"] if version == 2 else inputs)["sources"]
    return {name: stamp for source in sources for name, stamp in source["files"].items()}


def _miscounts(stored: StoredResult) -> Iterator[str]:
    """What those versions got wrong."""
    marks, mixed_by = stored.tally.marks, (stored.settings.get("mixture") or {}).get("by")
    damaged = any(skip.kind == "damaged" for skip in stored.tally.skips)
    if (mixed_by in ("weight", "temperature") and damaged) or (
        mixed_by == "temperature" and marks.count("other_duration")
    ):
        yield "an earlier release weighed this mixture otherwise than training draws it"
    if marks.count(EXCLUDED) > len(marks.examples.get(EXCLUDED, ())):
        yield "an earlier release excluded every utterance of a repeated id"


def earlier_input_changes(stored: StoredResult, prepared: PreparedData) -> tuple[list[str], bool]:
    """(what has changed, whether all inputs could be judged)."""
    then, written = stored.inputs["earlier"]["inputs"], stored.inputs["earlier"]["written"]
    now, version = EarlierPlan(prepared.plan).inputs(), 2 if "v2" in then else 1
    old, new = _stamps(then, version), _stamps(now, version)
    old_stamps, new_stamps = set(old.values()), set(new.values())
    unchanged = {shard: is_unchanged(shard, written) for shard in prepared.plan.shards}
    edited = {shard.name for shard, same in unchanged.items() if same is False}
    by_change = {
        "added": [name for name in new if name not in old and new[name] not in old_stamps],
        "removed": [name for name in old if name not in new and old[name] not in new_stamps],
        "changed": [name for name in new if name in edited or new[name] != old.get(name, new[name])],
    }
    found = [f"inputs were {change}: {first_few(names)}" for change, names in by_change.items() if names]
    if not found and then["shards"] != now["shards"]:
        found.append(
            f"inputs are listed another number of times: {then['shards']:,} shards then, {now['shards']:,} now"
        )
    if not found and version == 2 and then["v2"].get("labels", now["v2"]["labels"]) != now["v2"]["labels"]:
        found.append(f"utterances have another {stored.settings['group_by']} now")
    if version == 1 and prepared.frontend and prepared.frontend.selects_frames:
        found.append("an earlier release counted the frames that your module's lengths or mask leave out")
    if not code_is_unchanged(prepared, written):
        found.append("your code, or a file that it uses, is newer than they are")
    return [*found, *_miscounts(stored)], None not in unchanged.values()


def _as_earlier(result: StoredResult, folder: Path) -> dict[str, Any]:
    """Today's results lack the old fingerprints, so their data is listed again."""
    there = result.working_directory
    if not (result.config and there and os.path.isdir(there) and os.path.samefile(there, ".")):
        raise FeatstatsError(
            f"To merge {folder} with results of an earlier release, run merge in the folder where it was made, or run "
            "fit again for the earlier ones. That reuses their saved progress."
        )
    prepared = PreparedData(load_config(result.config))
    if prepared.plan.order != result.inputs["order"]:
        raise FeatstatsError(f"The inputs of {folder} have changed since it was made. Run it again.")
    return EarlierPlan(prepared.plan).inputs()


def make_comparable(results: list[tuple[Path, StoredResult]]) -> None:
    """Has them all describe their inputs as the oldest does. Each comes with its folder."""
    listed = [(folder, result) for folder, result in results if "sources" in result.inputs]
    earlier = [result.inputs["earlier"] for _, result in listed if "earlier" in result.inputs]
    version = 2 if all("v2" in one["inputs"] for one in earlier) else 1
    written = min(one["written"] for one in earlier)
    for folder, result in listed:
        old = result.inputs["earlier"]["inputs"] if "earlier" in result.inputs else _as_earlier(result, folder)
        old = {key: value for key, value in old.items() if version == 2 or key != "v2"}
        if len(earlier) < len(listed):
            old.pop("survey", None)  # today's is a digest of other things
        result.inputs = upgraded_inputs(old, written, version)
