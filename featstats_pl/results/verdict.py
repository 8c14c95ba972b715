"""Whether a tally is fit to be a result."""

from collections import Counter

from featstats_pl.errors import FeatstatsError
from featstats_pl.results.result import Result
from featstats_pl.stats.marks import FILTERED


def check_error_budget(result: Result) -> None:
    budget, tally = result.settings.get("max_bad_share"), result.tally
    bad = [skip for skip in tally.skips if skip.kind != "empty"]
    if budget is None or not bad:
        return
    lost = sum(skip.whole_shard for skip in bad)
    # How many utterances a lost shard held is not known, so it counts as its share of the shards.
    drawn = result.sample["drawn"] if result.sample and result.sample["method"] == "tolerance" else None
    lost_share = lost / max(drawn or result.inputs.get("shards", 0), lost, 1)
    tried = tally.items - tally.filtered
    share = lost_share + (1 - lost_share) * (len(bad) - lost) / max(tried, 1)
    if share > budget:
        shards = f" and {lost:,} whole shards" if lost else ""
        raise FeatstatsError(
            f"{share:.1%} of the data is bad, over data.max_bad_share ({budget:g}): {len(bad) - lost:,} of {tried:,} "
            f"utterances{shards}. One is {bad[0].place}: {bad[0].reason}."
        )


def check_not_empty(result: Result) -> None:
    tally = result.tally
    if tally.frames:
        return
    causes = [f"data.{name} filtered out {count:,}" for name, count in tally.marks.under(FILTERED).items()]
    for kind, count in Counter(skip.kind for skip in tally.skips).items():
        example = next(skip for skip in tally.skips if skip.kind == kind)
        causes.append(f"{count:,} were skipped as {kind}, such as {example.place}: {example.reason}")
    raise FeatstatsError(f"No data is left: {'; '.join(causes) or 'the input holds no utterances'}.")
