"""Results, tallies and loader states of format versions 1 and 2, as today's records."""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from featstats_pl.base.redaction.secrets import without_secrets
from featstats_pl.stats.guards import exclusion_match
from featstats_pl.stats.marks import EXCLUDED

_NOT_IN_VERSION_1 = ("probe", "times_seen", "config", "working_directory")


def time_written(path: Path) -> list[int]:
    status = os.stat(path)
    return [status.st_mtime_ns, status.st_ctime_ns]


def _upgraded_covariance(old: dict[str, Any]) -> dict[str, Any]:
    upper = np.frombuffer(base64.b64decode(old["products"]), "<f8") / old["count"]
    return {"frames": round(old["count"]), "mean": old["centre"], "var": upper}


def upgraded_tally(tally: dict[str, Any]) -> dict[str, Any]:
    """What was counted stands in for training's plan, which these versions did not follow."""
    marks = dict(tally.get("marks", {}))
    if excluded := marks.get(EXCLUDED):
        marks[EXCLUDED] = {**excluded, "examples": [exclusion_match(name, "", 0, "") for name in excluded["examples"]]}
    histogram = (tally.get("profile") or {}).get("histogram", {})  # only a run with a report kept the range
    return {
        **tally,
        "min": histogram.get("low"),
        "max": histogram.get("high"),
        "covariance": tally.get("covariance") and _upgraded_covariance(tally["covariance"]),
        "outputs": {name: upgraded_tally(one) for name, one in tally.get("outputs", {}).items()},
        "marks": marks,
        "planned_utterances": tally.get("utterances", 1),  # version 1 did not count a source's
        "planned_length": tally.get("seconds") or tally["frames"],
        "sources": {name: upgraded_tally(one) for name, one in tally.get("sources", {}).items()},
    }


def upgraded_inputs(old: dict[str, Any], written: list[int], version: int = 2) -> dict[str, Any]:
    """With the old fingerprints under `earlier`. What `merge` compares is taken from that `version` of them."""
    newest = {**old, **(old.get("v2", {}) if version == 2 else {})}
    sources = [{"name": one["name"], "type": one["type"], "containers": []} for one in old["sources"]]
    sources[0]["containers"] = [
        {"name": "", "outlines": [""] * old["shards"], "read": []}
    ]  # only their number is known
    return {
        "corpus": newest["outline"],
        "order": [newest.get("order"), newest.get("labels")],
        "sketch": newest["sketch"],
        "survey": old.get("survey"),
        "sources": sources,
        "earlier": {"inputs": old, "written": written},
    }


def upgraded_result(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """`path` is its stats.json."""
    record = {**dict.fromkeys(_NOT_IN_VERSION_1), "code": {}, **upgraded_tally(record)}
    if record["format_version"] == 1:  # it recorded arguments such as hf_token
        if record["frontend"] and "init_args" in record["frontend"]:
            record["frontend"]["init_args"] = without_secrets(record["frontend"]["init_args"])
        record["inputs"] = without_secrets(record["inputs"]) if "data_module" in record["inputs"] else record["inputs"]
    if "sources" in record["inputs"]:
        record["inputs"] = upgraded_inputs(record["inputs"], time_written(path))
    return record


def upgraded_loader_state(state: Mapping[str, Any]) -> dict[str, Any]:
    legs = [{**leg, "open_streams": 4} for leg in state["legs"]]
    return {**state, "legs": legs, "seekable": None, "content": None, "frontend": None, "earlier_plan": True}
