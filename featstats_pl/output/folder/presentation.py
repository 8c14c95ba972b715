"""What each statistic adds to the output folder and to the summary. The report has its sections for them."""

from collections.abc import Callable
from dataclasses import dataclass

from featstats_pl.output.folder.utterance_files import TABLE_FILE, table_files
from featstats_pl.output.formats.tokens import (
    DICTIONARY,
    codebooks_in,
    counts_in,
    fairseq_dictionary,
    token_file_names,
    token_files,
    usage,
)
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


def _has_dictionary(result: StoredResult) -> bool:
    """It goes beside a dump's labels, and not into a codebook's folder."""
    is_of_text = (result.config or {}).get("dump", {}).get("format") == "text"
    return is_of_text and len(result.tally.outputs) <= 1 and not result.output


def _token_names(result: StoredResult) -> list[str]:
    return token_file_names(result.settings["tokens"]) + [DICTIONARY] * _has_dictionary(result)


def _token_files(result: StoredResult) -> Files:
    tokens = counts_in(next(iter(result.tally.by_output.values())))
    files = {} if result.tally.outputs else token_files(tokens, result.settings["tokens"])
    if _has_dictionary(result):
        files[DICTIONARY] = fairseq_dictionary(tokens)
    return files


def _token_facts(result: StoredResult) -> dict[str, str]:
    def in_words(tokens: TokenCounts) -> str:
        use = usage(tokens, result.settings["tokens"])
        return f"{tokens.counts.total():,}; codebook usage {use.use_in_words}, perplexity {use.perplexity:,.1f}"

    counted = codebooks_in(result.tally) if result.tally.outputs else {"Tokens": counts_in(result.tally)}
    return {label: in_words(tokens) for label, tokens in counted.items()}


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
    TokenCounts: Presentation("tokens", _token_files, _token_facts, _token_names),
    Covariance: Presentation("covariance", _covariance_files, names=lambda result: [COVARIANCE_FILE]),
    UtteranceRows: Presentation("table", table_files, names=lambda result: [TABLE_FILE]),
}


def presentations(result: StoredResult) -> list[Presentation]:
    """A result with named outputs leaves all to them, but for showing its codebooks side by side."""
    offered = [PRESENTATIONS[TokenCounts]] if result.tally.outputs else PRESENTATIONS.values()
    return [one for one in offered if result.settings.get(one.setting)]
