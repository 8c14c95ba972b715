"""What a pass needs of any Trainer: all of the data, full precision, and an end that is a result or an error."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer

from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.base.lightning_bases import Callback, LightningModule
from featstats_pl.base.signals import ending_signals
from featstats_pl.cluster.failure import Failure

_LOG_SECONDS = 10.0


class ForwardOnlyModule(LightningModule):
    """It runs under `validate`: `Trainer.fit` refuses a module without parameters, and hangs on uneven ranks."""

    reads_the_data_itself = True  # so an `AudioDataModule` beside it plans no batches

    def __init__(self) -> None:
        super().__init__()
        self.resources = ExitStack()  # held from set-up to the end of the pass
        self.finished = False

    def metrics(self) -> dict[str, float]:
        """For the Trainer's loggers."""
        raise NotImplementedError

    def release(self, error: BaseException | None = None) -> None:
        """With an `error`, the other ranks are told of it."""
        resources, self.resources = self.resources, ExitStack()
        resources.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def configure_callbacks(self) -> Callback:
        return _ReleaseOnFailure()

    def setup(self, stage: str) -> None:
        limit = self.trainer.limit_val_batches
        if stage != "validate" or limit != 1.0 or isinstance(limit, int):
            raise ConfigError(
                "StatsModule needs Trainer.validate, without limit_val_batches or fast_dev_run. "
                "For a quick trial, set stats.max_utterances."
            )
        self._steps = 0
        self._next_log = time.monotonic() + _LOG_SECONDS

    def on_validation_start(self) -> None:
        """Lightning answers SIGTERM with a collective that other ranks may never join, and then with status 0."""
        self._terminated = False
        self.resources.enter_context(ending_signals(self._on_sigterm))

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True
        raise Failure.of_signal(signal.SIGTERM).as_error()

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self._terminated:  # the handler's error may have been swallowed
            self._on_sigterm()
        self._steps += 1
        if time.monotonic() > self._next_log:
            self._log()

    def on_validation_end(self) -> None:
        self._log()

    def teardown(self, stage: str) -> None:
        if not self.finished:
            raise FeatstatsError("The Trainer ended without running the pass, so nothing is written.")

    def _log(self) -> None:
        self._next_log = time.monotonic() + _LOG_SECONDS
        for logger in self.trainer.loggers if self.trainer.is_global_zero else ():  # self.log would round to float32
            logger.log_metrics({f"stats/{name}": value for name, value in self.metrics().items()}, self._steps)


class _ReleaseOnFailure(Callback):
    """A module has no hook of its own for this."""

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(pl_module, ForwardOnlyModule):
            pl_module.release(exception)


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast, and float32 by default, whatever the Trainer or the script around us has set."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.no_grad(), torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)
