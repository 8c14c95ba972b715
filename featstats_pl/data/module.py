"""The LightningDataModule."""

import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from featstats_pl.base.lightning_bases import Callback, LightningDataModule
from featstats_pl.cluster.ranks import Ranks, joined_ranks, rank_and_ranks
from featstats_pl.config.load import ConfigLike, load_config
from featstats_pl.config.schema import Config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.reader import Reader
from featstats_pl.data.training.augment import Augmentation
from featstats_pl.data.training.batching import BatchLayout
from featstats_pl.data.training.corpus import Surveyor
from featstats_pl.data.training.epochs import Epochs
from featstats_pl.data.training.loader import BatchLoader
from featstats_pl.data.training.resuming import resume, warn_if_epoch_was_cut, warn_if_inside_epoch
from featstats_pl.data.training.splits import check_trainable, evaluation_epochs, training_epochs
from featstats_pl.data.training.tokenizer import Tokenizer
from featstats_pl.frontends.identity import refuse_other_frontend

# LightningCLI parses by this annotation. With a path type in it, it turns a mapping into text; with dict[str, Any], it
# builds whatever has a class_path.
if TYPE_CHECKING:
    _ConfigArgument = ConfigLike
else:
    _ConfigArgument = str | dict

_MOST_AUTO_WORKERS = 12  # each holds a pool of batches
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class _Readers(NamedTuple):
    """This rank's part in the job."""

    workers: int
    lanes: int  # the same on every rank
    first_on_node: bool


