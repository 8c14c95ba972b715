"""What surrounds every command: who speaks, the log, and one last word however it ends."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from featstats_pl.base.errors import ConfigError, FailedCheck
from featstats_pl.cluster.failure import Failure, is_dead_worker
from featstats_pl.cluster.layout import RankLayout, started_by
from featstats_pl.cluster.watchdog import Watchdog, for_the_terminal
from featstats_pl.commands.json_output import Answer, JsonOutput

log = logging.getLogger("featstats_pl")

_FIRST_RANK_SECONDS = 8.0


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{'Warning: ' if record.levelno >= logging.WARNING else ''}{for_the_terminal(record.getMessage())}"


def _set_up_logging(*, speaking: bool) -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # c10d prints a stack for each lost connection
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if speaking else logging.ERROR)


def supervise(command: Callable[[Watchdog], Answer], *, as_json: bool) -> None:
    """Returns only if the command succeeds."""
    place = RankLayout()
    with suppress(ConfigError):  # the launch will name it
        place = started_by() or place
    output = JsonOutput()
    if as_json:
        output.take_over_stdout(prints=place.rank == 0)
    found: Answer = {}

    def print_failure(failure: Failure) -> None:
        output.print({**found, "error": failure.message, "status": failure.status})

    watchdog = Watchdog(speaks=place.local_rank == 0, at_the_end=print_failure)
    watchdog.start()
    _set_up_logging(speaking=place.rank == 0)
    try:
        output.print(command(watchdog))
    except BaseException as error:  # a sys.exit() in the user's code must not pass for finished work
        if isinstance(error, FailedCheck):
            found.update(error.found)
        if is_dead_worker(error):
            time.sleep(0.3)  # a signal to the whole process group reaches the workers too, and is the better message
        if not watchdog.speaks and not watchdog.lifeline:
            # The ranks have not met. The node's first most likely has the same to say, and its launcher then ends us.
            time.sleep(_FIRST_RANK_SECONDS)
            watchdog.speaks = True
        watchdog.fail(Failure.of(error))
