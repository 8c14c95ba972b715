"""Starting a node's ranks, meeting the others, and describing them to Lightning."""

import logging
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.base.processes import end_processes
from featstats_pl.cluster.failure import GLOO_ADVICE, first_line
from featstats_pl.cluster.layout import RankLayout

_MEETING_TIME, _SHORT_MEETING_TIME = timedelta(minutes=15), timedelta(seconds=40)
_OWN_CHILD = "FEATSTATS_MEETING"  # in the environment of the ranks that we start
_meetings = 0  # this process's so far, since a store may outlive one


class _Described(ClusterEnvironment):
    """Ranks that are already there. Lightning detects nothing, and starts nothing."""

    def __init__(self, layout: RankLayout) -> None:
        self.layout = layout

    creates_processes_externally = True
    main_address, main_port = "", 0  # the process group is made before Lightning would need them

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self.layout.size

    def global_rank(self) -> int:
        return self.layout.rank

    def local_rank(self) -> int:
        return self.layout.local_rank

    def node_rank(self) -> int:
        return self.layout.node

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass


class _AlreadyLaunched(DDPStrategy):
    @property
    def launcher(self) -> None:
        """Lightning's would start nothing, but is refused in a notebook all the same."""
        return None


def trainer_for(layout: RankLayout) -> Trainer:
    gpus = layout.gpus
    devices = [
        torch.device("cuda", gpus[n % len(gpus)]) if gpus else torch.device("cpu") for n in range(layout.local_size)
    ]
    return Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=gpus[:1] or 1,
        num_nodes=layout.nodes,
        strategy=_AlreadyLaunched(parallel_devices=devices) if layout.size > 1 else "auto",
        plugins=[_Described(layout)],
        barebones=True,
        inference_mode=False,
    )


@contextmanager
def quiet_lightning() -> Iterator[None]:
    with ExitStack() as stack:
        for logger in map(
            logging.getLogger, ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning")
        ):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"lightning\.")
        yield


def _meeting_place(layout: RankLayout) -> tuple[str, int]:
    env = os.environ
    if layout.launcher == "SLURM":
        nodes = env.get("SLURM_STEP_NODELIST", env.get("SLURM_NODELIST", "127.0.0.1"))
        job, step = (int(env.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        address = env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(nodes)
        return address, int(env.get("MASTER_PORT", 15000 + (job + 977 * step) % 10000))
    if layout.launcher is None and layout.nodes == 1:
        return "127.0.0.1", 0  # any free port: the parts of an array may share a node
    return env["MASTER_ADDR"], int(env["MASTER_PORT"])


def _start_children(
    layout: RankLayout, arguments: list[str], address: str, port: int, name: str, stack: ExitStack
) -> list["subprocess.Popen[bytes]"]:
    """As torchrun would start them."""
    shared = {"MASTER_ADDR": address, "MASTER_PORT": port, "WORLD_SIZE": layout.size, _OWN_CHILD: name}
    shared |= {"LOCAL_WORLD_SIZE": layout.local_size, "GROUP_RANK": layout.node, "GROUP_WORLD_SIZE": layout.nodes}
    shared["PYTHONPATH"] = os.pathsep.join(path or os.getcwd() for path in sys.path)
    children = []
    for local_rank in range(1, layout.local_size):
        variables = {**os.environ, **shared, "RANK": layout.rank + local_rank, "LOCAL_RANK": local_rank}
        environment = {key: str(value) for key, value in variables.items()}
        children.append(subprocess.Popen([sys.executable, "-m", "featstats_pl", *arguments], env=environment))
        stack.callback(_end, children[-1])
    return children


def _end(child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is None:
        with suppress(psutil.Error):
            process = psutil.Process(child.pid)
            end_processes([*process.children(recursive=True), process])
        child.wait()


def _meet(layout: RankLayout, arguments: list[str], stack: ExitStack) -> list["subprocess.Popen[bytes]"]:
    global _meetings
    _meetings += 1
    (address, port), own_child = _meeting_place(layout), os.environ.get(_OWN_CHILD)
    agent_serves = layout.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    # A rank that we started finds the store there at once, unless its parent has died.
    timeout = _MEETING_TIME if layout.certain and not own_child else _SHORT_MEETING_TIME
    server = dist.TCPStore(address, port, None, layout.rank == 0 and not agent_serves, timeout, wait_for_workers=False)
    server.set_timeout(_MEETING_TIME if layout.certain else timeout)
    name = own_child or f"featstats/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{_meetings}"
    store = dist.PrefixStore(name, server)
    children = [] if layout.launcher else _start_children(layout, arguments, address, server.port, name, stack)
    store.add(f"here/{layout.rank}", 1)
    for rank, child in enumerate(children, layout.rank + 1):
        while not store.add(f"here/{rank}", 0):
            if (status := child.poll()) is not None:
                raise FeatstatsError(f"Rank {rank} ended with status {status} before the ranks had met.")
            time.sleep(0.02)
    patience = _MEETING_TIME if layout.certain else timeout
    dist.init_process_group("gloo", store=store, rank=layout.rank, world_size=layout.size, timeout=patience)
    return children


@contextmanager
def ranks_started(layout: RankLayout, arguments: list[str]) -> Iterator[None]:
    """A gloo process group over all ranks. Those that no launcher has started run our command with `arguments`."""
    if layout.size == 1 or dist.is_initialized():
        yield
        return
    with ExitStack() as stack:
        try:
            children = _meet(layout, arguments, stack)
        except RuntimeError as error:
            advice = "Check that every node started." if layout.certain else "In a batch script, start it with srun."
            message = f"The {layout.size} ranks did not meet: {first_line(error)}. {advice} {GLOO_ADVICE}"
            raise FeatstatsError(message) from None
        stack.callback(dist.destroy_process_group)
        # webdataset reads these in spawned workers, which have no process group to ask.
        for name, value in {"RANK": layout.rank, "WORLD_SIZE": layout.size}.items():
            if name not in os.environ:
                os.environ[name] = str(value)
                stack.callback(os.environ.pop, name)
        yield
        for child in children:
            child.wait()