class AudioDataModule(LightningDataModule):
    """Serves a config's data to training, through the same reader and front end as the stats pass.

    Example:
        >>> from featstats_pl import AudioDataModule
        >>> data = AudioDataModule("configs/stats.yaml", ["data.batch_size=3"])  # for Trainer.fit(model, data)
        >>> features, lengths, transcripts, ids = next(iter(data.train_dataloader()))
        >>> len(features), features.shape[-1]
        (3, 80)
    """

    def __init__(self, config: _ConfigArgument, overrides: Sequence[str] = ()) -> None:
        """
        Args:
            config: A YAML file, or a mapping of the same shape.
            overrides: key=value, as on the command line.
        """
        super().__init__()
        self.config = load_config(config, overrides)
        self.prepared_data = PreparedData(self.config)
        self._epochs: dict[str, list[Epochs]] = {}  # by the key of the sources
        self._share: _Readers | None = None
        self._train_loader: BatchLoader | None = None
        self._loaded_state: dict[str, Any] | None = None
        data = self.config.data
        self._predict_key = "predict_sources" if data.predict_sources else "test_sources"
        keys = {"val": "val_sources", "test": "test_sources", "predict": self._predict_key}
        for hook in (*_TRANSFER_HOOKS, *(f"{name}_dataloader" for name, key in keys.items() if not getattr(data, key))):
            self._hide(hook)

    @classmethod
    def from_config(cls, config: ConfigLike, overrides: Sequence[str] = ()) -> "AudioDataModule":
        return cls(config, overrides)

    def _hide(self, hook: str) -> None:
        """Has a Trainer take the hook for absent, unless a subclass has its own. It can still be called.

        One package's Trainer would otherwise take the other's transfer hooks for ours, and pass over the model's.
        """
        if (inherited := getattr(type(self), hook)) is getattr(AudioDataModule, hook):
            hidden: Any = partial(inherited, self)
            hidden.__wrapped__ = None  # what Lightning's is_overridden looks at
            setattr(self, hook, hidden)

    def setup(self, stage: str | None = None) -> None:
        """Lists the sources and finds what the filters keep. Under DDP every rank must call it, as Lightning does."""
        if self.trainer and getattr(self.trainer.lightning_module, "reads_the_data_itself", False):
            return
        keys = {
            "fit": ["sources", "val_sources"],
            "validate": ["val_sources"],
            "test": ["test_sources"],
            "predict": [self._predict_key],
        }
        check_trainable(self.prepared_data)
        with joined_ranks() as ranks:
            ranks.require_same({"front ends": self.prepared_data.describe_frontend()})
            hosts = ranks.all_gather(host := socket.gethostname())
            workers = self._workers(max(hosts.count(host), _ranks_on_node() if ranks.size == 1 else 1))
            self._share = _Readers(workers, max(1, *ranks.all_gather(workers)), hosts.index(host) == ranks.rank)
            for key in keys[stage] if stage else [*keys["fit"], *keys["test"], *keys["predict"]]:
                self._planned(key, ranks)
        if self.trainer and stage == "fit":
            self._loaded_state = self._train_loader = None
            callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
            callbacks[:] = [_Resumer(), *(one for one in callbacks if not isinstance(one, _Resumer))]

    def _workers(self, ranks_on_node: int) -> int:
        workers = self.prepared_data.workers(ranks_on_node)
        return min(workers, _MOST_AUTO_WORKERS) if self.config.data.num_workers == "auto" else workers

    def _own_share(self) -> _Readers:
        """Without `setup`, ranks cannot compare their numbers of cores, so they take lanes that suit most."""
        if self._share:
            return self._share
        workers = self._workers(_ranks_on_node())
        if rank_and_ranks()[1] == 1 or self.config.data.num_workers != "auto":
            return _Readers(workers, max(1, workers), True)
        dividing = max((count for count in range(1, workers + 1) if _MOST_AUTO_WORKERS % count == 0), default=0)
        return _Readers(dividing, _MOST_AUTO_WORKERS, True)

    def _reader(self, key: str) -> Reader:
        data, reader = self.config.data, self.prepared_data.training_reader
        by_text = data.filters_by_text(key)  # then transcripts in files of their own count for shard keys
        reader = replace(reader, wanted=replace(reader.wanted, text_length=by_text, fields=tuple(data.fields)))
        if key == "sources" or (key == "val_sources" and data.val_filters):
            return reader
        return replace(reader.unfiltered(), by_sources_filters=True)  # one that is written on a test source is meant

    def _planned(self, key: str, ranks: Ranks) -> list[Epochs]:
        """One for each loader."""
        if key not in self._epochs:
            check_trainable(self.prepared_data)
            _refuse_changed_preset(self.config)
            share = self._own_share()
            surveyor = Surveyor(self.config, ranks, share.workers, share.first_on_node)
            if key == "sources":
                self._epochs[key] = [
                    training_epochs(
                        surveyor, self._reader(key), self.prepared_data.mixture, self.prepared_data.augments
                    )
                ]
            else:
                self._epochs[key] = evaluation_epochs(surveyor, self._reader(key), key)
        return self._epochs[key]

    def _loaders(self, key: str, augmentations: dict[str, Augmentation], *, in_step: bool) -> list[BatchLoader]:
        """`in_step`: a rank that is a step short would hang the others."""
        data, share, (rank, ranks) = self.config.data, self._own_share(), rank_and_ranks()
        return [
            BatchLoader(
                self._reader(key),
                epochs,
                data,
                BatchLayout(
                    ranks,
                    share.lanes if epochs.corpus.streamed else 1,
                    data.batch_size,
                    data.batch_duration,
                    data.open_streams,
                ),
                rank=rank,
                workers=share.workers,
                augmentations=augmentations,
                tokenizer=self._targets_from_text,
                every_step=in_step and ranks > 1,
            )
            for epochs in self._planned(key, Ranks())
        ]

    def _evaluation_loaders(self, key: str, *, in_step: bool = True) -> BatchLoader | list[BatchLoader]:
        loaders = self._loaders(key, {}, in_step=in_step)
        return loaders[0] if loaders and not self.config.data.val_separate else loaders

    @cached_property
    def _targets_from_text(self) -> Tokenizer | None:
        return Tokenizer(self.config.data.tokenizer) if self.config.data.tokenizer else None

    @cached_property
    def _by_source_augmentations(self) -> dict[str, Augmentation]:
        """By source. Those with the same settings share one."""
        frontend = self.prepared_data.frontend
        made: dict[int, Augmentation] = {}
        by_source = {}
        for name, augment in self.prepared_data.augments.items():
            if frontend and (augment.changes_waveforms or frontend.options.dither):
                by_source[name] = made[id(augment)] = made.get(id(augment)) or Augmentation(augment, frontend.options)
        return by_source

    def _new_train_loader(self) -> BatchLoader:
        check_trainable(self.prepared_data)
        return self._loaders("sources", self._by_source_augmentations, in_step=True)[0]

    def train_dataloader(self) -> BatchLoader:
        """Batches of (features [B, T, D], lengths [B], transcripts, ids), shuffled, mixed and augmented."""
        loader = self._train_loader = self._new_train_loader()
        if self._loaded_state:
            loader.load_state_dict(self._loaded_state)
        if self.trainer and self.trainer.current_epoch > loader.position.epoch:  # a wrapped loader is not told
            loader.set_epoch(self.trainer.current_epoch)
        return loader

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        """The same from `data.val_sources`, in a fixed order and without augmentation or dither."""
        return self._evaluation_loaders("val_sources")

    def test_dataloader(self) -> BatchLoader | list[BatchLoader]:
        """As for validation, from `data.test_sources`, which are never filtered."""
        return self._evaluation_loaders("test_sources")

    def predict_dataloader(self) -> BatchLoader | list[BatchLoader]:
        """From `data.predict_sources`, or else `data.test_sources`. No utterance comes twice, on any ranks."""
        return self._evaluation_loaders(self._predict_key, in_step=False)

    def _loader_in_use(self) -> BatchLoader | None:
        of_trainer = self.trainer.train_dataloader if self.trainer else None
        return of_trainer if isinstance(of_trainer, BatchLoader) else self._train_loader

    def state_dict(self) -> dict[str, Any]:
        """The training loader's position. Lightning keeps it in every checkpoint."""
        loader = self._loader_in_use()
        if loader is None:
            return self._loaded_state or {}
        # A subclass may wrap the loader or combine it with others, and then a step of the Trainer is not one of its.
        return {**loader.state_dict(), "sets_the_steps": bool(self.trainer and self.trainer.train_dataloader is loader)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The training loader goes on from there, and so does one that is made later."""
        refuse_other_frontend(state_dict.get("frontend"), self.prepared_data.frontend, self.prepared_data.centroids)
        self._loaded_state = state_dict or None
        if self._train_loader and state_dict:
            self._train_loader.load_state_dict(state_dict)

    def _resume(self, loop: dict[str, Any], trainer: Any) -> None:
        if self._loaded_state is None:
            warn_if_inside_epoch(loop)
        elif self._loaded_state.get("sets_the_steps"):
            resume(loop, self._loaded_state, loader := self._new_train_loader(), trainer)
            self._loaded_state = loader.state_dict()
            if in_use := self._loader_in_use():  # made early, as for trainer.estimated_stepping_batches
                in_use.load_state_dict(self._loaded_state)
        else:
            warn_if_epoch_was_cut(loop, self._loaded_state)


class _Resumer(Callback):
    """Only a callback is shown the whole checkpoint."""

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if loop and trainer.state.fn == "fit" and isinstance(trainer.datamodule, AudioDataModule):
            trainer.datamodule._resume(loop, trainer)


def _refuse_changed_preset(config: Config) -> None:
    """A model may take its statistics with `Normalize.from_dir`, which cannot know the front end."""
    with suppress(OSError), open(os.path.join(config.output.dir, "stats.json"), "rb") as file:
        if re.search(rb'"format_version": ?[12]\b', file.read(64)):
            from featstats_pl.migrations.presets import refuse_changed_preset

            refuse_changed_preset(config)


def _ranks_on_node() -> int:
    """By torchrun, for when the ranks cannot be asked. Under srun, each has cores of its own."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
