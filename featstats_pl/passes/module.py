"""The stats pass: one forward-only epoch over the training data, one all-reduce, and rank 0 writes."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer

from featstats_pl.base.compat import full_float32
from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.base.lightning_bases import Callback, LightningModule
from featstats_pl.cluster.all_reduce import AllReduce
from featstats_pl.cluster.failure import Failure
from featstats_pl.cluster.ranks import Ranks, joined_ranks
from featstats_pl.config.load import ConfigLike, load_config
from featstats_pl.data.pipeline import Pipeline
from featstats_pl.io.staging import claimed
from featstats_pl.output.public_result import Result
from featstats_pl.passes.counting.placement import rank_device
from featstats_pl.passes.epoch import Epoch, Step
from featstats_pl.passes.job import Job, Run
from featstats_pl.passes.outcome import judged_result, write_result
from featstats_pl.passes.progress_bar import Progress
from featstats_pl.passes.provenance import provenance
from featstats_pl.passes.reduce import reduce_tally
from featstats_pl.passes.schedules.choose import schedule_for
from featstats_pl.stats.tally import Tally

_LOG_SECONDS = 10.0


class StatsModule(LightningModule):
    """Computes the statistics of a config's data, and writes them to its `output.dir`.

    Each utterance counts once, however uneven the ranks, and whatever the Trainer's precision and sampler settings. The
    Trainer decides the ranks and devices, so the config's `trainer` section is not used. Example::

        module = StatsModule("stats.yaml")
        lightning.Trainer(devices=2, strategy="ddp").validate(module)
        module.result.mean  # float64 [D], on every rank

    It runs under `validate`: `Trainer.fit` refuses a module without parameters, and hangs on uneven ranks.
    """

    def __init__(self, config: ConfigLike, overrides: Sequence[str] = ()) -> None:
        """`config` is a YAML file, a mapping or a DictConfig. `overrides` are key=value, as on the command line."""
        super().__init__()
        self.job = Job(load_config(config, overrides))
        # The accumulators are no buffers, which DDP would overwrite with rank 0's and `precision` would cast.
        self.totals = Tally()
        self._pipeline: Pipeline | None = None
        self._result: Result | None = None
        self._resources = ExitStack()

    @classmethod
    def _for(cls, job: Job, pipeline: Pipeline | None = None) -> "StatsModule":
        module = cls(job.config)
        module.job, module._pipeline = job, pipeline
        return module

    @property
    def result(self) -> Result:
        if self._result is None:
            raise FeatstatsError(
                "No pass has finished in this process. Call Trainer.validate(module). If its strategy runs the ranks "
                f"in other processes, as ddp_spawn does, use Result.load({str(self.job.folder)!r})."
            )
        return self._result

    # The four stages of a pass.

    def _plan(self, device: torch.device, trainer: Trainer | None, *, alone: bool, shown: bool) -> None:
        job, enter, started = self.job, self._resources.enter_context, time.perf_counter()
        ranks = Ranks() if alone else enter(joined_ranks())
        job.check()
        if ranks.is_first and job.writes:
            enter(claimed(job.folder))
        pipeline, self._pipeline = self._pipeline or Pipeline(job.config), None
        device = enter(rank_device(device))
        self._all_reduce = AllReduce(ranks, device)
        progress = enter(closing(Progress(ranks, shown)))
        enter(full_float32())
        self.totals, self._result = Tally(), None
        workers, planned = pipeline.workers(ranks.on_this_node()), provenance(job, pipeline)
        self._run = Run(job, pipeline, ranks, device, trainer, progress, self.totals, workers, planned, started)
        self._schedule = enter(closing(schedule_for(self._run)))
        with _plain_arithmetic(device):  # it tries the front end
            self._epoch = enter(closing(Epoch(self._run, self._schedule)))
        ranks.barrier()  # Lightning's own barriers are less patient

    def _step(self, batch: Step) -> None:
        with _plain_arithmetic(self._run.device):
            self._epoch.step(batch)

    def _reduce(self) -> None:
        self._epoch.check_finished()
        reduce_tally(self.totals, self._run.ranks, self._all_reduce)
        if rows := self._schedule.rows:
            self._run.result.details = rows.gather(self._run.ranks)

    def _write(self) -> None:
        run, result = self._run, None
        if run.ranks.is_first and (result := judged_result(run, self._schedule)) and run.job.writes:
            write_result(result, run, self._schedule, self._epoch.speed_in_words())
        self._result = run.ranks.broadcast(result)

    def _release(self, error: BaseException | None = None) -> None:
        """With an `error`, the other ranks are told of it."""
        resources, self._resources = self._resources, ExitStack()
        resources.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def _run_in_place(self, device: torch.device, trainer: Trainer | None = None) -> "StatsModule":
        """The same stages where Lightning's loop is not ours to use: inside the user's Trainer, or in a function."""
        try:
            with _plain_arithmetic(device):
                self._plan(device, trainer, alone=trainer is not None and trainer.world_size == 1, shown=True)
                for batch in self._epoch:
                    self._step(batch)
                self._reduce()
                self._write()
        except BaseException as error:
            self._release(error)
            raise
        self._release()
        return self

    # Lightning's hooks.

    def configure_callbacks(self) -> Callback:
        return _ReleaseOnFailure()

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if stage != "validate" or trainer.limit_val_batches != 1.0 or isinstance(trainer.limit_val_batches, int):
            raise ConfigError(
                "StatsModule needs Trainer.validate, without limit_val_batches or fast_dev_run. "
                "For a quick trial, set stats.max_utterances."
            )
        alone, has_bar = trainer.world_size == 1, trainer.progress_bar_callback is not None
        self._plan(trainer.strategy.root_device, trainer, alone=alone, shown=not has_bar)
        self._next_log = time.monotonic() + _LOG_SECONDS

    def on_validation_start(self) -> None:
        """Lightning answers SIGTERM with a collective that other ranks may never join, and then with status 0."""
        self._terminated = False
        if threading.current_thread() is threading.main_thread():
            self._resources.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self._on_sigterm))

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True
        raise Failure.of_signal(signal.SIGTERM).as_error()

    def val_dataloader(self) -> Epoch:
        """It has no length or sampler, so Lightning repeats and drops nothing, and takes a rank without data."""
        return self._epoch

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        if not isinstance(batch, Step):
            raise ConfigError("StatsModule reads the data that its config names. Give Trainer.validate no other.")
        self._step(batch)

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self._terminated:  # the handler's error may have been swallowed
            self._on_sigterm()
        if time.monotonic() > self._next_log:
            self._next_log = time.monotonic() + _LOG_SECONDS
            self._log(self._run.progress.metrics())

    def on_validation_epoch_end(self) -> None:
        self._reduce()
        self._write()
        if self._result:
            self._log(self._epoch.metrics(self._result.tally))
        self._release()

    def _log(self, metrics: dict[str, float]) -> None:
        for logger in self.trainer.loggers if self._run.ranks.is_first else ():  # self.log would round to float32
            logger.log_metrics({f"stats/{name}": value for name, value in metrics.items()}, self._epoch.steps)


class _ReleaseOnFailure(Callback):
    """A module has no hook of its own for this."""

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(pl_module, StatsModule):
            pl_module._release(exception)


@contextmanager
def _plain_arithmetic(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast, and float32 by default, whatever the Trainer or the script around us has set."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.no_grad(), torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)
