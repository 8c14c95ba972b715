"""Building the user's data module for the pass."""

import logging
from typing import Any

from featstats_pl.config.load import laid_over
from featstats_pl.config.schema import DataConfig
from featstats_pl.errors import ConfigError
from featstats_pl.imports import user_instance
from featstats_pl.ranks import Ranks
from featstats_pl.redact import redact_values

log = logging.getLogger(__name__)

_LIGHTNING = ("lightning.", "pytorch_lightning.")
# Usual names for arguments that change no value, and so do not make statistics stale.
_OF_LOADING = ("batch_size", "num_workers", "workers", "pin_memory", "persistent_workers", "prefetch_factor", "shuffle")


def describe_module(data: DataConfig) -> dict[str, Any]:
    given = laid_over(data.init_args, data.stats_args)
    arguments = redact_values({name: value for name, value in given.items() if not name.endswith(_OF_LOADING)})
    return {"class_path": data.class_path, "init_args": arguments, "batch": data.batch and data.batch.model_dump()}


def training_loader(data: DataConfig, ranks: Ranks, *, first_on_node: bool, trainer: Any) -> Any:
    """Calls the hooks that `Trainer.fit` would, in its order."""
    assert data.class_path is not None
    module = user_instance(data.class_path, laid_over(data.init_args, data.stats_args), "data.class_path")
    if not hasattr(module, "train_dataloader"):
        raise ConfigError(f"data.class_path: {data.class_path} has no train_dataloader method.")
    module.trainer = trainer
    prepares = first_on_node if getattr(module, "prepare_data_per_node", True) else ranks.is_first
    if prepares and hasattr(module, "prepare_data"):
        module.prepare_data()
    ranks.barrier()
    if hasattr(module, "setup"):
        module.setup("fit")
    for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
        if not getattr(getattr(module, hook, None), "__module__", "lightning.").startswith(_LIGHTNING):
            log.warning("The pass does not run your %s: it takes the batches as the loader gives them.", hook)
    loader = module.train_dataloader()
    if isinstance(loader, list | tuple | dict) or type(loader).__name__ == "CombinedLoader":
        raise ConfigError(
            f"{data.class_path}.train_dataloader() gives several loaders. Make it give one, with stats_args."
        )
    return loader
