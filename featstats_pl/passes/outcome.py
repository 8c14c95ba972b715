"""On rank 0: the reduced tally to a result, and the result to its files."""

import logging
from dataclasses import replace

from featstats_pl.base.errors import first_few
from featstats_pl.config.schema import Config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.output.folder.neighbours import ownership_for
from featstats_pl.output.folder.preset_formats import mismatches, with_own_format
from featstats_pl.output.folder.publish import Published, publish, sparing_the_statistics
from featstats_pl.output.public_result import Result
from featstats_pl.output.report.page import report_files
from featstats_pl.output.summary import summary_lines, warning_lines
from featstats_pl.output.verdict import finalise
from featstats_pl.passes.pictures import add_pictures
from featstats_pl.passes.preflight import input_files
from featstats_pl.passes.schedules.base import Schedule
from featstats_pl.stats.mean_and_variance import Groups
from featstats_pl.stats.tally import Tally

log = logging.getLogger(__name__)


def judged_result(planned: Result, totals: Tally, schedule: Schedule) -> Result:
    """Raises if the totals are no fit result, as when too much of the data was bad."""
    job = schedule.job
    result = replace(planned, tally=totals, command="dump" if job.dumping else "fit")
    if job.config.stats.group_by == "source":
        for tally in totals.by_output.values():
            tally.statistics[Groups] = Groups({name: one.moments for name, one in tally.sources.items() if one.moments})
    schedule.complete(result)
    if not result.part:  # a part may be empty, or hold more than its share of the bad items; `merge` judges the whole
        finalise(result)
    for line in warning_lines(result):
        log.warning("%s", line)
    return result


def _about_the_run(config: Config, prepared: PreparedData) -> dict[str, str]:
    rows = {}
    if config.data.sources:
        passed_over = (
            f"{count:,} {suffix or 'without a suffix'}" for suffix, count in prepared.plan.passed_over.items()
        )
        rows["Passed over"] = first_few(passed_over, 8)
        axes = (source.feature_axis_in_words for source in prepared.sources)
        rows["Feature axis"] = "; ".join(dict.fromkeys(filter(None, axes)))
    switched_off = ["dither"] if config.frontend and config.frontend.dither else []
    augments = [config.data.augment, *config.data.augments]
    switched_off += dict.fromkeys(name for augment in augments for name in augment.switched_on)
    switched_off += [f"{name} (by stats_args)" for name in config.data.stats_args]
    rows["Switched off"] = ", ".join(switched_off) or "nothing was on"
    return {label: words for label, words in rows.items() if words}


def write_result(result: Result, schedule: Schedule, speed: str) -> Published:
    """Into the job's folder, which this rank has claimed."""
    job = schedule.job
    prepared = schedule.prepared
    if job.config.output.report:
        with sparing_the_statistics():
            add_pictures(result, prepared)
    report = report_files if job.config.output.report and not job.part else None
    inputs = input_files(job, prepared)
    chosen = job.config.output.formats
    if chosen is None:
        result.formats = with_own_format(result, ownership_for(result, job.folder, inputs))
    shards, more = schedule.more_files(result), schedule.format_files(result)
    written = publish(result, job.folder, report=report, shards=shards, more=more, inputs=inputs)
    schedule.published()
    about = {**mismatches(result, chosen or ()), **_about_the_run(job.config, prepared), "Time": speed}
    log.info("%s", "\n".join(summary_lines(result, job.folder, written, about)))
    return written
