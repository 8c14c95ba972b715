"""What each command does. Only those that read data import torch or Lightning."""

import atexit
import gc
import logging
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import yaml

from featstats_pl.base.cores import allowed_cores
from featstats_pl.base.errors import ConfigError, FailedCheck
from featstats_pl.cluster.layout import RankLayout
from featstats_pl.cluster.watchdog import Watchdog
from featstats_pl.commands.answers import answer_of, listed, paths_of
from featstats_pl.commands.json_output import Answer
from featstats_pl.commands.settings import config_of
from featstats_pl.config.load import as_yaml
from featstats_pl.io.staging import claimed
from featstats_pl.output.comparison.pairs import Comparison
from featstats_pl.output.findings import Finding
from featstats_pl.output.folder.neighbours import ownership_for, refuse_other_front_end
from featstats_pl.output.folder.owned_file import EXPORT
from featstats_pl.output.folder.preset_formats import has_default_formats, mismatches, with_own_format
from featstats_pl.output.folder.publish import add_files, checked_formats, export_files, publish, refuse_clashes
from featstats_pl.output.folder.utterance_files import listed_findings
from featstats_pl.output.formats.table import BEYOND_MOMENTS, FORMATS
from featstats_pl.output.formats.tokens import codebooks_in
from featstats_pl.output.formats.writers import Files
from featstats_pl.output.merge import merge_results
from featstats_pl.output.reference import FOREIGN, load_statistics
from featstats_pl.output.report.page import REPORT_FILE, report_files
from featstats_pl.output.result import STATS_FILE, holds_result
from featstats_pl.output.summary import finding_lines, summary_lines, warning_lines
from featstats_pl.output.verdict import finalise
from featstats_pl.passes.job import Job

log = logging.getLogger("featstats_pl")


@contextmanager
def _importing_lightning() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(20_000, 1_000_000)  # it makes a million objects that mostly stay, so each is looked at only once
    yield
    gc.freeze()  # also keeps the collectors of forked workers from touching, and so copying, them
    atexit.register(gc.unfreeze)  # or libraries such as Triton report their frozen objects as leaks
    gc.set_threshold(*thresholds)


def _pass(arguments: Namespace, watchdog: Watchdog) -> Answer:
    config = config_of(arguments)
    if arguments.print_config:
        if not arguments.json:
            print(as_yaml(config), end="")
        return {"config": yaml.safe_load(as_yaml(config))}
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
        return {"dry_run": True, "files": []}
    layout = layout_of(job)
    torch.set_num_threads(allowed_cores(layout.local_size))
    module = run_job(job, layout, on_joined=lambda ranks: watchdog.listen_to(ranks.lifeline))
    return answer_of(module.result, job.folder, module.published)


def _merge(arguments: Namespace, watchdog: Watchdog) -> Answer:
    formats = arguments.formats and checked_formats(arguments.formats)
    result = merge_results(arguments.folders)
    for name in BEYOND_MOMENTS:
        if formats is None and name in result.formats:
            log.warning("The format %s is left out: %s.", name, BEYOND_MOMENTS[name])
    result = replace(
        result, formats=[name for name in result.formats if name in FORMATS] if formats is None else formats
    )
    if result.config:  # as for the parts of one job
        from featstats_pl.passes.inputs import refuse_changed_content

        refuse_changed_content(result)
    finalise(result)
    for line in warning_lines(result):
        log.warning("%s", line)
    by_default = formats is None and has_default_formats(result)
    with claimed(arguments.output):
        if by_default:
            result.formats = with_own_format(result, ownership_for(result, arguments.output))
        refuse_clashes(result, arguments.output, result.outputs, report_file=REPORT_FILE)
        written = publish(result, arguments.output, report=partial(report_files, if_collected=True))
    about = mismatches(result, formats or [name for name in result.formats if name != "caiman"])
    log.info("%s", "\n".join(summary_lines(result, arguments.output, written, about)))
    return answer_of(result, arguments.output, written)


def _folder_of(place: Path) -> Path:
    return place.parent if place.is_file() else place


def _export(arguments: Namespace, watchdog: Watchdog) -> Answer:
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
    for words in mismatches(result, formats).values():
        log.warning("Mismatch: %s.", words)
    log.info("Wrote %s/: %s", folder, ", ".join(files))
    return {"files": paths_of(folder, files)}


def _check(arguments: Namespace, watchdog: Watchdog) -> Answer:
    stored, folder = load_statistics(arguments.folder), _folder_of(arguments.folder).absolute()
    config = config_of(arguments, stored)
    with _importing_lightning():
        from featstats_pl.passes.check import check

    check(stored, folder, config, str(arguments.folder))
    return {"fits": True, "reasons": []}


def _compare(arguments: Namespace, watchdog: Watchdog) -> Answer:
    names = str(arguments.first), str(arguments.second)
    comparison = Comparison.of(load_statistics(arguments.first), load_statistics(arguments.second), names)
    log.info("%s against %s:\n%s", *names, "\n".join(comparison.lines()))
    answer = comparison.record()
    for key, what in {"max_shift": "mean", "max_spread_shift": "spread"}.items():
        limit, flag = getattr(arguments, key), f"--{key.replace('_', '-')}"
        if limit is None:
            continue
        if key not in answer:
            raise ConfigError(f"Token counts have no deviations for {flag}. Test token_distance of --json instead.")
        if not answer[key] <= limit:
            raise FailedCheck(f"A {what} shifts by {answer[key]:.6g} deviations, over {flag} {limit:g}.", answer)
    return answer


def _report(arguments: Namespace, watchdog: Watchdog) -> Answer:
    whole, against, folder = load_statistics(arguments.folder), arguments.against, _folder_of(arguments.folder)
    comparison = against and Comparison.of(whole, load_statistics(against), (str(arguments.folder), str(against)))
    lines: list[str] = []
    files: Files = {}
    findings: dict[str, list[Finding]] = {}
    with claimed(folder):
        owner = ownership_for(whole, folder)
        for prefix, result in whole.by_folder.items():
            pair = comparison.pairs.get(prefix.removesuffix("/")) if comparison else None
            found, lists = listed_findings(result, owner, prefix)
            files |= {prefix + name: content for name, content in (lists | report_files(result, found, pair)).items()}
            findings[prefix] = found
            lines += finding_lines({prefix: found})
            lines += [*([pair.in_words()] if pair else []), f"Wrote {folder / prefix / REPORT_FILE}"]
        if codebooks_in(whole.tally):
            files |= report_files(whole, [])
        add_files(owner, files)
    log.info("%s", "\n".join(lines))
    shifts = comparison.record() if comparison else {}
    return {**shifts, "findings": listed(findings), "files": paths_of(folder, files)}


COMMANDS: dict[str, Callable[[Namespace, Watchdog], Answer]] = {
    "fit": _pass,
    "dump": _pass,
    "kmeans": _pass,
    "merge": _merge,
    "export": _export,
    "check": _check,
    "compare": _compare,
    "report": _report,
}
