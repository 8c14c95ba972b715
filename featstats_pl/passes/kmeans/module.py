"""k-means as more forward-only epochs over the frames that a `StatsModule` has counted."""

import logging

from lightning.pytorch import Trainer

from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.task import Task
from featstats_pl.passes.counting.task_counter import Counting
from featstats_pl.passes.job import Job
from featstats_pl.passes.kmeans.files import write_centroids
from featstats_pl.passes.kmeans.gathering import Gathered
from featstats_pl.passes.kmeans.schedule import Clustering
from featstats_pl.passes.module import StatsModule
from featstats_pl.passes.progress_bar import Progress
from featstats_pl.passes.schedules.whole import WholeCorpus
from featstats_pl.stats.tally import Tally

log = logging.getLogger(__name__)


class KMeansModule(StatsModule):
    schedule: Clustering

    def __init__(self, counted: StatsModule) -> None:
        super().__init__(counted.schedule.prepared)
        self.job = counted.job
        self._statistics = counted.result
        self._tasks = counted.schedule.tasks if isinstance(counted.schedule, WholeCorpus) else None
        self._published_before = counted.published

    def _new_schedule(
        self, job: Job, prepared: PreparedData, progress: Progress, trainer: Trainer | None
    ) -> Clustering:
        common = job, prepared, self.ranks, progress, self.totals, trainer
        return Clustering(*common, self._statistics, self._tasks, self.all_reduce)

    def _new_counting(self) -> Counting:
        return Counting(self.schedule.prepared.reader, self.schedule.options, [], [Gathered], None)

    def _add(self, task: Task, tally: Tally) -> None:
        self.schedule.finished(task, tally)

    def on_validation_epoch_end(self) -> None:
        self.loader.check_ended()
        if self._published_before:  # on rank 0
            names = write_centroids(self.schedule.clusters.centroids, self.schedule.job, self.schedule.prepared)
            self.published = self._published_before._replace(names=[*self._published_before.names, *names])
            log.info("Wrote %s/: %s", self.schedule.job.folder, ", ".join(names))
        self._result = self._statistics
        self.finished = True
        self.release()
