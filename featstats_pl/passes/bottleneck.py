"""What held the pass back, and what to change."""

from featstats_pl.base.errors import counted
from featstats_pl.passes.loader import StatsLoader

_AS_WAV = ", or store WAV at the front end's rate"


def describe_speed(loader: StatsLoader, seconds: float) -> str:
    """From rank 0's own timings."""
    schedule = loader.schedule
    timing = loader.timing
    workers = loader.workers
    frontend = schedule.prepared.frontend
    device = loader.frontend and loader.frontend.device  # None if the workers ran it
    ranks = counted(schedule.ranks.size, "rank")
    layout = f"{seconds:,.1f} s on {ranks} ({loader.device.type}) x {counted(workers, 'worker')}"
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
    if not schedule.job.config.data.sources and limit == "reading":
        name, remedy = "your loader", "give it more workers with data.stats_args"
    return f"{layout}. The limit was {name} ({costs[limit] / total:.0%}); to go faster, {remedy}"
