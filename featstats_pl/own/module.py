"""Building the user's data module for the pass."""

from typing import Any

from featstats_pl.config.load import laid_over
from featstats_pl.config.schema import DataConfig
from featstats_pl.errors import ConfigError
from featstats_pl.imports import user_instance
from featstats_pl.ranks import Ranks
from featstats_pl.redact import redact_values


def describe_module(data: DataConfig) -> dict[str, Any]:
    arguments = redact_values(laid_over(data.init_args, data.stats_args))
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
    loader = module.train_dataloader()
    if isinstance(loader, list | tuple | dict) or type(loader).__name__ == "CombinedLoader":
        raise ConfigError(
            f"{data.class_path}.train_dataloader() gives several loaders. Make it give one, with stats_args."
        )
    return loader
