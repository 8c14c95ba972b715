"""Statistics for the model before its first step."""

import logging
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from featstats_pl.config.load import ConfigLike, load_config
from featstats_pl.config.schema import Config
from featstats_pl.data.module import AudioDataModule
from featstats_pl.data.pipeline import Pipeline
from featstats_pl.errors import ConfigError, FeatstatsError
from featstats_pl.own.module import describe_module
from featstats_pl.ranks import Ranks
from featstats_pl.results.compare import differences, frontend_differences, in_words
from featstats_pl.results.reference import FOREIGN, holds_statistics, load_statistics
from featstats_pl.results.staging import claimed
from featstats_pl.run.job import Job
from featstats_pl.run.progress import Progress
from featstats_pl.run.session import Session
from featstats_pl.run.stats_pass import run_stats_pass
from featstats_pl.stats.moments import Moments
from train_hooks.normalize import normalizers_in

log = logging.getLogger("featstats_pl")


class StatsCallback(Callback):
    """Gives every `Normalize` in the model the statistics in `output.dir`, computing them first if there are none.

    `config` defaults to that of the Trainer's `AudioDataModule`. A `Normalize` that already has statistics, as after a
    resume, keeps them: the weights were trained on those.
    """

    def __init__(self, config: ConfigLike | None = None) -> None:
        self.config = None if config is None else load_config(config)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        normalizers = normalizers_in(pl_module, "StatsCallback")
        data = getattr(trainer, "datamodule", None)
        trained_on = data.config if isinstance(data, AudioDataModule) else self.config
        if trained_on is None:
            raise ConfigError(
                "StatsCallback needs a config, since the Trainer has no AudioDataModule to take one from."
            )
        with isolate_rng():
            moments = _statistics(self.config or trained_on, trained_on, trainer)
        for normalize in normalizers:
            if not len(normalize.mean):
                normalize.set_statistics(moments.mean, moments.var)
            elif not np.array_equal(normalize.mean.float().cpu().numpy(), moments.mean.astype(np.float32)):
                log.warning("The model keeps its own statistics, which differ from those in the output folder.")


def _statistics(config: Config, trained_on: Config, trainer: Trainer) -> Moments:
    """Rank 0 decides and reads, so the nodes need no shared folder. Its refusal is raised on every rank."""
    ranks, folder = Ranks.of_this_job(), Path(config.output.dir)
    if not ranks.broadcast(holds_statistics(folder)):
        _compute(config, ranks, trainer)
    found: Moments | FeatstatsError | None = None
    if ranks.is_first:
        try:
            found = _load(folder, trained_on)
        except FeatstatsError as error:
            found = error
    found = ranks.broadcast(found)
    if not isinstance(found, Moments):
        raise found or AssertionError
    return found


def _compute(config: Config, ranks: Ranks, trainer: Trainer) -> None:
    job, progress = Job(config), Progress(shown=ranks.is_first)
    device, first_on_node = trainer.strategy.root_device, trainer.local_rank == 0
    device = device if device.type == "cuda" else torch.device("cpu")
    session = Session(ranks, device, trainer.num_devices, first_on_node, progress=progress, trainer=trainer)
    with ExitStack() as stack:
        stack.callback(progress.end)
        if ranks.is_first:
            stack.enter_context(claimed(job.folder))
        run_stats_pass(Pipeline(config), session, job)  # a pipeline of its own, so training's loader is not touched


def _load(folder: Path, trained_on: Config) -> Moments:
    result = load_statistics(folder)
    found = frontend_differences(result.frontend, Pipeline(trained_on).describe_frontend())
    if trained_on.data.class_path and not trained_on.frontend:  # the front end is inside the user's data module
        found += differences(result.inputs.get("data_module"), describe_module(trained_on.data), "data")
    if result.command == FOREIGN:
        log.warning("%s does not record its front end. `featstats check` can test it on a sample.", folder)
    elif found:
        raise FeatstatsError(
            f"These statistics are from another front end: {'; '.join(in_words(found, str(folder), 'training'))}. "
            "Run `featstats fit` again, or use another output.dir."
        )
    return result.moments
