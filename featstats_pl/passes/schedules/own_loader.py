"""The schedule for the user's own loader."""

import logging
from collections.abc import Iterator

from featstats_pl.data.reader import Task
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.job import Round, Run, Schedule
from featstats_pl.passes.resume.row_store import RowStore
from featstats_pl.stats.tally import Tally
from featstats_pl.user_loaders.module import training_loader
from featstats_pl.user_loaders.shard import LoaderShard, loader_shard

log = logging.getLogger(__name__)


def shard_of_loader(run: Run, most: int | None) -> LoaderShard:
    """This rank's share of the user's loader, or of a sample of about `most` of its items."""
    config, frontend = run.job.config, run.pipeline.frontend
    assert config.data.batch is not None
    if run.job.loader:
        loader = run.job.loader.make(run)
    else:
        first_on_node = run.trainer.local_rank == 0
        loader = training_loader(config.data, run.ranks, first_on_node=first_on_node, trainer=run.trainer)
    rate = (config.data.batch.sample_rate or frontend.options.sample_rate) if frontend else None
    if rate and not config.data.batch.sample_rate:
        log.info("Your waveforms have no sample_rate given, so the front end's %d Hz is assumed.", rate)
    return loader_shard(loader, config, run.ranks, rate, most)


class OwnLoader(Schedule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        if run.job.writes:
            self.rows = RowStore(run.job.folder, None)
            log.info("Your own data module cannot resume: an interrupted pass starts again.")
        self.shard = shard_of_loader(run, run.job.config.stats.max_utterances)
        if self.shard.indices is None:
            self.shard.weight = 0  # how far it has got is not known

    def rounds(self) -> Iterator[Round]:
        yield Round("Reading", [Task(self.shard)], shared=False)
        self.shard.check_read(self.run.totals.items)

    def finished(self, task: Task, tally: Tally) -> None:
        self.run.totals.merge(tally)

    def complete(self, result: StoredResult) -> None:
        if self.shard.cut_short:
            method = "first" if self.shard.indices is None else "max_utterances"
            result.sample = {"method": method, "drawn": result.tally.items, "of": self.shard.drawn_from}
