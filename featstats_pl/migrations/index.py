"""The training index of format version 2."""

from pathlib import Path

from featstats_pl.base.digests import digest
from featstats_pl.data.reader import Reader
from featstats_pl.data.survey import ShardIndex, SurveyNeeds
from featstats_pl.data.task import Task
from featstats_pl.data.training.index_file import load_index
from featstats_pl.migrations.fingerprints import EarlierPlan
from featstats_pl.migrations.records import time_written
from featstats_pl.migrations.trust import is_unchanged
from featstats_pl.sources.plan import Plan

_SOURCE_KEYS = {"type", "name", "root", "allow_pipes", "column", "columns", "subsets", "pair", "sample_rate", "key"}


def earlier_index(folder: Path, plan: Plan, reader: Reader, questions: SurveyNeeds) -> dict[str, ShardIndex]:
    """What still holds of it, by today's keys. It knew excluded utterances only by ids that need not be unique."""
    options = []
    for source, _ in plan.sources:
        given = source.config.model_dump(include=_SOURCE_KEYS, exclude={"columns": {"mask", "padding", "frames"}})
        options.append((source.name, {**given, "feature_axis": source.config.feature_axis}))
    asked = {"lengths": questions.lengths, "health": questions.health}
    path = folder / f"{digest(options, reader.filters, sorted(reader.excluded.lines), reader.wanted.fields, asked)}.npz"
    old = load_index(path, version=1)
    keys = EarlierPlan(plan).keys if old else {}
    return {
        shard.key: old[key]._replace(stamp=reader.stamp(Task(shard)))
        for shard, key in keys.items()
        if key in old and not (old[key].excluded or shard.filters) and is_unchanged(shard, time_written(path))
    }
