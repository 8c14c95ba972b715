"""Remedies in words that serve both a config's user and a caller of `compute_stats`."""

FOR_THE_PASS = "for the pass (in a config, with data.stats_args)"
ONE_PROCESS = "run in one process (in a config, trainer.devices: 1)"


def switch_on(name: str) -> str:
    return f"set {name}=True (in a config, data.{name}: true)"


def batch_key(name: str) -> str:
    return f"{name} (in a config, data.batch.{name})"
