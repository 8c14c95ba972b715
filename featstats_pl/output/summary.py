"""A result in a few lines, for the end of a run."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from featstats_pl.base.errors import counted, first_few
from featstats_pl.output.findings import Finding
from featstats_pl.output.folder.presentation import presentations
from featstats_pl.output.folder.publish import Published
from featstats_pl.output.formats.tokens import codebooks_in
from featstats_pl.output.result import StoredResult
from featstats_pl.stats import marks
from featstats_pl.stats.tally import Tally

_SKIP_WORDS = {"empty": "without a frame", "damaged": "damaged", "unreadable": "unreadable"}
_WARNINGS = {
    marks.OTHER_LENGTH: "differ in length from the manifest by over 160 samples",
    marks.UNGROUPED: "lack the field of stats.group_by, and count only in the global statistics",
    marks.UNTRANSCRIBED: "have no transcript, so data.max_transcript_len kept them",
}


def duration_in_words(seconds: float) -> str:
    return f"{seconds / 3600:,.2f} hours" + (f" ({seconds:,.0f} s)" if seconds < 360 else "")


def skip_counts(result: StoredResult) -> dict[str, int]:
    kinds = (f"{'shards ' if skip.whole_shard else ''}{_SKIP_WORDS[skip.kind]}" for skip in result.tally.skips)
    return dict(sorted(Counter(kinds).items()))


def _sample_in_words(sample: dict[str, object]) -> str:
    if sample["method"] == "first":
        return f"the first {sample['drawn']:,} utterances of your loader, which need not be typical"
    if sample["method"] == "max_utterances":
        return f"{sample['drawn']:,} of {sample['of']:,} utterances, at random"
    return (
        f"{sample['drawn']:,} of {sample['of']:,} clips, recordings or archives; with {sample['confidence']:.0%} "
        f"confidence every mean is within {sample['tolerance']} deviations, "
        f"and every deviation within {sample['tolerance']:.1%}"
    )


def _frames_in_words(tally: Tally) -> str:
    return counted(tally.frames, "frame") + (f" of {len(tally.moments.mean)} values" if tally.moments else "")


def frame_shares(result: StoredResult) -> dict[str, float]:
    """Each source's share of the frames that the mean and variance stand for."""
    if result.part:
        return {}
    weighed = {
        name: one.frames * (result.times_seen or {}).get(name, 1.0) for name, one in result.tally.sources.items()
    }
    return {name: frames / sum(weighed.values()) for name, frames in sorted(weighed.items(), key=lambda pair: -pair[1])}


def facts(result: StoredResult) -> dict[str, str]:
    tally, rows = result.tally, {}
    of_front_end = tally.outputs and not codebooks_in(tally)  # codebooks are columns of the same frames
    hours = f"{duration_in_words(tally.seconds)}, " if tally.seconds else ""
    rows["Counted"] = f"{hours}{counted(tally.utterances, 'utterance')}"
    rows["Counted"] += "" if of_front_end else f", {_frames_in_words(tally)}"
    if tally.moments and (result.frontend or {}).get("output") == "latents":
        rows["Latents"] = f"scaling_factor {result.scaling_factor:.6g}"
    if result.sample:
        rows["A sample"] = _sample_in_words(result.sample)
    skipped = ", ".join(f"{count:,} {kind}" for kind, count in skip_counts(result).items())
    rows["Skipped"] = f"{skipped}; see skipped.jsonl" if skipped else "0"
    rows["Filtered"] = (
        ", ".join(f"{count:,} ({name})" for name, count in tally.marks.under(marks.FILTERED).items()) or "0"
    )
    if tally.marks.count(marks.RESAMPLED) or tally.marks.count(marks.MIXED):
        rows["Converted"] = (
            f"{tally.marks.count(marks.RESAMPLED):,} resampled, {tally.marks.count(marks.MIXED):,} mixed down"
        )
    if result.settings.get("mixture") and (shares := frame_shares(result)):
        listed = first_few((f"{name} {share:.1%}" for name, share in shares.items()), 12)
        rows["Mixture"] = f"by {result.settings['mixture']['by']}; shares of the frames: {listed}"
    if of_front_end:
        rows["Outputs"] = "; ".join(f"{name}: {_frames_in_words(output)}" for name, output in tally.outputs.items())
    for presentation in presentations(result):
        rows |= presentation.facts(result)
    return rows


def warning_lines(result: StoredResult) -> Iterator[str]:
    found = result.tally.marks
    for label, words in _WARNINGS.items():
        if count := found.count(label):
            yield f"{count:,} utterances {words}, such as {', '.join(found.examples[label])}."


def finding_lines(found: dict[str, list[Finding]]) -> Iterator[str]:
    for prefix, finding in ((prefix, finding) for prefix, some in found.items() for finding in some):
        first, *rest = finding.in_lines()
        yield f"{'Finding:':<14}{f'In {prefix[:-1]}: ' * bool(prefix)}{first}"
        yield from (f"{'':<14}{line}" for line in rest)


def summary_lines(result: StoredResult, folder: Path, published: Published, more: dict[str, str]) -> list[str]:
    names = sorted(map(os.path.normpath, published.names), key=lambda name: name.endswith((".npy", ".len")))
    rows = {**facts(result), **more, "Wrote": f"{folder}/: {first_few(names, 20)}"}
    return [*(f"{label + ':':<14}{value}" for label, value in rows.items()), *finding_lines(published.findings)]
