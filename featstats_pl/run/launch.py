"""`fit` and `dump` from the command line: check what can be checked, start the ranks, run the pass."""

import os
import signal
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from featstats_pl.cores import allowed_cores
from featstats_pl.errors import FeatstatsError
from featstats_pl.imports import user_object
from featstats_pl.ranks import Ranks
from featstats_pl.results.staging import claimed
from featstats_pl.run.dump import refuse_strays
from featstats_pl.run.job import Job
from featstats_pl.run.layout import resolve_layout
from featstats_pl.run.peers import Peers
from featstats_pl.run.progress import Progress
from featstats_pl.run.session import Session
from featstats_pl.run.stats_pass import run_stats_pass
from featstats_pl.run.trainer import LightningRun, PassDataModule
from featstats_pl.watchdog import Failure, Watchdog

_NEWS_SECONDS = 1.5


def _ended_early(children: list[subprocess.Popen[bytes]], first_rank: int) -> Failure | None:
    for rank, child in enumerate(children, first_rank + 1):
        if status := child.poll():
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            return Failure(1, f"Rank {rank} {how}. Run the same command to continue.")
    return None


def _explained(error: RuntimeError) -> Exception:
    """torch reports a dead worker or peer as a plain RuntimeError."""
    said = str(error)
    if said.startswith("DataLoader worker"):
        time.sleep(0.3)  # a signal to the whole process group reaches the workers too, and is the better message
        return FeatstatsError(
            f"{said.splitlines()[0].strip().rstrip('.')}. If memory ran out, lower data.num_workers. "
            "Run the same command to continue."
        )
    if isinstance(error, torch.distributed.DistError) or "gloo" in said:
        time.sleep(_NEWS_SECONDS)  # time for the watchdog to learn why
        return FeatstatsError(
            "Another rank no longer answers: its process or node is lost. Run the same command to continue."
        )
    return error


@contextmanager
def _without_standard_output() -> Iterator[None]:
    """In torch 2.9, gloo prints a line there for each rank of each group."""
    original = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def _joined(run: LightningRun, progress: Progress, watchdog: Watchdog) -> Iterator[Ranks]:
    """Start and meet the other ranks. On leaving, all wait until rank 0 has written."""
    children = run.start_ranks()
    watchdog.children, watchdog.checks = children, [lambda: _ended_early(children, run.layout.rank)]
    with _without_standard_output():
        run.meet()
        ranks = Ranks.of_this_job()
        peers = Peers(run.layout, ranks.broadcast(uuid.uuid4().hex), progress, watchdog) if ranks.size > 1 else None
    if peers is None:
        yield ranks
        return
    ranks.barrier()
    peers.start()
    yield ranks
    ranks.barrier()
    watchdog.checks = []
    peers.stop()
    ranks.barrier()
    torch.distributed.destroy_process_group()
    for child in children:
        child.wait()


def launch(job: Job, watchdog: Watchdog) -> None:
    config = job.config
    layout = resolve_layout(config.trainer, 0 if config.trainer.accelerator == "cpu" else torch.cuda.device_count())
    data, progress, is_first = PassDataModule(config), Progress(shown=layout.rank == 0), layout.rank == 0
    watchdog.before_message = progress.end
    torch.set_num_threads(allowed_cores(layout.local_size))
    # What is wrong with these is said once, before other ranks are started.
    if config.data.class_path:
        user_object(config.data.class_path, "data.class_path")
    _ = data.pipeline.sources, data.pipeline.frontend
    if job.dumping and is_first:
        refuse_strays(Path(config.output.dir), config.dump.prefix, job.dump_shards)
    run = LightningRun(layout, data)
    try:
        with claimed(job.folder) if is_first else nullcontext(), _joined(run, progress, watchdog) as ranks:
            on_node = layout.local_size, layout.local_rank == 0
            run_stats_pass(data.pipeline, Session(ranks, run.device, *on_node, run.loop, progress, run.trainer), job)
    except RuntimeError as error:
        raise _explained(error) from None
