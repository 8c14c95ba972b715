"""The last step before a whole result is written: judging it, and weighing its sources."""

import logging
from collections import Counter, defaultdict

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.guards import Losses, check_losses, matched_lines
from featstats_pl.stats.marks import EXCLUDED, FILTERED
from featstats_pl.stats.mixture import Mixture, times_seen_in

log = logging.getLogger(__name__)


def _losses(result: StoredResult) -> dict[str, Losses]:
    """By source. A user's loader has none, and counts under the empty name."""
    tally, found = result.tally, defaultdict[str, Losses](Losses)
    for name, counted in (tally.sources if all(skip.source for skip in tally.skips) else {"": tally}).items():
        found[name].items = counted.utterances
    for skip in tally.skips:
        losses = found[skip.source if "" not in found else ""]
        losses.items += not skip.whole_shard
        if skip.kind != "empty":
            losses.lost_shards += skip.whole_shard
            losses.bad += not skip.whole_shard
            losses.example = losses.example or f"{skip.place}: {skip.reason}"
    sampled = result.sample and result.sample["method"] == "tolerance"
    for source in result.inputs.get("sources", ()):
        found[source["name"] if "" not in found else ""].shards += sum(
            len({number for number, *_ in one["read"]} if sampled else one["outlines"]) for one in source["containers"]
        )
    return found


def _check_exclusion(result: StoredResult) -> None:
    """For a merge: a part cannot tell, and only the run itself knows the lists."""
    matched = matched_lines(result.tally.marks.examples.get(EXCLUDED, []))
    if result.settings.get("exclude") and not matched and not result.sample:
        raise FeatstatsError("data.exclude names no utterance of any part. Correct it, and run the parts again.")


def _check_not_empty(result: StoredResult) -> None:
    tally = result.tally
    if tally.frames:
        for name in (name for name, output in tally.outputs.items() if not output.frames):
            raise FeatstatsError(f"No frame of the front end's output {name} counts, in any utterance.")
        return
    causes = [f"data.{name} filtered out {count:,}" for name, count in tally.marks.under(FILTERED).items()]
    for kind, count in Counter(skip.kind for skip in tally.skips).items():
        example = next(skip for skip in tally.skips if skip.kind == kind)
        causes.append(f"{count:,} were skipped as {kind}, such as {example.place}: {example.reason}")
    raise FeatstatsError(f"No data is left: {'; '.join(causes) or 'the input holds no utterances'}.")


def finalise(result: StoredResult) -> None:
    result.tally.settle()
    check_losses(_losses(result), result.settings.get("max_bad_share"))
    _check_exclusion(result)
    _check_not_empty(result)
    recorded, stands_for = result.settings.get("mixture"), (result.sample or {}).get("stands_for", {})
    if (recorded or stands_for) and not result.output:  # a named output is weighed with the others, by their utterances
        result.times_seen = times_seen_in(result.tally.sources, recorded and Mixture(**recorded), stands_for)
        result.tally.weigh(result.times_seen)
        for name in sorted(recorded["values"].keys() - result.times_seen.keys()) if recorded else ():
            log.warning("Nothing of the source %s counts, so the others share its place in the mixture.", name)
