"""What a data module does to a batch between its loader and the model, and what it says of its sample rate."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from featstats_pl.base.errors import ConfigError
from featstats_pl.user_loaders.remedies import FOR_THE_PASS, batch_key

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")  # in Lightning's order
_LIGHTNING = ("lightning.", "pytorch_lightning.")
_RATE_NAMES = ("sample_rate", "sampling_rate", "sr")


def own_hooks(module: Any) -> list[str]:
    hooks = {name: getattr(module, name) for name in _HOOKS if hasattr(module, name)}
    return [name for name, hook in hooks.items() if not getattr(hook, "__module__", "").startswith(_LIGHTNING)]


@contextmanager
def _as_in_validation(trainer: Any) -> Iterator[None]:
    """Hooks augment `if self.trainer.training`, which is true while `StatsCallback` runs."""
    if not getattr(trainer, "training", False):
        yield
        return
    trainer.validating = True
    try:
        yield
    finally:
        trainer.training = True


def through_hooks(batch: Any, module: Any) -> Any:
    for name in own_hooks(module):
        device = [torch.device("cpu")] if name == "transfer_batch_to_device" else []
        try:
            with _as_in_validation(module.trainer), torch.no_grad():
                batch = getattr(module, name)(batch, *device, 0)
        except Exception as error:
            raise ConfigError(
                f"Your {name} raised {type(error).__name__}: {error}. The pass runs it on the CPU, to see what the "
                f"model gets. Make it work there, or switch it off {FOR_THE_PASS}."
            ) from error
    return batch


def refuse_other_rate(thing: Any, what: str, assumed: int) -> None:
    """`thing` is a data module, a data set or a batch, whose waveforms are taken to be at `assumed` Hz."""
    fields = thing if isinstance(thing, Mapping) else getattr(thing, "__dict__", {})
    for holder in (fields, fields.get("_hparams") or {}):
        for name in _RATE_NAMES:
            value: Any = holder.get(name)
            rates = np.ravel(value.cpu() if isinstance(value, torch.Tensor) else value)
            others = rates[rates != assumed] if rates.dtype.kind in "fiu" else []
            if len(others):
                raise ConfigError(
                    f"Your {what} has {name} {others[0]}, but the front end's is {assumed}. Give the waveforms' rate "
                    f"as {batch_key('sample_rate')}."
                )
    if "dataset" in fields:  # a loader's, or a Subset's
        refuse_other_rate(fields["dataset"], "data set", assumed)
