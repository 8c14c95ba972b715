"""A failure as it is told to the other ranks and to the user."""

import signal
import traceback
from typing import NamedTuple

from featstats_pl.base.errors import ConfigError, FeatstatsError

_CONTINUE = "Run the same command to continue."
GLOO_ADVICE = "If the nodes cannot reach each other by their host names, set GLOO_SOCKET_IFNAME to a network interface."


class DeviceFailure(FeatstatsError):
    """A GPU failed where the CPU does not, so no item is to blame."""


class Failure(NamedTuple):
    status: int
    message: str
    lost_rank: int | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, RuntimeError) and isinstance(error.__context__, DeviceFailure):
            error = error.__context__  # a broken GPU fails again when Lightning tidies up
        if isinstance(error, FeatstatsError):
            return cls(error.exit_status, str(error))
        if isinstance(error, KeyboardInterrupt):
            return cls.of_signal(signal.SIGINT)
        if isinstance(error, OSError):
            return cls(1, f"{error.filename}: {error.strerror}." if error.filename else str(error))
        if is_dead_worker(error):
            return cls(1, f"{first_line(error)}. If memory ran out, lower data.num_workers. {_CONTINUE}")
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(1, f"unexpected, in featstats_pl or in your own code.\n{trace}")

    @classmethod
    def of_signal(cls, number: int) -> "Failure":
        return cls(128 + number, f"Stopped by {signal.Signals(number).name}.")

    @classmethod
    def of_lost(cls, rank: int) -> "Failure":
        return cls(1, f"Rank {rank} no longer answers: it was killed, or its node is lost. {_CONTINUE}", rank)

    def as_error(self) -> FeatstatsError:
        error = (ConfigError if self.status == ConfigError.exit_status else FeatstatsError)(self.message)
        error.exit_status = self.status
        return error


def first_line(error: BaseException) -> str:
    """Without a full stop."""
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__


def is_dead_worker(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker")
