"""Whether two results were made alike, for `merge`, `check`, `StatsCallback` and the report.

Each side is a `StoredResult`: a finished one, or what `passes/provenance.py` knows of a run before it reads.
"""

from featstats_pl.base.differences import Names, differences
from featstats_pl.config.frontend import resampler_for
from featstats_pl.frontends.identity import value_differences
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.marks import RESAMPLED

PLANNED = "planned"  # as a result's command


def resampled_nothing(result: StoredResult) -> bool:
    """Then it holds for any resampler."""
    return result.command != PLANNED and not result.tally.marks.count(RESAMPLED)


def _holds_for(result: StoredResult, resampler: str) -> bool:
    """Whether that resampler would have done to its audio what its own did."""
    if result.command == PLANNED or not result.frontend:
        return False
    sources = result.tally.sources
    types = {
        source["type"]
        for source in result.inputs.get("sources", ())
        if source["name"] in sources and sources[source["name"]].marks.count(RESAMPLED)
    }
    own = result.frontend["resampler"]
    alike = all(resampler_for(own, kind) == resampler_for(resampler, kind) for kind in types or [""])
    return alike or resampled_nothing(result)


def _code_differences(first: StoredResult, second: StoredResult, key: str, names: Names) -> list[str]:
    ours, theirs = first.code.get(key), second.code.get(key)
    if ours and theirs and ours != theirs:
        return [f"your code for {key}, or a module or file that it uses, is not the same in {names[0]} and {names[1]}"]
    return []


def module_differences(first: StoredResult, second: StoredResult, names: Names) -> list[str]:
    found = differences(first.inputs.get("data_module"), second.inputs.get("data_module"), "data", names)
    return list(found.values()) or _code_differences(first, second, "data", names)


def frontend_differences(first: StoredResult, second: StoredResult, names: Names) -> list[str]:
    if first.code.get("centroids") != second.code.get("centroids"):
        return [f"centroids is not the same in {names[0]} and {names[1]}"]
    ours, theirs = first.frontend, second.frontend
    if ours and theirs and (_holds_for(first, theirs["resampler"]) or _holds_for(second, ours["resampler"])):
        theirs = {**theirs, "resampler": ours["resampler"]}
    found = value_differences((ours, theirs), (first.probe, second.probe), names)
    if second.command == PLANNED and theirs is None and "data_module" in second.inputs:  # it is inside that module
        return found or module_differences(first, second, names)
    return found or _code_differences(first, second, "frontend", names)


def token_differences(first: StoredResult, second: StoredResult, names: Names) -> list[str]:
    """Where the vocabulary lies does not matter."""
    ours, theirs = (
        one.settings.get("tokens") and {**one.settings["tokens"], "vocabulary": None} for one in (first, second)
    )
    found = differences(ours, theirs, "stats.tokens", names)
    return list(found.values()) or _code_differences(first, second, "stats.tokens.tokenizer", names)


def setting_differences(stored: StoredResult, planned: StoredResult, names: Names) -> list[str]:
    """In what decides which utterances count, short of the inputs themselves."""
    found = token_differences(stored, planned, names)
    for setting, key in {"filters": "data", "exclude": "data.exclude"}.items():
        found += differences(stored.settings.get(setting), planned.settings.get(setting), key, names).values()
    if "data_module" in stored.inputs or "data_module" in planned.inputs:
        found += module_differences(stored, planned, names)
    if (limit := stored.settings.get("max_utterances")) not in (None, planned.settings["max_utterances"]):
        found.append(f"they are of a trial on {limit:,} utterances")
    return found
