"""The pass on Lightning: its launcher starts the ranks, and its validation loop steps through the data.

`Trainer.fit` refuses a module without parameters, and hangs when ranks have different numbers of batches.
`Trainer.validate` does neither, and runs no collective on each step.
"""

import logging
import os
import subprocess
import warnings
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from featstats_pl.data.module import AudioDataModule
from featstats_pl.errors import FeatstatsError
from featstats_pl.run.layout import OWN_CHILD, Layout

_MEETING_TIME, _DOUBTFUL_MEETING_TIME = timedelta(minutes=15), timedelta(seconds=40)


class StatsModule(LightningModule):
    """Holds no parameters or buffers: DDP would overwrite accumulators there with rank 0's, and cast them."""

    def __init__(self, step: Callable[[Any], None]) -> None:
        super().__init__()
        self._step = step

    def validation_step(self, dataloader_iter: Iterator[tuple[Any, int, int]]) -> None:
        # Given the iterator, Lightning does not read ahead, which would hold back a finished shard's saving.
        self._step(next(dataloader_iter)[0])


class PassDataModule(AudioDataModule):
    """Serves the training data, with summing in place of collating, to the validation loop."""

    batches: Iterable[Any] = ()

    def setup(self, stage: str | None = None) -> None:
        pass

    def val_dataloader(self) -> Any:
        return self.batches


class _Launcher(_SubprocessScriptLauncher):
    """Without Lightning's observer thread, which answers a failing rank with SIGKILL. Our watchdog does that job."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        if not self.cluster_environment.creates_processes_externally:
            self._call_children_scripts()
        return function(*args, **kwargs)


class _Strategy(DDPStrategy):
    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        self._launcher = _Launcher(self.cluster_environment, self.num_processes, self.num_nodes)


def _describe_to_lightning(layout: Layout) -> tuple[Any, int]:
    """Set the variables that `LightningEnvironment` reads, which detects nothing. Returns (devices, num_nodes)."""
    if layout.started is None:
        if OWN_CHILD not in os.environ:
            os.environ.pop("LOCAL_RANK", None)  # or Lightning would wait for ranks that nobody starts
            if layout.size == layout.local_size:
                os.environ.pop("MASTER_PORT", None)  # parts of an array may share a node
                os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
                os.environ.update(MASTER_ADDR="127.0.0.1", NODE_RANK="0")
        os.environ[OWN_CHILD] = "1"
        return layout.gpus or layout.local_size, layout.size // layout.local_size
    if layout.started.launcher == "SLURM":
        nodes = os.environ.get("SLURM_STEP_NODELIST", os.environ.get("SLURM_NODELIST", "127.0.0.1"))
        os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
        job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        os.environ.setdefault("MASTER_PORT", str(15000 + (job + 977 * step) % 10000))
    # Each process stands as a node of its own, which also fits uneven nodes and one visible GPU for each task.
    os.environ.update(LOCAL_RANK="0", NODE_RANK=str(layout.rank))
    return [layout.gpus[layout.local_rank % len(layout.gpus)]] if layout.gpus else 1, layout.size


def _quieten_lightning() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")


def lone_trainer() -> Trainer:
    _quieten_lightning()
    return Trainer(accelerator="cpu", devices=1, plugins=[LightningEnvironment()], barebones=True)


class LightningRun:
    def __init__(self, layout: Layout, data: PassDataModule) -> None:
        _quieten_lightning()
        self.layout, self.data = layout, data
        devices, nodes = _describe_to_lightning(layout)
        timeout = _DOUBTFUL_MEETING_TIME if layout.started and not layout.started.certain else _MEETING_TIME
        self.trainer = Trainer(
            accelerator="cuda" if layout.gpus else "cpu",
            devices=devices,
            num_nodes=nodes,
            strategy=_Strategy(process_group_backend=layout.backend, timeout=timeout) if layout.size > 1 else "auto",
            plugins=[LightningEnvironment()],
            barebones=True,
            use_distributed_sampler=False,
            inference_mode=False,
        )

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    def start_ranks(self) -> list[subprocess.Popen[bytes]]:
        """Returns the processes that this one started."""
        launcher = self.trainer.strategy.launcher
        if not isinstance(launcher, _Launcher):
            return []
        launcher.launch(lambda: None)
        return launcher.procs

    def meet(self) -> None:
        try:
            self.trainer.strategy.setup_environment()
        except RuntimeError as error:
            in_script = self.layout.started and not self.layout.started.certain
            advice = "In a batch script, start it with srun." if in_script else "Check that every node started."
            raise FeatstatsError(
                f"The {self.layout.size} ranks did not meet: {str(error).splitlines()[0]} {advice}"
            ) from None
        # webdataset reads these in spawned workers, which have no process group to ask.
        os.environ.update(RANK=str(self.layout.rank), WORLD_SIZE=str(self.layout.size))

    def loop(self, batches: Iterable[Any], step: Callable[[Any], None]) -> None:
        self.data.batches = batches
        self.trainer.validate(StatsModule(step), datamodule=self.data, verbose=False)
