"""The stats pass: one forward-only epoch over the training data, one all-reduce, and rank 0 writes."""

import time
from collections.abc import Sequence
from contextlib import closing

import torch
from lightning.pytorch import Trainer

from featstats_pl.base.compat import full_float32
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.cluster.all_reduce import AllReduce
from featstats_pl.cluster.ranks import Ranks, joined_ranks
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.task import Task
from featstats_pl.io.staging import claimed
from featstats_pl.output.folder.publish import Published
from featstats_pl.output.public_result import Result
from featstats_pl.passes.bottleneck import describe_speed
from featstats_pl.passes.counting.device_counter import DeviceCounter
from featstats_pl.passes.counting.device_frontend import DeviceFrontEnd
from featstats_pl.passes.counting.placement import place_frontend, rank_device
from featstats_pl.passes.counting.reports import Counted
from featstats_pl.passes.counting.sample_batches import SampleBatch
from featstats_pl.passes.counting.task_counter import Counting
from featstats_pl.passes.forward_only import ForwardOnlyModule, plain_arithmetic
from featstats_pl.passes.given_data import GivenData, prepared_from, with_trainers_data
from featstats_pl.passes.job import Job
from featstats_pl.passes.kmeans.files import check_clustering
from featstats_pl.passes.loader import StatsLoader
from featstats_pl.passes.outcome import judged_result, write_result
from featstats_pl.passes.preflight import check_folder, require_same_job
from featstats_pl.passes.progress_bar import Progress
from featstats_pl.passes.provenance import provenance
from featstats_pl.passes.reduce import reduce_tally
from featstats_pl.passes.schedules.base import Schedule
from featstats_pl.passes.schedules.choose import schedule_for
from featstats_pl.stats.tally import Tally


