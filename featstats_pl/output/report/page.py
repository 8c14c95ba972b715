"""Choosing the report's sections, and filling its template."""

import base64
import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from featstats_pl.output.comparison.pairs import Pair
from featstats_pl.output.comparison.shift import Shift
from featstats_pl.output.details import Picture
from featstats_pl.output.findings import PICTURED, Finding, unusual_utterances
from featstats_pl.output.formats.tokens import codebooks_in, counts_in, usage
from featstats_pl.output.formats.writers import Files
from featstats_pl.output.result import StoredResult
from featstats_pl.output.summary import facts, frame_shares, skip_counts
from featstats_pl.stats.marks import EXAMPLES, FILTERED
from featstats_pl.stats.min_and_max import MinAndMax
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.profile import Profile

REPORT_FILE = "report.html"
_MOST_ROWS = 20


@dataclass
class PageSection:
    title: str
    note: str = ""
    chart: Any = None  # Matplotlib axes
    columns: tuple[str, ...] = ()
    rows: list[tuple[object, ...]] = field(default_factory=list)
    colours: tuple[str, ...] = ()  # of the first rows' curves
    pictured: list[str] = field(default_factory=list)  # ids


def _by_part(
    result: StoredResult, title: str, parts: dict[str, Moments], shares: dict[str, float], charts: Any
) -> PageSection:
    largest = heapq.nlargest(_MOST_ROWS, parts.items(), key=lambda pair: pair[1].count)
    hours = result.tally.seconds / result.frames / 3600
    rows: list[tuple[object, ...]] = [
        (
            name,
            f"{part.count * hours:,.3f}" if hours else "",
            f"{part.count:,}",
            f"{shares.get(name, part.count / result.frames):.1%}",
        )
        for name, part in largest
    ]
    note = f"The largest {len(largest)} of {len(parts):,}." if len(parts) > len(largest) else ""
    chart = charts.curves(result, [part for _, part in largest]) if len(parts) > 1 else None
    return PageSection(title, note, chart, ("Name", "Hours", "Frames", "Share"), rows, charts.COLOURS if chart else ())


def _of_moments(result: StoredResult, pair: Pair | None, charts: Any) -> Iterator[PageSection]:
    tally = result.tally
    note = ""
    if tally.get(MinAndMax):
        note = f"The minimum of all bins is {result.min.min():.6g}, and the maximum {result.max.max():.6g}."
    yield PageSection("Mean, deviation and range", note, charts.moments(result, pair and pair.other))
    if pair and isinstance(shift := pair.shift, Shift):
        yield PageSection("Shift", pair.in_words(), charts.shift(result, shift.means, shift.ratios))
    if result.sample and "mean_error" in result.sample:
        yield PageSection("Error bars", facts(result)["A sample"], charts.error_bars(result, result.sample))
    if profile := tally.get(Profile):
        yield PageSection("Distribution of values", chart=charts.distribution(result, profile.histogram))
        yield PageSection("Durations", chart=charts.lengths(profile.lengths, tally.seconds / tally.frames))
    if sources := {name: part.moments for name, part in tally.sources.items() if part.moments}:
        yield _by_part(result, "By source", sources, frame_shares(result), charts)
    if tally.groups and result.settings.get("group_by") != "source":
        yield _by_part(result, f"By {result.settings.get('group_by')}", tally.groups, {}, charts)
    if unusual := unusual_utterances(result):
        rows: list[tuple[object, ...]] = [(one.id, one.how, f"{one.deviations:.1f}") for one in unusual]
        yield PageSection(
            "The most unusual utterances",
            columns=("Id", "Unusually", "Deviations from the rest"),
            rows=rows,
            pictured=[one.id for one in unusual[: 2 * PICTURED]],
        )


def _of_tokens(result: StoredResult, charts: Any) -> Iterator[PageSection]:
    tokens = counts_in(result.tally)
    if tokens.counts:
        size = usage(tokens, result.settings["tokens"]).size
        yield PageSection("Rank against frequency", chart=charts.token_ranks(tokens.counts))
        yield PageSection("Codebook usage", facts(result)["Tokens"], charts.token_usage(tokens.counts, size))
    if uses := [usage(one, result.settings["tokens"]) for one in codebooks_in(result.tally).values()]:
        yield PageSection("Codebooks", "Each has a report of its own, in its folder.", charts.codebooks(uses))


def _of_dropped(result: StoredResult) -> Iterator[PageSection]:
    tally = result.tally
    rows: list[tuple[object, ...]] = [
        (
            f"filtered: {name}",
            f"{count:,}",
            ", ".join(one.partition("\t")[0] for one in tally.marks.examples[FILTERED + name][:EXAMPLES]),
        )
        for name, count in tally.marks.under(FILTERED).items()
    ]
    rows += [(f"skipped: {kind}", f"{count:,}", "") for kind, count in skip_counts(result).items()]
    if rows:
        yield PageSection("Skipped and filtered", columns=("Reason", "Items", "Examples"), rows=rows)
    if tally.skips:
        rows = [skip[:3] for skip in heapq.nsmallest(_MOST_ROWS, tally.skips, key=lambda skip: skip[:3])]
        yield PageSection(
            "Skipped items", "skipped.jsonl lists them all.", columns=("Id", "Place", "Reason"), rows=rows
        )


def _spectrograms(result: StoredResult, charts: Any) -> dict[str, tuple[str, str]]:
    """By id: (its PNG in base64, how much of it shows)."""
    found, seconds = {}, result.tally.seconds / max(result.frames, 1)
    for block in result.details.blocks("picture", result.output) if result.details else ():
        picture = Picture.of(block)
        span = f"{picture.frames * seconds:.1f} s" if seconds else f"{picture.frames:,} frames"
        found[block.head["id"]] = base64.b64encode(charts.spectrogram(picture.values)).decode(), span
    return found


def _evidence(ids: list[str], spectrograms: dict[str, tuple[str, str]]) -> list[tuple[str, str, str]]:
    return [(name, *spectrograms[name]) for name in ids if name in spectrograms]


def report_files(
    result: StoredResult, findings: list[Finding], pair: Pair | None = None, *, if_collected: bool = False
) -> Files:
    collected = bool(result.tally.get(Profile) or counts_in(result.tally).counts or codebooks_in(result.tally))
    if if_collected and not collected:
        return {}
    import jinja2

    from featstats_pl.output.report import charts  # Matplotlib takes half a second

    with charts.style():
        sections = [*_of_moments(result, pair, charts)] if result.tally.moments else []
        sections += [*_of_tokens(result, charts), *_of_dropped(result)]
        pictures = [one.chart and base64.b64encode(charts.as_png(one.chart)).decode() for one in sections]
        spectrograms = _spectrograms(result, charts)
    template = resources.files(__package__).joinpath("template.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        facts=facts(result),
        findings=[(finding, _evidence(finding.examples[:PICTURED], spectrograms)) for finding in findings],
        profiled=collected,
        shift=pair,
        sections=zip(sections, pictures, (_evidence(one.pictured, spectrograms) for one in sections), strict=True),
        settings={"Front end": result.frontend, "Filters": result.settings.get("filters"), "Versions": result.versions},
    )
    return {REPORT_FILE: page.encode(errors="replace")}
