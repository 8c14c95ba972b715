"""Statistics for the model before its first step."""

import logging
from pathlib import Path
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.base.lightning_bases import Callback
from featstats_pl.cluster.ranks import Ranks, joined_ranks
from featstats_pl.config.load import ConfigLike, load_config
from featstats_pl.data.module import AudioDataModule
from featstats_pl.data.prepared import PreparedData
from featstats_pl.frontends.identity import frontend_record, refuse_other_frontend
from featstats_pl.output.findings import findings
from featstats_pl.output.identity import frontend_differences
from featstats_pl.output.reference import FOREIGN, chosen_moments, holds_statistics, load_statistics
from featstats_pl.output.result import FORMAT_VERSION, StoredResult
from featstats_pl.output.summary import finding_lines
from featstats_pl.passes.check import RunPass, as_stored, data_changes, sample_problems
from featstats_pl.passes.fit import run_in_place
from featstats_pl.passes.job import Job
from featstats_pl.passes.module import StatsModule
from featstats_pl.passes.provenance import frontend_provenance, provenance
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.tally import Tally
from train_hooks.features import Features
from train_hooks.normalize import Normalize, normalizers_in

log = logging.getLogger("featstats_pl")

Stale = Literal["warn", "refuse", "recompute"]
_IN_A_CHECKPOINT = "featstats_pl"
_SAME_FRONT_END = 0.5  # deviations by which more data of the same kind may move a mean


class StatsCallback(Callback):
    """Gives every `Normalize` in the model the statistics in `output.dir`, computing them first if there are none.

    Example:
        >>> import lightning, torch
        >>> from featstats_pl import AudioDataModule
        >>> from train_hooks import Normalize, StatsCallback
        >>> class Model(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.normalize = Normalize()
        ...         self.layer = torch.nn.Linear(80, 1)
        ...
        ...     def training_step(self, batch):
        ...         return self.layer(self.normalize(batch.features, batch.lengths)).mean()
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.01)
        >>> model = Model()
        >>> quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = lightning.Trainer(max_steps=1, callbacks=[StatsCallback()], **quiet)
        >>> trainer.fit(model, AudioDataModule("configs/stats.yaml"))
        >>> model.normalize
        Normalize(80 bins)

    `config` defaults to that of the Trainer's `AudioDataModule`. One with `data.batch` but no `data.class_path` stands
    for the Trainer's own data module. `stale` says what to do if the stored statistics are of other data than the
    config's; those of another front end are refused, unless they are to be recomputed. A `Normalize` that already has
    statistics, as after a resume, keeps them: the weights were trained on those.
    """

    def __init__(self, config: ConfigLike | None = None, stale: Stale = "refuse") -> None:
        if stale not in ("warn", "refuse", "recompute"):
            raise ConfigError(f"StatsCallback's stale is {stale!r}. Choose from: warn, refuse, recompute.")
        self.config = None if config is None else load_config(config)
        self.stale = stale
        self._frontend: str | None = None  # training's, as a checkpoint holds it
        self._resumed = False  # from a checkpoint that is known to have the same

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        """A `Tuner` puts its finder first, and that trains at once, with all other callbacks taken away."""
        if any(hasattr(one, "lr_find") or hasattr(one, "scale_batch_size") for one in trainer.callbacks):
            trainer.callbacks = [self, *(one for one in trainer.callbacks if one is not self)]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_IN_A_CHECKPOINT] = {"format_version": FORMAT_VERSION, "frontend": self._frontend}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(_IN_A_CHECKPOINT, {}).get("frontend")
        if saved and trainer.state.fn == "fit":
            refuse_other_frontend(saved, self._data(trainer)[1].frontend)
            self._resumed = True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        normalizers = normalizers_in(pl_module, "StatsCallback")

        def run_pass(job: Job, prepared: PreparedData) -> StatsModule:
            return run_in_place(job, prepared, trainer.strategy.root_device, trainer)

        with isolate_rng(), joined_ranks() as ranks:
            to_read, trained_on = self._data(trainer)
            job = Job(to_read.config)
            result = self._usable(to_read, trained_on, ranks, run_pass) or run_pass(job, to_read).result
            if result.command != FOREIGN:
                _refuse(_of_another_front_end(result, job, trained_on) + _against_the_models(result, pl_module))
        if ranks.is_first:
            for line in finding_lines({prefix: findings(one) for prefix, one in result.by_folder.items()}):
                log.warning("%s", line)
        _refuse_double_dither(trained_on, pl_module)
        self._frontend = frontend_record(trained_on.frontend)
        for normalize in normalizers:
            self._fill(normalize, chosen_moments(result, normalize.output, normalize.group))
        for copy in _in_other_callbacks(trainer):
            if not len(copy.mean):
                self._fill(copy, chosen_moments(result, copy.output, copy.group))

    def _fill(self, normalize: Normalize, moments: Moments) -> None:
        if not len(normalize.mean):
            normalize.set_statistics(moments.mean, moments.var)
            return
        own = normalize.mean.float().cpu().numpy()
        if np.array_equal(own, moments.mean.astype(np.float32)):
            return
        apart = own.shape != moments.mean.shape or (abs(own - moments.mean) > _SAME_FRONT_END * moments.std).any()
        if apart and not self._resumed:
            raise FeatstatsError(
                "The model has statistics already, and they lie far from those of this data and front end, so its "
                "weights may be from another front end. Train with theirs. If the model is meant to keep its "
                "statistics on other data, leave StatsCallback out."
            )
        log.warning("The model keeps its own statistics, which differ from those in the output folder.")

    def _data(self, trainer: Any) -> tuple[PreparedData, PreparedData]:
        """(what the pass reads, what training reads)."""
        data = trainer.datamodule
        ours = data if isinstance(data, AudioDataModule) else None
        if self.config is None and ours is None:
            raise ConfigError(
                "StatsCallback needs a config, since the Trainer has no AudioDataModule to take one from. For your own "
                "data module, {'data': {'batch': {...}}} says where its batches hold the values."
            )
        config = self.config or data.config
        prepared = PreparedData(config)
        if not (config.data.sources or config.data.class_path):
            if data is None:
                raise ConfigError("StatsCallback's config names no data, and the Trainer has no data module.")
            prepared = PreparedData(config, data)
        return prepared, ours.prepared_data if ours else prepared

    def _usable(
        self, to_read: PreparedData, trained_on: PreparedData, ranks: Ranks, run_pass: RunPass
    ) -> StoredResult | None:
        """The stored statistics, or None if they are to be computed. Rank 0 reads them, so no folder need be shared."""
        job = Job(to_read.config)
        folder = Path(job.config.output.dir)
        stored = ranks.broadcast(load_statistics(folder) if ranks.is_first and holds_statistics(folder) else None)
        if stored is None:
            return None
        prepared = trained_on.with_config(as_stored(stored, job.config, folder))
        prepared.in_hand = to_read.in_hand
        changes, certain = [], False
        if stored.command != FOREIGN:
            changes = _of_another_front_end(stored, job, trained_on)
            if self.stale != "recompute":
                _refuse(changes)
        if stored.command != FOREIGN and not changes:
            changes, certain = data_changes(stored, job, prepared, ranks, (str(folder), "training"))
        if not changes and not certain:
            changes = list(sample_problems(stored, job, prepared, run_pass))
        if not changes:
            return stored

        problem = f"The statistics in {folder} are stale: {'; '.join(changes)}."
        remedy = "Run `featstats fit` again, or give StatsCallback stale='recompute'."
        if self.stale == "refuse":
            raise FeatstatsError(f"{problem} {remedy}")
        if ranks.is_first:
            outcome = f"They are used all the same. {remedy}" if self.stale == "warn" else "Recomputing."
            log.warning("%s %s", problem, outcome)
        return stored if self.stale == "warn" else None


