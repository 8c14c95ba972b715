"""Which data a `StatsModule` reads: what it was made with, or what `Trainer.validate` was given."""

from collections.abc import Sequence
from typing import Any

from featstats_pl.base.differences import differences
from featstats_pl.base.errors import ConfigError
from featstats_pl.config.load import ConfigLike, load_config
from featstats_pl.data.module import AudioDataModule
from featstats_pl.data.prepared import PreparedData

_OF_THE_PASS = {"sources", "class_path", "exclude", "temperature"}

GivenData = AudioDataModule | PreparedData | ConfigLike | None


def prepared_from(given: GivenData, overrides: Sequence[str]) -> PreparedData | None:
    if given is None or isinstance(given, PreparedData):
        return given
    if isinstance(given, AudioDataModule):
        return PreparedData(load_config(given.config, overrides))
    if hasattr(given, "train_dataloader"):
        raise ConfigError(
            "StatsModule takes an AudioDataModule or a config. For a data module of your own, give it a config with "
            "data.batch, and give the data module to Trainer.validate as datamodule=."
        )
    return PreparedData(load_config(given, overrides))


def with_trainers_data(own: PreparedData | None, overrides: Sequence[str], module: Any) -> PreparedData:
    """Also has the Trainer take `module`'s loader and transfer hooks, and not those of its `datamodule=`."""
    trainer = module.trainer
    # Lightning has no public way to do either. `trainer.datamodule` may be left from an earlier call.
    attached = trainer.validate_loop._data_source.instance
    trainer._data_connector.attach_data(module)

    if attached is module:
        if own is None:
            raise ConfigError("StatsModule has no data. Give it an AudioDataModule or a config.")
        return own
    if attached is not trainer.datamodule:
        raise ConfigError("StatsModule takes no dataloaders=. For a loader in hand, call compute_stats.")
    if isinstance(attached, AudioDataModule):
        theirs = PreparedData(load_config(attached.config, overrides))
        if own:
            _refuse_other_data(own, theirs)
        return own or theirs
    if own is None or own.config.data.sources or own.config.data.class_path:
        raise ConfigError(
            f"To read {type(attached).__name__}, StatsModule needs a config that has data.batch and names no data. "
            "To read the config's data, leave datamodule= out."
        )
    attached.setup("fit")
    return PreparedData(own.config, attached)


def _refuse_other_data(own: PreparedData, theirs: PreparedData) -> None:
    """They may differ in what the pass does not see, such as augmentation, and in where its result goes."""

    def read_by_the_pass(prepared: PreparedData) -> dict[str, Any]:
        data = prepared.config.data
        frontend = prepared.config.frontend
        return {
            "data": data.model_dump(include=_OF_THE_PASS, exclude={"sources": {"__all__": {"augment"}}}) | data.filters,
            "frontend": frontend and frontend.model_dump(exclude={"dither"}),
        }

    ours, others = read_by_the_pass(own), read_by_the_pass(theirs)
    if keys := [key for name in ours for key in differences(ours[name], others[name], name, ("", ""))]:
        raise ConfigError(
            f"StatsModule's config and the Trainer's data module differ in {', '.join(keys)}. Give only one of them."
        )
