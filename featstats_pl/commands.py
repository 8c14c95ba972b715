"""What each command does. Only those that read data import torch or Lightning."""

import gc
import logging
import os
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from featstats_pl.config.load import as_yaml, load_config
from featstats_pl.errors import ConfigError, FeatstatsError
from featstats_pl.redact import redact
from featstats_pl.report.page import REPORT_FILE, report_files
from featstats_pl.report.shift import Shift
from featstats_pl.results.findings import findings
from featstats_pl.results.merge import merge_results
from featstats_pl.results.publish import add_files, checked_formats, publish
from featstats_pl.results.reference import load_statistics
from featstats_pl.results.staging import claimed
from featstats_pl.results.summary import summary_lines
from featstats_pl.results.verdict import check_error_budget, check_not_empty
from featstats_pl.run.job import Job
from featstats_pl.run.layout import own_rank
from featstats_pl.watchdog import Failure, Watchdog

log = logging.getLogger("featstats_pl")

_RANK_0_SECONDS = 8.0


def _pass(arguments: Namespace, watchdog: Watchdog) -> None:
    config = load_config(arguments.config, arguments.overrides)
    if arguments.print_config:
        print(as_yaml(config), end="")
        return
    job = Job(config, arguments.command == "dump", arguments.part, arguments.recompute)
    job.check()
    if arguments.dry_run:
        from featstats_pl.run.dry_run import dry_run

        dry_run(job)
    else:
        gc.disable()  # importing Lightning makes a million objects and frees none
        from featstats_pl.run.launch import launch

        gc.freeze()  # also keeps the collectors of forked workers from touching, and so copying, them
        gc.enable()
        launch(job, watchdog)


def _merge(arguments: Namespace, watchdog: Watchdog) -> None:
    formats = arguments.formats and checked_formats(arguments.formats)
    result = merge_results(arguments.folders)
    result = replace(result, formats=result.formats if formats is None else formats)
    check_error_budget(result)
    check_not_empty(result)
    with claimed(arguments.output):
        extras = (lambda: report_files(result)) if result.tally.profile or result.tally.tokens else dict
        written = publish(result, arguments.output, extras=extras)
    log.info("%s", "\n".join(summary_lines(result, arguments.output, written, {})))


def _export(arguments: Namespace, watchdog: Watchdog) -> None:
    if not (formats := checked_formats(arguments.formats)):
        raise ConfigError("--formats names no format.")
    result = load_statistics(arguments.folder)
    with claimed(arguments.folder):
        log.info("Wrote %s/: %s", arguments.folder, ", ".join(add_files(result, arguments.folder, formats, {})))


def _check(arguments: Namespace, watchdog: Watchdog) -> None:
    config = load_config(arguments.config, arguments.overrides)
    from featstats_pl.run.check import check

    check(arguments.folder, config)


def _report(arguments: Namespace, watchdog: Watchdog) -> None:
    result, against = load_statistics(arguments.folder), arguments.against
    shift = against and Shift.between(result, load_statistics(against), str(against))
    with claimed(arguments.folder):
        add_files(result, arguments.folder, [], report_files(result, shift))
    for line in [
        *(f"Finding: {finding.in_one_line()}" for finding in findings(result)),
        *([shift.in_words()] if shift else []),
    ]:
        log.info("%s", line)
    log.info("Wrote %s", arguments.folder / REPORT_FILE)


COMMANDS: dict[str, Callable[[Namespace, Watchdog], None]] = {
    "fit": _pass,
    "dump": _pass,
    "merge": _merge,
    "export": _export,
    "check": _check,
    "report": _report,
}


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{'Warning: ' if record.levelno >= logging.WARNING else ''}{redact(record.getMessage())}"


def _set_up_logging(*, speaking: bool) -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # c10d prints a stack for each lost connection
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if speaking else logging.ERROR)


def run_command(arguments: Namespace) -> None:
    watchdog = Watchdog()
    with suppress(ConfigError):  # the launch will name it
        watchdog.quiet_on_signal = own_rank() != (0, 0)
    watchdog.start()
    _set_up_logging(speaking=not watchdog.quiet_on_signal)
    try:
        COMMANDS[arguments.command](arguments, watchdog)
        return
    except FeatstatsError as error:
        failure = Failure(error.exit_status, str(error))
    except OSError as error:
        failure = Failure(1, f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except Exception:
        failure = Failure(1, f"unexpected, in featstats_pl or in your own code.\n{traceback.format_exc().rstrip()}")
    if watchdog.quiet_on_signal and not watchdog.agree:
        # The ranks have not met. Rank 0 most likely has the same to say, and its launcher then ends this one.
        time.sleep(_RANK_0_SECONDS)
    watchdog.fail(failure)
