"""`--dry-run`: the config, the listing, and a few items from each source. Nothing is written."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.data.task import Task
from featstats_pl.passes.dump.layout import refuse_strays
from featstats_pl.passes.schedules.base import Round, Schedule
from featstats_pl.passes.schedules.own_loader import shard_of_loader
from featstats_pl.sources.shard import Item, NeededLabels, Shard
from featstats_pl.stats.tally import Tally

log = logging.getLogger(__name__)

ITEMS = 4  # from each of a source's first and last shards


@dataclass(eq=False, kw_only=True)
class _Beginning(Shard):
    whole: Shard

    def items(self, wanted: NeededLabels, positions: Collection[int] | None = None) -> Iterator[Item]:
        return islice(self.whole.items(wanted), ITEMS)


def _check_writable(folder: Path) -> None:
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise FeatstatsError(f"Cannot write to {folder}: {existing} is not a writable folder.")


def _report(source: str, shards: list[Shard], tally: Tally) -> None:
    if not tally.utterances and (bad := [skip for skip in tally.skips if skip.kind != "empty"]):
        raise FeatstatsError(f"{source}: none of the items tried can be read. One is {bad[0].place}: {bad[0].reason}.")
    listed = f", {sum(shard.count or 0 for shard in shards):,} utterances" if shards[0].count else ""
    width = f" of {len(tally.moments.mean)} values" if tally.moments else ""
    found = f"{tally.frames:,} frames{width}, {tally.filtered} filtered, {len(tally.skips)} skipped"
    log.info("%s: %s shards%s. Tried %d: %s.", source, f"{len(shards):,}", listed, tally.items, found)


class DryRun(Schedule):
    def rounds(self) -> Iterator[Round]:
        config = self.job.config
        _check_writable(self.job.folder)
        if self.job.dumping:
            refuse_strays(self.job, self.prepared.reader.outputs)
        by_source: dict[str, list[Shard]] = defaultdict(list)
        for shard in self.prepared.plan.shards if config.data.sources else [shard_of_loader(self, ITEMS)]:
            by_source[shard.source or shard.name].append(shard)
        for source, shards in by_source.items():
            self._of_source = Tally()
            ends = dict.fromkeys((shards[0], shards[-1]))
            tasks = [Task(_Beginning(name=one.name, source_type=one.source_type, weight=1, whole=one)) for one in ends]
            yield Round("Trying", tasks, shared=False)
            _report(source, shards, self._of_source)
        grouped = any(tally.groups for tally in self.totals.by_output.values())
        if self.prepared.reader.wanted.field and self.totals.utterances and not grouped:
            log.warning("stats.group_by: none of the items tried has a field '%s'.", config.stats.group_by)
        log.info("The dry run found no fault. Nothing was written.")

    def finished(self, task: Task, tally: Tally) -> None:
        self._of_source.merge(tally)
