"""The loader: it plans an epoch, has workers read it, and knows how far it has come."""

import logging
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from featstats_pl.base.digests import digest
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.cluster.ranks import rank_and_ranks
from featstats_pl.config.schema import DataConfig
from featstats_pl.data.batch import Batch
from featstats_pl.data.reader import Reader
from featstats_pl.data.training.augment import Augmentation
from featstats_pl.data.training.batch_reader import BatchReader
from featstats_pl.data.training.batching import BatchLayout
from featstats_pl.data.training.epochs import EpochPart, Epochs, Planned
from featstats_pl.data.training.skips import SkipCounter
from featstats_pl.data.training.tokenizer import Tokenizer
from featstats_pl.data.workers import SpeechDataset, run_in_workers
from featstats_pl.frontends.identity import frontend_record, refuse_other_frontend
from featstats_pl.stats.guards import Losses

log = logging.getLogger(__name__)

STATE_FORMAT = 3


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    legs: tuple[EpochPart, ...] = ()  # none before the epoch has begun
    earlier_plan: bool = False  # an earlier release began the epoch

    @property
    def begun(self) -> bool:
        return any(leg.done for leg in self.legs)

    @property
    def steps_left(self) -> int:
        return self.legs[-1].steps - self.legs[-1].done

    def moved(self, steps: int) -> "Position":
        return replace(self, legs=(*self.legs[:-1], self.legs[-1]._replace(done=self.legs[-1].done + steps)))


@dataclass
class _EpochSetter:
    """Lightning gives the epoch to a loader's `sampler`."""

    loader: "BatchLoader"

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)
        self.loader.every_step = True  # Lightning validates only after the last step that it expects


