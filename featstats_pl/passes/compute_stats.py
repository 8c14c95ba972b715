"""The pass as a function, for a loader in hand."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from featstats_pl.base.documents import resolved
from featstats_pl.base.errors import ConfigError
from featstats_pl.base.redaction.secrets import without_secrets
from featstats_pl.config.combinations import check_own_loader
from featstats_pl.config.schema import BatchConfig, Config, DataConfig, StatsConfig
from featstats_pl.config.section import validated
from featstats_pl.data.prepared import PreparedData
from featstats_pl.frontends.build import build_frontend
from featstats_pl.output.public_result import Result
from featstats_pl.passes.fit import run_in_place
from featstats_pl.passes.job import Job
from featstats_pl.user_loaders.audit import random_state
from featstats_pl.user_loaders.instance import dotted_name, shown_arguments


def _frontend_section(frontend: Any, sample_rate: int | None) -> Any:
    """For a module, what the result records of it. One that names no rate of its own gets the waveforms as they are."""
    if not isinstance(frontend, torch.nn.Module):
        return dict(resolved(frontend)) if isinstance(frontend, Mapping) else frontend
    section = {"class_path": dotted_name(frontend), "init_args": without_secrets(shown_arguments(frontend))}
    has_rate = isinstance(getattr(frontend, "sample_rate", None), int)
    return section if has_rate or sample_rate is None else {**section, "sample_rate": sample_rate}


def compute_stats(
    loader: Iterable[Any],
    *,
    layout: str,
    values: int | str = 0,
    lengths: int | str | None = 1,
    frontend: str | Mapping[str, Any] | torch.nn.Module | None = None,
    sample_rate: int | None = None,
    allow_random: bool = False,
    allow_repeats: bool = False,
    device: str | torch.device = "cpu",
    max_utterances: int | None = None,
) -> Result:
    """The mean and variance of everything a loader gives, each utterance once. The loader itself is not changed.

    Example:
        >>> import torch
        >>> from featstats_pl import compute_stats
        >>> features = torch.tensor([[[1.0], [3.0]], [[5.0], [0.0]]])  # the last frame is padding
        >>> compute_stats([(features, torch.tensor([2, 1]))], layout="BTD").mean
        array([3.])

    `loader` may also be a list, a dict or a CombinedLoader of several. `values` and `lengths` are keys or positions in
    a batch. `layout` is "BTD" or "BDT" for finished features, and "BT" for waveforms at `sample_rate` Hz. Those need
    `frontend`: a preset's name, a mapping like the config's section, or a module, which is copied and left as it was.
    `max_utterances` makes a quick trial of about that many.
    Where torch.distributed is initialised, every rank must call this, and every rank gets the result.
    """
    if hasattr(loader, "train_dataloader"):
        raise ConfigError(
            "compute_stats takes a loader. Call the module's setup('fit'), and pass its train_dataloader()."
        )
    # Section by section, so that an error names the argument alone.
    batch = validated(BatchConfig, {"values": values, "lengths": lengths, "layout": layout, "sample_rate": sample_rate})
    data = validated(DataConfig, {"batch": batch, "allow_random": allow_random, "allow_repeats": allow_repeats})
    stats = validated(StatsConfig, {"max_utterances": max_utterances})
    config = validated(Config, {"data": data, "frontend": _frontend_section(frontend, sample_rate), "stats": stats})
    check_own_loader(config)
    with random_state(config.data.seed):
        prepared = PreparedData(config, loader)
        if config.frontend and isinstance(frontend, torch.nn.Module):
            prepared.frontend = build_frontend(config.frontend, module=frontend)
        return run_in_place(Job(config, writes=False), prepared, torch.device(device)).result
