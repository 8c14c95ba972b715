"""Token counts as a table, and the pruned vocabulary."""

import os
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.io.text import check_characters, open_text
from featstats_pl.output.formats.writers import Files, Refused

TABLE = "token_counts.tsv"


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


def token_files(counts: Counter[int], settings: dict[str, Any]) -> Files:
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


def usage(counts: Counter[int], settings: dict[str, Any]) -> Usage:
    """Without a vocabulary, the codebook is taken to end at the highest id seen."""
    shares = np.array(list(counts.values()), np.float64) / max(counts.total(), 1)
    size = settings.get("vocabulary_size") or max(len(counts), max(counts, default=0) + 1)
    return Usage(len(counts), size, float(np.exp(-(shares * np.log(shares)).sum())))
