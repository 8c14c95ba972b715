"""The schedule for the user's own loader."""

import logging
from collections.abc import Iterator

from featstats_pl.data.task import Task
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.resume.row_store import RowStore
from featstats_pl.passes.schedules.base import Round, Schedule
from featstats_pl.user_loaders.shard import LoaderShard, loader_shard

log = logging.getLogger(__name__)


def shard_of_loader(schedule: Schedule, most: int | None) -> LoaderShard:
    """This rank's share of the user's loader, or of a sample of about `most` of its items."""
    config = schedule.job.config
    frontend = schedule.prepared.frontend
    assert config.data.batch is not None
    loader = schedule.prepared.own_loader(schedule.ranks, schedule.trainer)
    rate = (config.data.batch.sample_rate or frontend.options.sample_rate) if frontend else None
    if rate and not config.data.batch.sample_rate:
        log.info("Your waveforms have no sample_rate given, so the front end's %d Hz is assumed.", rate)
    return loader_shard(loader, config, schedule.ranks, rate, most, frontend.options.channel_count if frontend else 1)


class OwnLoader(Schedule):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.job.writes:
            self.rows = RowStore(self.job.folder, None)
            log.info("Your own data module cannot resume: an interrupted pass starts again.")
        self.shard = shard_of_loader(self, self.job.config.stats.max_utterances)
        if self.shard.indices is None:
            self.shard.weight = 0  # how far it has got is not known

    def rounds(self) -> Iterator[Round]:
        yield Round("Reading", [Task(self.shard)], shared=False)
        self.shard.check_read(self.totals.items)

    def complete(self, result: StoredResult) -> None:
        if self.shard.cut_short:
            method = "first" if self.shard.indices is None else "max_utterances"
            result.sample = {"method": method, "drawn": result.tally.items, "of": self.shard.drawn_from}
