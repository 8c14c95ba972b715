"""Token counts as a table, and the pruned vocabulary."""

import os
from typing import Any, NamedTuple

import numpy as np

from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.io.text import check_characters, open_text
from featstats_pl.output.formats.writers import Files, Refused
from featstats_pl.stats.tally import Tally
from featstats_pl.stats.tokens import CODEBOOK, TokenCounts

TABLE = "token_counts.tsv"
DICTIONARY = "dict.km.txt"
_MOST_UNSEEN = 1 << 20  # ids that a dictionary lists though no frame has them


def counts_in(tally: Tally) -> TokenCounts:
    return tally.get(TokenCounts) or TokenCounts()


def codebooks_in(tally: Tally) -> dict[str, TokenCounts]:
    """By the outputs' names, in order. Empty unless every codebook was counted."""
    names = (f"{CODEBOOK}{number}" for number in range(len(tally.outputs)))
    found = {name: counts_in(tally.outputs[name]) for name in names if name in tally.outputs}
    return {name: tokens for name, tokens in found.items() if tokens.counts}


def read_vocabulary(path: str) -> dict[int, str]:
    """Each id's whole line. Its spaces are kept, since a token may be one."""
    entries: dict[int, str] = {}
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            check_characters(line, path, number)
            if not line.strip():
                continue
            try:
                token = int(line.split(None, 1)[0])
            except ValueError:
                raise FeatstatsError(f"{path}:{number}: a vocabulary line must start with an integer id.") from None
            if token in entries:
                raise FeatstatsError(f"{path}:{number}: the id {token} is there twice.")
            entries[token] = line.rstrip("\n")
    return entries


def recorded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """`stats.tokens` as a result holds it."""
    if not settings["vocabulary"]:
        return settings
    path = os.path.abspath(settings["vocabulary"])  # `merge` may run from elsewhere
    return {**settings, "vocabulary": path, "vocabulary_size": len(read_vocabulary(settings["vocabulary"]))}


def token_file_names(settings: dict[str, Any]) -> list[str]:
    """The table's, and the pruned vocabulary's if there is one."""
    return [TABLE, f"{os.path.basename(settings['vocabulary'])}.new"] if settings["vocabulary"] else [TABLE]


def token_files(tokens: TokenCounts, settings: dict[str, Any]) -> Files:
    counts = tokens.counts
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    files: Files = {TABLE: "".join(f"{token}\t{count}\n" for token, count in [("token", "count"), *ranked]).encode()}
    if path := settings["vocabulary"]:
        try:
            vocabulary = read_vocabulary(path)
        except FeatstatsError as error:
            raise Refused(f"The vocabulary cannot be pruned: {error}") from None
        if unknown := sorted(counts.keys() - vocabulary.keys()):
            raise Refused(f"The vocabulary {path} lacks the counted tokens {first_few(unknown, 10)}.")
        kept = (line for token, line in sorted(vocabulary.items()) if counts[token] >= settings["min_count"])
        files[token_file_names(settings)[-1]] = "".join(f"{line}\n" for line in kept).encode()
    return files


class Usage(NamedTuple):
    used: int
    size: int
    perplexity: float

    @property
    def use_in_words(self) -> str:
        return f"{self.used:,} of {self.size:,} ({self.used / self.size:.1%})"


def usage(tokens: TokenCounts, settings: dict[str, Any]) -> Usage:
    """Without a size or a vocabulary, the codebook is taken to end at the highest id seen."""
    counts = tokens.counts
    shares = np.array(list(counts.values()), np.float64) / max(counts.total(), 1)
    size = tokens.size or settings.get("vocabulary_size") or max(len(counts), max(counts, default=0) + 1)
    return Usage(len(counts), size, float(np.exp(-(shares * np.log(shares)).sum())))


def fairseq_dictionary(tokens: TokenCounts) -> bytes:
    """As HuBERT's recipe writes it: every id in order, each with a count of 1."""
    size = max(tokens.size, max(tokens.counts, default=0) + 1)
    ids = range(size) if size - len(tokens.counts) <= _MOST_UNSEEN else sorted(tokens.counts)
    return "".join(f"{token} 1\n" for token in ids).encode()
