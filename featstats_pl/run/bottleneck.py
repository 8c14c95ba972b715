"""What held the pass back, and what to change."""

from featstats_pl.errors import counted
from featstats_pl.run.engine import Engine

_AS_WAV = ", or store WAV at the front end's rate"


def describe_speed(engine: Engine, seconds: float) -> str:
    """From rank 0's own timings."""
    timing, session = engine.timing, engine.session
    ranks, workers = counted(session.ranks.size, "rank"), counted(engine.workers, "worker")
    layout = f"{seconds:,.1f} s on {ranks} ({session.device.type}) x {workers}"
    # Workers read and decode side by side, but a device takes their batches one at a time.
    sharing = max(engine.workers, 1) if engine.on_device else 1
    costs = {"reading": timing.reading / sharing, "decoding": timing.decoding / sharing, "computing": timing.computing}
    if not (total := sum(costs.values())):
        return layout
    limit = max(costs, key=lambda name: costs[name])
    name, remedy = {
        "reading": ("reading", "raise data.num_workers above the core count, or use shards or faster storage"),
        "decoding": ("decoding", f"give it more cores{_AS_WAV if engine.pipeline.frontend else ''}"),
        "computing": (
            "the front end" if engine.pipeline.frontend else "summing",
            "add GPUs" if session.device.type == "cuda" else "use a GPU" if engine.on_device else "give it more cores",
        ),
    }[limit]
    if engine.pipeline.config.data.class_path and limit == "reading":
        name, remedy = "your loader", "give it more workers with data.stats_args"
    return f"{layout}. The limit was {name} ({costs[limit] / total:.0%}); to go faster, {remedy}"