@dataclass(eq=False)
class BatchLoader:
    """Sized, iterable and resumable. It deals the data out to the ranks itself, so Lightning adds no sampler.

    Example:
        loader.load_state_dict(saved)  # from loader.state_dict(), after any batch
        for batch in loader: ...  # the rest of that epoch
    """

    reader: Reader
    epochs: Epochs
    config: DataConfig
    layout: BatchLayout
    rank: int
    workers: int
    augmentations: Mapping[str, Augmentation]  # by source
    tokenizer: Tokenizer | None
    every_step: bool  # whether an utterance is repeated where skips would leave a step without any

    def __post_init__(self) -> None:
        self.position = self._next = Position()  # how far it has come, and where the next pass starts
        self._training = self.epochs.mixer.seed is not None
        if self._training:
            self.sampler = _EpochSetter(self)
            self.batch_sampler = None  # Lightning's evaluation loops expect one beside a sampler

    def __len__(self) -> int:
        """The steps of a whole epoch, on every rank."""
        return self.epochs.steps(self.layout)

    def set_epoch(self, epoch: int) -> None:
        """Without a Trainer, each pass over the loader is the next epoch. This sets which one comes next."""
        self.go_to(self._next if epoch == self._next.epoch else Position(epoch))

    def go_to(self, position: Position) -> None:
        """Which may have been reached with another layout."""
        position = replace(position, earlier_plan=position.earlier_plan and position.begun)
        legs = self._epochs_at(position).continued(position.epoch, position.legs, self.layout)
        self.position = self._next = replace(position, legs=legs)

    def _epochs_at(self, position: Position) -> Epochs:
        return self._earlier_epochs if position.earlier_plan else self.epochs

    @cached_property
    def _earlier_epochs(self) -> Epochs:
        from featstats_pl.migrations.epoch_plan import earlier_epochs

        return earlier_epochs(self.epochs.mixer)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that the position is read at the first batch: Lightning sets the epoch after iter().
        if self._training and self.layout.ranks == 1 < rank_and_ranks()[1]:
            raise FeatstatsError(
                "This loader was made before DDP started, so every rank would train on the same batches. "
                "Give the Trainer the data module itself: trainer.fit(model, data)."
            )
        self.go_to(self._next)
        epoch, legs, data = self.position.epoch, self.position.legs, self.config
        epochs = self._epochs_at(self.position)
        planned = epochs.plan(epoch, legs)
        self._next = Position(epoch + 1)
        serving = BatchReader(
            epochs.corpus,
            planned,
            rank=self.rank,
            first_step=legs[-1].done,
            seed=(data.seed, epoch if self._training else 0),
            augmentations=self.augmentations,
            tokenizer=self.tokenizer,
            waveforms=data.waveforms,
            every_step=self.every_step,
        )
        name = f"epoch {epoch}" if self._training else "an evaluation"
        skips = SkipCounter(
            name if self.layout.ranks == 1 else f"{name} on rank {self.rank}",
            self._planned_losses(planned),
            self.layout.ranks,
            data.max_bad_share if self._training or data.max_bad_share is None else 1.0,
        )
        position, served = self.position, False
        for step in run_in_workers(
            SpeechDataset(self.reader, (), serving),
            min(self.workers, position.steps_left),
            start_method=data.start_method,
            in_order=True,
            pinned=torch.cuda.is_initialized(),
        ):
            skips.add(step.skips)
            self.position = position = position.moved(1)
            if not position.steps_left:  # Lightning asks for nothing after the last batch
                skips.report()
            if step.batch:
                served = True
                yield step.batch
        if skips.bad and not served and not legs[-1].done and self.layout.ranks == 1:
            raise FeatstatsError("No data is left: every utterance was skipped.")
        self.position = self._next

    def _planned_losses(self, planned: Planned) -> dict[str, Losses]:
        corpus = self.epochs.corpus
        draws = np.concatenate([np.empty(0, np.int64), *planned.packed.batches[self.rank]])
        counts = np.bincount(corpus.source_of[planned.draws.item[draws]], minlength=len(corpus.sources))
        return {name: Losses(int(count)) for name, count in zip(corpus.sources, counts, strict=True)}

    @cached_property
    def _identity(self) -> dict[str, str]:
        """What a position is a position in, by the words for a message."""
        mixer = self.epochs.mixer
        return {
            "utterances": mixer.corpus.shape_digest(),
            "data.seed": digest(mixer.seed),
            "mixture": digest([f"{times:.9g}" for times in (mixer.times_seen or {}).values()]),
            "data.augment.speed": digest(mixer.lengths_record()),
        }

    @cached_property
    def _seekable(self) -> int:
        return zlib.crc32(self.epochs.corpus.seekable.tobytes())

    @cached_property
    def _content(self) -> str:
        return self.epochs.corpus.content_digest()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given out. It is small, fit for JSON, and the same on every rank."""
        return {
            "format": STATE_FORMAT,
            "epoch": self.position.epoch,
            "earlier_plan": self.position.earlier_plan,
            "lanes": self.layout.lanes,
            "legs": [{**leg.layout._asdict(), "steps": leg.steps, "done": leg.done} for leg in self.position.legs],
            "identity": dict(self._identity),
            "seekable": self._seekable,
            "content": self._content,
            "frontend": frontend_record(self.reader.frontend, self.reader.centroids),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass gives the rest of that epoch, on any number of ranks and workers and with any batch limits."""
        state = _upgraded(state)
        position = position_in(state)
        refuse_other_frontend(state["frontend"], self.reader.frontend, self.reader.centroids)
        changed = [name for name, value in self._identity.items() if state["identity"][name] != value]
        if not changed and state["seekable"] not in (None, self._seekable):
            changed = ["the files that can be read in any order"]
        if changed:
            if position.begun and position.steps_left:
                log.warning(
                    "The saved position inside epoch %d does not apply, since these have changed: %s. "
                    "The epoch starts again from its beginning.",
                    *(position.epoch, ", ".join(changed)),
                )
            over = position.begun and not position.steps_left
            self.go_to(Position(position.epoch, (EpochPart(self.layout, len(self), len(self)),) if over else ()))
            return
        if position.begun and position.steps_left and state["content"] not in (None, self._content):
            log.warning(
                "Paths or labels have changed since the position inside epoch %d was saved. The utterances have the "
                "same lengths in the same order, so they are taken to be the same.",
                position.epoch,
            )
        if state["lanes"] != self.layout.lanes and self._saved_ranks(position) == self.layout.ranks:
            self._keep_lanes(state["lanes"])
        self.go_to(position)

    def _saved_ranks(self, position: Position) -> int:
        return position.legs[-1].layout.ranks if position.legs else self.layout.ranks

    def _keep_lanes(self, lanes: int) -> None:
        """The lanes decide the batches, so they outlast a change in the number of workers."""
        self.layout = self.layout._replace(lanes=lanes)
        if lanes % max(self.workers, 1):
            log.warning(
                "This run began with %d streams on each rank. To give the same batches, its %d workers read some "
                "archives more than once; data.num_workers: %d avoids that.",
                *(lanes, self.workers, lanes),
            )


def _upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    version = state.get("format")
    if version == STATE_FORMAT:
        return state
    if not isinstance(version, int) or version > STATE_FORMAT:
        raise FeatstatsError(
            f"This is not a loader's state of format {STATE_FORMAT}: its format is {version}. "
            "If a newer featstats_pl saved it, upgrade."
        )
    from featstats_pl.migrations.records import upgraded_loader_state

    return upgraded_loader_state(state)


def position_in(state: Mapping[str, Any]) -> Position:
    """As it was saved."""
    state = _upgraded(state)
    legs = [
        EpochPart(BatchLayout(*(leg[name] for name in BatchLayout._fields)), leg["steps"], leg["done"])
        for leg in state["legs"]
    ]
    return Position(state["epoch"], tuple(legs), state["earlier_plan"])
