"""How many ranks there are and which one this is, from the launcher's environment and the config.

Lightning's own detection can count half the data, or make two ranks 0, when SLURM and the config disagree. Here a
launcher that started several processes always decides, and otherwise the config does.
"""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from featstats_pl.base.errors import ConfigError
from featstats_pl.config.schema import TrainerConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankLayout:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: int = 0
    nodes: int = 1
    launcher: str | None = None  # None: this process starts the other ranks of its node
    certain: bool = True  # False: the variables may be those of a batch script, which is one process
    gpus: list[int] = field(default_factory=list)  # this node's; none on the CPU


def _count(environment: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(environment.get(name, default))
    except ValueError:
        raise ConfigError(f"The environment variable {name} must be a number, but is '{environment[name]}'.") from None


def _started_by_srun(env: Mapping[str, str]) -> RankLayout | None:
    size = _count(env, "SLURM_STEP_NUM_TASKS", _count(env, "SLURM_NTASKS", 1))
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID"))
    rank = _count(env, "SLURM_PROCID", -1)
    # sbatch and salloc give their one shell the allocation's task count, but no ordinary step.
    in_shell = "SLURM_PTY_PORT" in env or (step is not None and not (step.isdigit() and int(step) < 0xFFFFFF00))
    if size < 2 or rank < 0 or in_shell or (step is None and "SLURM_TASK_PID" in env):
        return None
    local_rank, node = _count(env, "SLURM_LOCALID", 0), _count(env, "SLURM_NODEID", 0)
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in 4(x2),2
    tasks = [int(count) for count, times in listed for _ in range(int(times or 1))]
    nodes = len(tasks) or _count(env, "SLURM_STEP_NUM_NODES", _count(env, "SLURM_NNODES", 1))
    local_size = max(tasks[node] if node < len(tasks) else -(-size // nodes), local_rank + 1)
    return RankLayout(rank, size, local_rank, local_size, node, nodes, "SLURM", step is not None or rank > 0)


def started_by(env: Mapping[str, str] = os.environ) -> RankLayout | None:
    """This process's place among those that torchrun, srun or our own first rank started. None if it is alone."""
    if "RANK" in env and (size := _count(env, "WORLD_SIZE", 1)) > 1:
        rank, local_rank = _count(env, "RANK", 0), _count(env, "LOCAL_RANK", 0)
        if not (0 <= rank < size and "MASTER_ADDR" in env and "MASTER_PORT" in env):
            raise ConfigError(
                f"RANK is {rank} and WORLD_SIZE is {size}, but MASTER_ADDR and MASTER_PORT do not go with them."
            )
        local_size = max(_count(env, "LOCAL_WORLD_SIZE", 1), local_rank + 1)
        node = _count(env, "GROUP_RANK", rank // local_size)
        nodes = _count(env, "GROUP_WORLD_SIZE", -(-size // local_size))
        return RankLayout(rank, size, local_rank, local_size, node, nodes, "torchrun")
    return None if "TORCHELASTIC_RUN_ID" in env else _started_by_srun(env)


def _gpus(trainer: TrainerConfig, visible: int, started: bool) -> list[int]:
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


def resolve_layout(
    trainer: TrainerConfig, visible_gpus: int, env: Mapping[str, str] = os.environ, started: RankLayout | None = None
) -> RankLayout:
    started = started or started_by(env)
    gpus = _gpus(trainer, visible_gpus, started is not None)
    asked, nodes = len(trainer.devices) if isinstance(trainer.devices, list) else trainer.devices, trainer.num_nodes
    if started:
        if asked != "auto" and asked * nodes != started.size:
            log.info(
                "%s started %d ranks, so that replaces trainer.devices and num_nodes.", started.launcher, started.size
            )
        return replace(started, gpus=gpus)
    local_size = len(gpus) or (1 if asked == "auto" else asked)
    node = _count(env, "NODE_RANK", -1) if nodes > 1 else 0
    if nodes > 1 and not (0 <= node < nodes and "MASTER_ADDR" in env and "MASTER_PORT" in env):
        raise ConfigError(
            f"trainer.num_nodes is {nodes}, but no other node was started. Use srun or torchrun, "
            "or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node, or set trainer.num_nodes=1."
        )
    return RankLayout(node * local_size, nodes * local_size, 0, local_size, node, nodes, gpus=gpus)
