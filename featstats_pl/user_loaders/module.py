"""The training loader of the user's data module, whether a config names it or a Trainer already has it."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from featstats_pl.base.errors import ConfigError
from featstats_pl.base.imports import HYDRA_KEYS, user_instance
from featstats_pl.base.redaction.secrets import without_secrets
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.load import laid_over
from featstats_pl.config.schema import DataConfig
from featstats_pl.user_loaders.instance import dotted_name, shown_arguments, with_arguments
from featstats_pl.user_loaders.unread_arguments import held_by, names_read

# Usual names for arguments that change no value, and so do not make statistics stale.
_OF_LOADING = ("batch_size", "num_workers", "workers", "pin_memory", "persistent_workers", "prefetch_factor", "shuffle")


@dataclass(frozen=True)
class ModuleLoader:
    """What `train_dataloader` gave, with the data module, whose hooks belong to it."""

    loader: Any
    module: Any


@dataclass(frozen=True)
class _Restarted:
    """A `train_dataloader` that is a generator can be read again by calling it again."""

    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()


def _description(class_path: str | None, given: dict[str, Any], data: DataConfig) -> dict[str, Any]:
    arguments = {
        name: value
        for name, value in laid_over(given, data.stats_args).items()
        if not name.endswith(_OF_LOADING) and name not in HYDRA_KEYS - {"_args_"}
    }
    return {"class_path": class_path, "init_args": arguments, "batch": data.batch and data.batch.model_dump()}


def describe_module(data: DataConfig) -> dict[str, Any]:
    """What a result records of the data module that a config names."""
    description: dict[str, Any] = without_secrets(_description(data.class_path, data.init_args, data))
    return description


def describe_instance(module: Any, data: DataConfig) -> dict[str, Any]:
    """The same for one that is already built. It also has the arguments that were left at their defaults."""
    description: dict[str, Any] = without_secrets(_description(dotted_name(module), shown_arguments(module), data))
    return description


def training_loader(data: DataConfig, ranks: Ranks, *, first_on_node: bool, trainer: Any) -> ModuleLoader:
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
    return _loader_of(module)


def loader_of_instance(module: Any, data: DataConfig, ranks: Ranks, trainer: Any) -> ModuleLoader:
    """The training loader of a data module that is built and set up, from a copy, so that training is not touched.

    `data.stats_args` become attributes and `hparams` of the copy, which is then set up again.
    """
    twin = with_arguments(module, data.stats_args, "data.stats_args")
    twin.trainer = trainer
    held_before_setup = held_by(twin)
    if data.stats_args and hasattr(twin, "setup"):
        twin.setup("fit")
    found = _loader_of(twin)
    before = shown_arguments(module)
    after = shown_arguments(twin)
    changed = [name for name in data.stats_args if name not in before or before[name] != after[name]]
    read = names_read(twin, found.loader, held_before_setup)
    unread = [name for name in changed if not name.endswith(_OF_LOADING) and read.isdisjoint([name, f"_{name}"])]
    if unread:
        raise ConfigError(
            f"data.stats_args: {', '.join(unread)} would change nothing, since {type(module).__name__} has already "
            "used it, in __init__ or in a setup() that keeps its data set. Give data.class_path and data.init_args, "
            "so that the pass builds a data module of its own."
        )
    return found


def _loader_of(module: Any) -> ModuleLoader:
    loader = module.train_dataloader()
    if isinstance(loader, list | tuple):  # to Lightning, never batches
        loader = dict(enumerate(loader))
    elif inspect.isgeneratorfunction(module.train_dataloader):
        loader = _Restarted(module.train_dataloader)
    return ModuleLoader(loader, module)
