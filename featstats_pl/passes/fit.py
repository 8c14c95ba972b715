"""Running `StatsModule` under a Trainer of our own, or without one."""

import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from lightning.pytorch import Trainer

from featstats_pl.base.documents import as_document
from featstats_pl.base.imports import user_object
from featstats_pl.base.signals import ending_signals
from featstats_pl.base.threads import ask_mkl_for_the_same_bits
from featstats_pl.cluster.launch import quiet_lightning, ranks_started, trainer_for
from featstats_pl.cluster.layout import RankLayout, resolve_layout, started_by
from featstats_pl.cluster.ranks import Ranks, joined_ranks, place_in_group
from featstats_pl.config.frontend import EncoderOptions
from featstats_pl.config.load import ConfigLike, load_config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.output.public_result import Result
from featstats_pl.passes.forward_only import plain_arithmetic
from featstats_pl.passes.job import Job
from featstats_pl.passes.kmeans.module import KMeansModule
from featstats_pl.passes.module import StatsModule


def fit(config: ConfigLike, overrides: Sequence[str] = ()) -> Result:
    """Do what `featstats fit` does, from a script or a notebook, and return the result.

    Example:
        >>> import featstats_pl
        >>> result = featstats_pl.fit("configs/stats.yaml", ["frontend.n_mels=64", "output.dir=narrow"])
        >>> result.mean.shape
        (64,)

    `config` is a YAML file, a mapping or a DictConfig. This process is the first rank, and starts the others that
    `trainer.devices` calls for; your script is not run again. Under torchrun or srun, every rank must call it.
    An expected failure raises `FeatstatsError`.
    """
    job = Job(load_config(config, overrides))
    return run_job(job, layout_of(job)).result


def layout_of(job: Job) -> RankLayout:
    trainer, started = job.config.trainer, started_by()
    if not started and (place := place_in_group()):  # the script has made a group in its own way
        started = RankLayout(*place, *place, launcher="Your script")
    return resolve_layout(trainer, 0 if trainer.accelerator == "cpu" else torch.cuda.device_count(), started=started)


def _arguments_for_children(job: Job, stack: ExitStack) -> list[str]:
    file = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".json", encoding="utf-8"))  # noqa: SIM115
    json.dump(as_document(job.config), file, ensure_ascii=False)
    file.flush()
    flags = ["--recompute"] * job.recompute + ([f"--part={job.part[0]}/{job.part[1]}"] if job.part else [])
    return ["dump" if job.dumping else "kmeans" if job.clustering else "fit", "--config", file.name, *flags]


def run_job(
    job: Job,
    layout: RankLayout,
    prepared: PreparedData | None = None,
    on_joined: Callable[[Ranks], None] = lambda ranks: None,
) -> StatsModule:
    if isinstance(job.config.frontend, EncoderOptions):
        ask_mkl_for_the_same_bits()
    prepared = prepared or PreparedData(job.config)
    module = StatsModule(prepared)
    module.job = job
    with ExitStack() as stack:
        arguments = []
        if layout.launcher is None:  # what is wrong with these is said before other ranks are started or a folder made
            job.check()
            if job.config.data.class_path:
                user_object(job.config.data.class_path, "data.class_path")
            _ = prepared.sources, prepared.frontend, prepared.centroids
            arguments = _arguments_for_children(job, stack) if layout.local_size > 1 else []
        stack.enter_context(ending_signals())  # Lightning leaves its own handlers after a failure
        stack.enter_context(quiet_lightning())
        if layout.size > 1:
            stack.enter_context(ranks_started(layout, arguments))
            on_joined(stack.enter_context(joined_ranks()))
        try:
            trainer_for(layout).validate(module, verbose=False)
            if job.clustering and job.purpose == "result":
                module = KMeansModule(module)
                trainer_for(layout).validate(module, verbose=False)
        except (SystemExit, NameError) as stop:  # Lightning's answer to Ctrl-C; 2.4's exit() is missing in a notebook
            if isinstance(stop, NameError) and not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            raise stop.__context__ or stop from None
    return module


def run_in_place(job: Job, prepared: PreparedData, device: torch.device, trainer: Trainer | None = None) -> StatsModule:
    """The module's hooks in a plain loop, where Lightning's is not ours to use: in a callback or a function."""
    module = StatsModule()
    try:
        with plain_arithmetic(device):
            module.plan(job, prepared, device, trainer, shows_progress=True)
            for number, batch in enumerate(module.val_dataloader()):
                module.validation_step(batch, number)
            module.on_validation_epoch_end()
    except BaseException as error:
        module.release(error)
        raise
    return module
