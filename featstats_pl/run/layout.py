"""How many ranks there are and which one this is, from the launcher's environment and the config.

Lightning's own detection can count half the data, or make two ranks 0, when SLURM and the config disagree. Here a
launcher that started several processes always decides, and otherwise the config does.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass

from featstats_pl.config.schema import TrainerConfig
from featstats_pl.errors import ConfigError

log = logging.getLogger(__name__)

OWN_CHILD = "FEATSTATS_LAUNCHED_BY_RANK_0"  # in the environment of the ranks that Lightning's launcher starts


@dataclass(frozen=True)
class Started:
    """This process's place among those that torchrun or srun started."""

    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    certain: bool = True  # False: the variables may be those of a batch script, which is one process


def _count(environment: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(environment.get(name, default))
    except ValueError:
        raise ConfigError(f"The environment variable {name} must be a number, but is '{environment[name]}'.") from None


def _started_by_srun(env: Mapping[str, str]) -> Started | None:
    size = _count(env, "SLURM_STEP_NUM_TASKS", _count(env, "SLURM_NTASKS", 1))
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID"))
    rank = _count(env, "SLURM_PROCID", -1)
    # sbatch and salloc give their one shell the allocation's task count, but no ordinary step.
    in_shell = "SLURM_PTY_PORT" in env or (step is not None and not (step.isdigit() and int(step) < 0xFFFFFF00))
    if size < 2 or rank < 0 or in_shell or (step is None and "SLURM_TASK_PID" in env):
        return None
    local_rank = _count(env, "SLURM_LOCALID", 0)
    nodes = _count(env, "SLURM_STEP_NUM_NODES", _count(env, "SLURM_NNODES", 1))
    return Started(
        "SLURM", rank, size, local_rank, max(-(-size // nodes), local_rank + 1), step is not None or rank > 0
    )


def started_by(env: Mapping[str, str] = os.environ) -> Started | None:
    """None if this process was started alone, or by Lightning's launcher."""
    if OWN_CHILD in env:
        return None
    if "RANK" in env and (size := _count(env, "WORLD_SIZE", 1)) > 1:
        rank, local_rank = _count(env, "RANK", 0), _count(env, "LOCAL_RANK", 0)
        if not (0 <= rank < size and "MASTER_ADDR" in env and "MASTER_PORT" in env):
            raise ConfigError(
                f"RANK is {rank} and WORLD_SIZE is {size}, but MASTER_ADDR and MASTER_PORT do not go with them."
            )
        return Started("torchrun", rank, size, local_rank, _count(env, "LOCAL_WORLD_SIZE", local_rank + 1))
    return None if "TORCHELASTIC_RUN_ID" in env else _started_by_srun(env)


def own_rank(env: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """(node or global rank, local rank), as far as is known before the ranks meet. Zeros mean rank 0."""
    if started := started_by(env):
        return started.rank, started.local_rank
    return (_count(env, "NODE_RANK", 0), _count(env, "LOCAL_RANK", 0)) if OWN_CHILD in env else (0, 0)


@dataclass(frozen=True)
class Layout:
    gpus: list[int]  # this node's; none on the CPU
    local_size: int
    local_rank: int
    rank: int
    size: int
    started: Started | None

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU."""
        return "nccl" if self.local_size <= len(self.gpus) else "gloo"


def _gpus(trainer: TrainerConfig, visible: int, started: Started | None) -> list[int]:
    if trainer.accelerator == "mps":
        log.info("MPS has neither float64 nor DDP, so the pass runs on the CPU.")
    if trainer.accelerator in ("cpu", "mps") or (trainer.accelerator == "auto" and not visible):
        return []
    if not visible:
        raise ConfigError(
            f"trainer.accelerator is {trainer.accelerator}, but no GPU is visible. Set it to cpu or auto."
        )
    if trainer.devices == "auto" or (started and isinstance(trainer.devices, int)):
        return list(range(visible))
    gpus = list(range(trainer.devices)) if isinstance(trainer.devices, int) else trainer.devices
    if max(gpus) >= visible or len(set(gpus)) < len(gpus):
        raise ConfigError(f"trainer.devices is {trainer.devices}, but {visible} GPUs are visible.")
    return gpus


def resolve_layout(trainer: TrainerConfig, visible_gpus: int, env: Mapping[str, str] = os.environ) -> Layout:
    started = started_by(env)
    gpus = _gpus(trainer, visible_gpus, started)
    asked = len(trainer.devices) if isinstance(trainer.devices, list) else trainer.devices
    if started:
        if asked != "auto" and asked * trainer.num_nodes != started.size:
            log.info(
                "%s started %d ranks, so that replaces trainer.devices and num_nodes.", started.launcher, started.size
            )
        return Layout(gpus, started.local_size, started.local_rank, started.rank, started.size, started)
    local_size = len(gpus) or (1 if asked == "auto" else asked)
    node = _count(env, "NODE_RANK", -1) if trainer.num_nodes > 1 else 0
    if trainer.num_nodes > 1 and not (0 <= node < trainer.num_nodes and "MASTER_ADDR" in env and "MASTER_PORT" in env):
        raise ConfigError(
            f"trainer.num_nodes is {trainer.num_nodes}, but no other node was started. Use srun or torchrun, "
            "or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node, or set trainer.num_nodes=1."
        )
    local_rank = own_rank(env)[1]
    return Layout(gpus, local_size, local_rank, node * local_size + local_rank, trainer.num_nodes * local_size, None)
