"""What each statistic adds to the output folder and to the summary. The report has its sections for them."""

from collections.abc import Callable
from dataclasses import dataclass

from featstats_pl.output.folder.utterance_files import TABLE_FILE, table_files
from featstats_pl.output.formats.tokens import token_file_names, token_files, usage
from featstats_pl.output.formats.writers import Files, Refused
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.covariance import Covariance
from featstats_pl.stats.mean_and_variance import Groups
from featstats_pl.stats.statistic import Statistic
from featstats_pl.stats.tokens import TokenCounts
from featstats_pl.stats.utterances import UtteranceRows

COVARIANCE_FILE = "covariance.safetensors"


@dataclass(frozen=True)
class Presentation:
    setting: str  # of the result's, which is set if the statistic was asked for
    files: Callable[[StoredResult], Files] = lambda result: {}
    facts: Callable[[StoredResult], dict[str, str]] = lambda result: {}
    names: Callable[[StoredResult], list[str]] = lambda result: []  # of its files, known before anything is counted


def _counts(result: StoredResult) -> TokenCounts:
    return result.tally.get(TokenCounts) or TokenCounts()


def _token_facts(result: StoredResult) -> dict[str, str]:
    counts = _counts(result).counts
    used, size, perplexity = usage(counts, result.settings["tokens"])
    use = f"codebook usage {used:,} of {size:,} ({used / size:.1%})"
    return {"Tokens": f"{counts.total():,}; {use}, perplexity {perplexity:,.1f}"}


def _covariance_files(result: StoredResult) -> Files:
    from safetensors.numpy import save

    return {COVARIANCE_FILE: save({"covariance": result.covariance})}


def _refuse_without_groups(result: StoredResult) -> Files:
    if not result.groups:
        raise Refused(f"stats.group_by: no utterance has a field '{result.settings['group_by']}'.")
    return {}


PRESENTATIONS: dict[type[Statistic], Presentation] = {
    Groups: Presentation(
        "group_by",
        _refuse_without_groups,
        lambda result: {"Groups": f"{len(result.groups):,} by {result.settings['group_by']}"},
    ),
    TokenCounts: Presentation(
        "tokens",
        lambda result: token_files(_counts(result).counts, result.settings["tokens"]),
        _token_facts,
        lambda result: token_file_names(result.settings["tokens"]),
    ),
    Covariance: Presentation("covariance", _covariance_files, names=lambda result: [COVARIANCE_FILE]),
    UtteranceRows: Presentation("table", table_files, names=lambda result: [TABLE_FILE]),
}


def presentations(result: StoredResult) -> list[Presentation]:
    return [one for one in PRESENTATIONS.values() if result.settings.get(one.setting) and not result.tally.outputs]