def _in_other_callbacks(trainer: Any) -> list[Normalize]:
    """Weight averaging copies the model before it has statistics, and that copy is what a checkpoint holds."""
    held = [value for callback in trainer.callbacks for value in vars(callback).values()]
    models = [value for value in held if isinstance(value, nn.Module)]
    return [module for model in models for module in model.modules() if isinstance(module, Normalize)]


def _of_another_front_end(result: StoredResult, job: Job, trained_on: PreparedData) -> list[str]:
    in_data_module = not trained_on.config.data.sources and not trained_on.config.frontend
    planned = provenance(job, trained_on) if in_data_module else frontend_provenance(trained_on)
    return frontend_differences(result, planned, (job.config.output.dir, "training"))


def _against_the_models(result: StoredResult, model: LightningModule) -> list[str]:
    """A `Features` in the model has a front end of its own. It takes waveforms that are already read."""
    changes: list[str] = []
    for features in (one for one in model.modules() if isinstance(one, Features) and one.maths is not None):
        read_alike = {key: (result.frontend or {}).get(key) for key in ("channel", "resampler")}
        own = StoredResult(Tally(), frontend={**features.options.recorded(), **read_alike})
        changes += frontend_differences(result, own, ("the statistics", "the model's Features"))
    return changes


def _refuse_double_dither(trained_on: PreparedData, model: LightningModule) -> None:
    dither = getattr(trained_on.config.frontend, "dither", 0.0)
    in_loader = trained_on.config.data.waveforms and dither > 0
    if in_loader and any(isinstance(one, Features) and one.dither for one in model.modules()):
        raise ConfigError("Both the loader and the model's Features add dither. Set the `dither` of Features to 0.")


def _refuse(changes: list[str]) -> None:
    if changes:
        raise FeatstatsError(
            f"These statistics are from another front end: {'; '.join(changes)}. "
            "Run `featstats fit` again, or use another output.dir."
        )
