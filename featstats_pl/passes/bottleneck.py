"""What held the pass back, and what to change."""

import time

import torch

from featstats_pl.base.errors import counted
from featstats_pl.passes.counting.task_counter import Timing
from featstats_pl.passes.job import Run

_AS_WAV = ", or store WAV at the front end's rate"


def describe_speed(run: Run, timing: Timing, workers: int, device: torch.device | None) -> str:
    """From rank 0's own timings. `device` is where the rank ran the front end, or None if its workers did."""
    seconds, frontend = time.perf_counter() - run.started, run.pipeline.frontend
    layout = f"{seconds:,.1f} s on {counted(run.ranks.size, 'rank')} ({run.device.type}) x {counted(workers, 'worker')}"
    if timing.compiling > seconds / 2:
        return f"{layout}. Most of it went on compiling or loading kernels, which does not grow with the data"
    # Workers read and decode side by side, but a device takes their batches one at a time.
    sharing = max(workers, 1) if device else 1
    costs = {"reading": timing.reading / sharing, "decoding": timing.decoding / sharing, "computing": timing.computing}
    if not (total := sum(costs.values())):
        return layout
    limit = max(costs, key=lambda name: costs[name])
    name, remedy = {
        "reading": ("reading", "raise data.num_workers above the core count, or use shards or faster storage"),
        "decoding": ("decoding", f"give it more cores{_AS_WAV if frontend else ''}"),
        "computing": (
            "the front end" if frontend else "summing",
            "give it more cores" if not device else "add GPUs" if device.type == "cuda" else "use a GPU",
        ),
    }[limit]
    if not run.job.config.data.sources and limit == "reading":
        name, remedy = "your loader", "give it more workers with data.stats_args"
    return f"{layout}. The limit was {name} ({costs[limit] / total:.0%}); to go faster, {remedy}"
