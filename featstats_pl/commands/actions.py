"""What each command does. Only those that read data import torch or Lightning."""

import atexit
import gc
import logging
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from featstats_pl.base.cores import allowed_cores
from featstats_pl.base.errors import ConfigError
from featstats_pl.cluster.failure import Failure, is_dead_worker
from featstats_pl.cluster.layout import RankLayout, started_by
from featstats_pl.cluster.watchdog import Watchdog, for_the_terminal
from featstats_pl.commands.settings import config_of
from featstats_pl.config.load import as_yaml
from featstats_pl.io.staging import claimed
from featstats_pl.output.folder.neighbours import ownership_for, refuse_other_front_end
from featstats_pl.output.folder.owned_file import EXPORT
from featstats_pl.output.folder.publish import add_files, checked_formats, export_files, publish, refuse_clashes
from featstats_pl.output.folder.utterance_files import listed_findings
from featstats_pl.output.formats.writers import Files
from featstats_pl.output.merge import merge_results
from featstats_pl.output.reference import FOREIGN, load_statistics
from featstats_pl.output.report.page import REPORT_FILE, report_files
from featstats_pl.output.report.shift import Shift
from featstats_pl.output.result import STATS_FILE, holds_result
from featstats_pl.output.summary import finding_lines, summary_lines, warning_lines
from featstats_pl.output.verdict import finalise
from featstats_pl.passes.job import Job

log = logging.getLogger("featstats_pl")

_FIRST_RANK_SECONDS = 8.0


@contextmanager
def _importing_lightning() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(20_000, 1_000_000)  # it makes a million objects that mostly stay, so each is looked at only once
    yield
    gc.freeze()  # also keeps the collectors of forked workers from touching, and so copying, them
    atexit.register(gc.unfreeze)  # or libraries such as Triton report their frozen objects as leaks
    gc.set_threshold(*thresholds)


def _pass(arguments: Namespace, watchdog: Watchdog) -> None:
    config = config_of(arguments)
    if arguments.print_config:
        print(as_yaml(config), end="")
        return
    # A result whose run is repeated is no input: it is there to be replaced.
    config_file = arguments.config if os.path.basename(arguments.config or "") != STATS_FILE else None
    job = Job(
        config,
        dumping=arguments.command == "dump",
        clustering=arguments.command == "kmeans",
        part=arguments.part,
        recompute=arguments.recompute,
        config_file=config_file,
    )
    job.check()
    with _importing_lightning():
        import torch

        from featstats_pl.passes.fit import layout_of, run_job
        from featstats_pl.passes.progress_bar import Progress

    watchdog.before_message = Progress.clear_all
    if arguments.dry_run:
        run_job(replace(job, writes=False, purpose="dry run"), RankLayout())
        return
    layout = layout_of(job)
    torch.set_num_threads(allowed_cores(layout.local_size))
    run_job(job, layout, on_joined=lambda ranks: watchdog.listen_to(ranks.lifeline))


def _merge(arguments: Namespace, watchdog: Watchdog) -> None:
    formats = arguments.formats and checked_formats(arguments.formats)
    result = merge_results(arguments.folders)
    result = replace(result, formats=result.formats if formats is None else formats)
    if result.config:  # as for the parts of one job
        from featstats_pl.passes.inputs import refuse_changed_content

        refuse_changed_content(result)
    finalise(result)
    for line in warning_lines(result):
        log.warning("%s", line)
    with claimed(arguments.output):
        refuse_clashes(result, arguments.output, result.outputs, report_file=REPORT_FILE)
        written = publish(result, arguments.output, report=partial(report_files, if_collected=True))
    log.info("%s", "\n".join(summary_lines(result, arguments.output, written, {})))


def _folder_of(place: Path) -> Path:
    return place.parent if place.is_file() else place


def _export(arguments: Namespace, watchdog: Watchdog) -> None:
    if not (formats := checked_formats(arguments.formats)):
        raise ConfigError("--formats names no format.")
    result, home = load_statistics(arguments.folder), _folder_of(arguments.folder)
    folder = arguments.output or home
    belongs = folder.resolve() == home.resolve() and (result.command != FOREIGN or arguments.folder.is_dir())
    if not belongs and holds_result(folder):
        raise ConfigError(f"{folder} holds another result, which these files would contradict. Use another --output.")
    files = export_files(result, formats)
    with claimed(folder):
        owner = ownership_for(result, folder, [str(arguments.folder)])
        if not belongs:
            refuse_other_front_end(result, owner)
        add_files(owner, files, EXPORT)
    log.info("Wrote %s/: %s", folder, ", ".join(files))


def _check(arguments: Namespace, watchdog: Watchdog) -> None:
    stored, folder = load_statistics(arguments.folder), _folder_of(arguments.folder).absolute()
    config = config_of(arguments, stored)
    with _importing_lightning():
        from featstats_pl.passes.check import check

    check(stored, folder, config, str(arguments.folder))


def _report(arguments: Namespace, watchdog: Watchdog) -> None:
    whole, against, folder = load_statistics(arguments.folder), arguments.against, _folder_of(arguments.folder)
    other, lines = load_statistics(against) if against else None, list[str]()
    files: Files = {}
    with claimed(folder):
        owner = ownership_for(whole, folder)
        for prefix, result in whole.by_folder.items():
            theirs = other and other.outputs.get(result.output or "", other)
            shift = Shift.between(result, theirs, str(against)) if theirs else None
            found, lists = listed_findings(result, owner, prefix)
            files |= {prefix + name: content for name, content in (lists | report_files(result, found, shift)).items()}
            lines += finding_lines({prefix: found})
            lines += [*([shift.in_words()] if shift else []), f"Wrote {folder / prefix / REPORT_FILE}"]
        add_files(owner, files)
    log.info("%s", "\n".join(lines))


COMMANDS: dict[str, Callable[[Namespace, Watchdog], None]] = {
    "fit": _pass,
    "dump": _pass,
    "kmeans": _pass,
    "merge": _merge,
    "export": _export,
    "check": _check,
    "report": _report,
}


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{'Warning: ' if record.levelno >= logging.WARNING else ''}{for_the_terminal(record.getMessage())}"


def _set_up_logging(*, speaking: bool) -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # c10d prints a stack for each lost connection
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Lines())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO if speaking else logging.ERROR)


def run_command(arguments: Namespace) -> None:
    place = RankLayout()
    with suppress(ConfigError):  # the launch will name it
        place = started_by() or place
    watchdog = Watchdog(speaks=place.local_rank == 0)
    watchdog.start()
    _set_up_logging(speaking=place.rank == 0)
    try:
        COMMANDS[arguments.command](arguments, watchdog)
    except Exception as error:
        if is_dead_worker(error):
            time.sleep(0.3)  # a signal to the whole process group reaches the workers too, and is the better message
        if not watchdog.speaks and not watchdog.lifeline:
            # The ranks have not met. The node's first most likely has the same to say, and its launcher then ends us.
            time.sleep(_FIRST_RANK_SECONDS)
            watchdog.speaks = True
        watchdog.fail(Failure.of(error))