class StatsModule(ForwardOnlyModule):
    """Computes the statistics of the training data, and writes them to the config's `output.dir`.

    Each utterance counts once, without dither or augmentation, however uneven the ranks, and whatever the Trainer's
    precision and sampler settings. The Trainer decides the ranks and devices, so `trainer` in the config is not used.

    Example:
        >>> import lightning
        >>> from featstats_pl import AudioDataModule, StatsModule
        >>> module = StatsModule(AudioDataModule("configs/stats.yaml"))
        >>> _ = lightning.Trainer(logger=False, enable_progress_bar=False).validate(module, verbose=False)
        >>> module.result.mean.shape  # float64, on every rank
        (80,)
    """

    def __init__(self, config: GivenData = None, overrides: Sequence[str] = ()) -> None:
        """
        Args:
            config: The `AudioDataModule` that training uses, or its config: a YAML file, a mapping or a DictConfig.
                Without one, it is the data module that `Trainer.validate` is given.
            overrides: key=value, as on the command line.
        """
        super().__init__()
        self.prepared = prepared_from(config, overrides)
        self.overrides = overrides
        self.job: Job | None = None  # the commands ask for more than the config does, such as a dump or a part
        # The accumulators are no buffers, which DDP would overwrite with rank 0's and `precision` would cast.
        self.totals = Tally()
        self.published: Published | None = None  # on rank 0
        self._result: Result | None = None

    @property
    def result(self) -> Result:
        if self._result is None:
            raise FeatstatsError(
                "No pass has finished in this process. Call Trainer.validate(module). If its strategy runs the ranks "
                "in other processes, as ddp_spawn does, use Result.load on the config's output.dir."
            )
        return self._result

    def setup(self, stage: str) -> None:
        super().setup(stage)
        prepared = with_trainers_data(self.prepared, self.overrides, self)
        if self.job is None:  # a later pass of this module must list the files again
            prepared = PreparedData(prepared.config, prepared.in_hand)
        job = self.job or Job(prepared.config)
        has_bar = self.trainer.progress_bar_callback is not None
        self.plan(job, prepared, self.trainer.strategy.root_device, self.trainer, shows_progress=not has_bar)

    def plan(
        self, job: Job, prepared: PreparedData, device: torch.device, trainer: Trainer | None, *, shows_progress: bool
    ) -> None:
        """Meets the other ranks, lists the data, takes up saved progress and places the front end."""
        hold = self.resources.enter_context
        self._started = time.perf_counter()
        self._result = None
        self.finished = False
        self.totals = Tally()

        self.ranks = Ranks() if trainer and trainer.world_size == 1 else hold(joined_ranks())
        job.check(has_loader=prepared.in_hand is not None)
        if self.ranks.is_first and job.writes:
            hold(claimed(job.folder))
        self.rank_device = hold(rank_device(device))
        self.all_reduce = AllReduce(self.ranks, self.rank_device)
        progress = hold(closing(Progress(self.ranks, shows_progress)))
        hold(full_float32())

        self.planned = provenance(job, prepared)
        require_same_job(job, prepared, self.planned, self.ranks)
        if self.ranks.is_first and (job.writes or job.purpose == "dry run"):
            check_folder(job, prepared, self.planned)
            if job.clustering:
                check_clustering(job, prepared)
        self.schedule = hold(closing(self._new_schedule(job, prepared, progress, trainer)))

        with plain_arithmetic(self.rank_device):
            placed = place_frontend(prepared.frontend, job.config.data.frontend_on, self.rank_device, self.ranks)
        counting = self._new_counting()
        self.frontend = DeviceFrontEnd(prepared.reader, placed) if placed else None
        self.counter = DeviceCounter(counting, self.frontend) if self.frontend else None
        self.loader = hold(closing(StatsLoader(self.schedule, counting, self.frontend, self.rank_device)))
        self.ranks.barrier()  # Lightning's own barriers are less patient

    def _new_schedule(self, job: Job, prepared: PreparedData, progress: Progress, trainer: Trainer | None) -> Schedule:
        return schedule_for(job)(job, prepared, self.ranks, progress, self.totals, trainer)

    def _new_counting(self) -> Counting:
        return Counting.of(self.schedule.job.config, self.schedule.prepared.reader, self.schedule.pieces)

    def val_dataloader(self) -> StatsLoader:
        return self.loader

    def validation_step(self, batch: SampleBatch | Counted, batch_idx: int) -> None:
        if isinstance(batch, SampleBatch):  # otherwise the workers ran the front end and took the sums
            assert self.frontend and self.counter
            with plain_arithmetic(self.rank_device):
                features = self.frontend(batch)
                batch = self.counter.update(features, self.loader.tasks)
        for task, tally in self.loader.finished_tasks(batch):
            self._add(task, tally)

    def _add(self, task: Task, tally: Tally) -> None:
        self.totals.merge(tally, task.shard.source)
        self.schedule.finished(task, tally)

    def on_validation_epoch_end(self) -> None:
        self.loader.check_ended()
        reduce_tally(self.totals, self.ranks, self.all_reduce)
        if self.schedule.rows:
            self.planned.details = self.schedule.rows.gather(self.ranks)

        job = self.schedule.job
        result = None
        if self.ranks.is_first and job.purpose == "result":
            result = judged_result(self.planned, self.totals, self.schedule)
            if job.writes:
                self.published = write_result(result, self.schedule, describe_speed(self.loader, self._seconds()))
        self._result = self.ranks.broadcast(result)
        self.finished = True
        self.release()

    def _seconds(self) -> float:
        return time.perf_counter() - self._started

    def metrics(self) -> dict[str, float]:
        so_far = self.schedule.progress.metrics()
        if self._result is None:
            return so_far
        tally = self._result.tally
        return {
            "utterances": tally.utterances,
            "frames": tally.frames,
            "skipped": len(tally.skips),
            "filtered": tally.filtered,
            "hours": tally.seconds / 3600,
            "wall_seconds": self._seconds(),
            "times_real_time": so_far["times_real_time"],
        }
