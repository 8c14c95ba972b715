"""CAIMAN's ramp from utterance statistics, which start training more stably, to the data set's."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from featstats_pl.base.lightning_bases import Callback
from train_hooks.normalize import normalizers_in


class BlendSchedule(Callback):
    """Sets the ratio of the model's `Normalize` from the Trainer's step alone, so it is right after a resume.

    Example:
        >>> from train_hooks import BlendSchedule
        >>> schedule = BlendSchedule(start_step=1000, end_step=5000)  # for Trainer(callbacks=...)
        >>> schedule.ratio(2000)
        0.25
    """

    def __init__(self, start_step: int, end_step: int, start_ratio: float = 0.0) -> None:
        if not (0 <= start_step <= end_step and 0 <= start_ratio <= 1):
            raise ValueError("BlendSchedule needs 0 <= start_step <= end_step, and start_ratio from 0 to 1.")
        self.start_step, self.end_step, self.start_ratio = start_step, end_step, start_ratio

    def ratio(self, step: int) -> float:
        """The data set statistics' weight at this optimiser step."""
        if step >= self.end_step:
            return 1.0
        progress = max(0, step - self.start_step) / max(1, self.end_step - self.start_step)
        return self.start_ratio + progress * (1 - self.start_ratio)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        for normalize in normalizers_in(pl_module, "BlendSchedule"):
            normalize.set_ratio(self.ratio(trainer.global_step))
