"""`--dry-run`: the config, the listing, and a few items from each source. Nothing is written."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from featstats_pl.data.pipeline import Pipeline
from featstats_pl.data.reader import Task
from featstats_pl.errors import FeatstatsError
from featstats_pl.run.dump import refuse_strays
from featstats_pl.run.engine import Engine
from featstats_pl.run.job import Job
from featstats_pl.run.own_pass import own_loader, shard_of
from featstats_pl.run.session import Session
from featstats_pl.run.summing import Sums
from featstats_pl.sources.shard import Item, Shard, Wanted
from featstats_pl.stats.tally import Tally

log = logging.getLogger(__name__)

ITEMS = 4  # from each of a source's first and last shards


@dataclass(eq=False, kw_only=True)
class _Beginning(Shard):
    whole: Shard

    def items(self, wanted: Wanted, positions: Collection[int] | None = None) -> Iterator[Item]:
        return islice(self.whole.items(wanted), ITEMS)


def _check_writable(folder: Path) -> None:
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise FeatstatsError(f"Cannot write to {folder}: {existing} is not a writable folder.")


def dry_run(job: Job) -> None:
    config = job.config
    pipeline, everything = Pipeline(config), Tally()
    engine = Engine(pipeline, Session(), Sums(config.stats.tokens, profiled=False))
    _check_writable(job.folder)
    if job.dumping:
        refuse_strays(Path(config.output.dir), config.dump.prefix, job.dump_shards)
    by_source: dict[str, list[Shard]] = defaultdict(list)
    for shard in [shard_of(own_loader(engine), engine, ITEMS)] if config.data.class_path else pipeline.plan.shards:
        by_source[shard.source or shard.name].append(shard)
    for source, shards in by_source.items():
        tally = Tally()
        ends = [
            _Beginning(name=one.name, content="", stamp=None, weight=1, whole=one)
            for one in {shards[0]: 0, shards[-1]: 0}
        ]
        engine.run_own([Task(shard) for shard in ends], lambda _, found: tally.merge(found), workers=0)  # noqa: B023
        everything.merge(tally)
        if not tally.utterances and (bad := [skip for skip in tally.skips if skip.kind != "empty"]):
            raise FeatstatsError(
                f"{source}: none of the items tried can be read. One is {bad[0].place}: {bad[0].reason}."
            )
        listed = f", {sum(shard.count or 0 for shard in shards):,} utterances" if shards[0].count else ""
        width = f" of {len(tally.moments.mean)} values" if tally.moments else ""
        found = f"{tally.frames:,} frames{width}, {tally.filtered} filtered, {len(tally.skips)} skipped"
        log.info("%s: %s shards%s. Tried %d: %s.", source, f"{len(shards):,}", listed, tally.items, found)
    if pipeline.reader.wanted.field and everything.utterances and not everything.groups:
        log.warning("stats.group_by: none of the items tried has a field '%s'.", config.stats.group_by)
    log.info("The dry run found no fault. Nothing was written.")
