"""On rank 0: the reduced tally to a result, and the result to its files."""

import logging

from featstats_pl.base.errors import first_few
from featstats_pl.output.folder.publish import publish, sparing_the_statistics
from featstats_pl.output.public_result import Result
from featstats_pl.output.report.page import report_files
from featstats_pl.output.summary import summary_lines, warning_lines
from featstats_pl.output.verdict import finalise
from featstats_pl.passes.job import Run, Schedule
from featstats_pl.passes.pictures import add_pictures
from featstats_pl.stats.mean_and_variance import Groups

log = logging.getLogger(__name__)


def judged_result(run: Run, schedule: Schedule) -> Result | None:
    if not schedule.gives_result:
        return None
    result = run.result
    result.tally, result.command = run.totals, "dump" if run.job.dumping else "fit"
    if run.job.config.stats.group_by == "source":
        for tally in run.totals.by_output.values():
            tally.statistics[Groups] = Groups({name: one.moments for name, one in tally.sources.items() if one.moments})
    schedule.complete(result)
    if not result.part:  # a part may be empty, or hold more than its share of the bad items; `merge` judges the whole
        finalise(result)
    for line in warning_lines(result):
        log.warning("%s", line)
    return result


def _about_the_run(run: Run) -> dict[str, str]:
    config, rows = run.job.config, {}
    if config.data.sources:
        passed_over = (
            f"{count:,} {suffix or 'without a suffix'}" for suffix, count in run.pipeline.plan.passed_over.items()
        )
        rows["Passed over"] = first_few(passed_over, 8)
        axes = (source.feature_axis_in_words for source in run.pipeline.sources)
        rows["Feature axis"] = "; ".join(dict.fromkeys(filter(None, axes)))
    switched_off = ["dither"] if config.frontend and config.frontend.dither else []
    switched_off += [name for name, setting in config.data.augment if setting is not None]
    switched_off += [f"{name} (by stats_args)" for name in config.data.stats_args]
    rows["Switched off"] = ", ".join(switched_off) or "nothing was on"
    return {label: words for label, words in rows.items() if words}


def write_result(result: Result, run: Run, schedule: Schedule, speed: str) -> None:
    """Into the job's folder, which this rank has claimed."""
    job = run.job
    if job.config.output.report:
        with sparing_the_statistics():
            add_pictures(result, run.pipeline)
    report = report_files if job.config.output.report and not job.part else None
    written = publish(result, job.folder, report=report, shards=schedule.more_files(result), inputs=run.input_files)
    schedule.published()
    log.info("%s", "\n".join(summary_lines(result, job.folder, written, {**_about_the_run(run), "Time": speed})))
