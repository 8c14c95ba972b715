"""Joining results: the parts of a job array, or whole corpora."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from featstats_pl.digests import digest
from featstats_pl.errors import FeatstatsError, first_few
from featstats_pl.results.compare import differences, frontend_differences, in_words
from featstats_pl.results.encoding import encode
from featstats_pl.results.result import STATS_FILE, Result

log = logging.getLogger(__name__)

PARTS = "parts"


def _result_folders(folder: Path) -> list[Path]:
    """Its parts, unless a newer result there is more than their merge."""
    parts = sorted(path.parent for path in folder.glob(f"{PARTS}/*/{STATS_FILE}"))
    whole = folder / STATS_FILE
    if not parts and (folder / PARTS).is_dir() and not whole.exists():
        raise FeatstatsError(f"No part has finished in {folder / PARTS}.")
    if (
        parts
        and whole.exists()
        and all(whole.stat().st_mtime_ns > (one / STATS_FILE).stat().st_mtime_ns for one in parts)
    ):
        result = Result.load(folder)
        if result.command != "merge" or result.inputs.get("outline") != Result.load(parts[0]).inputs.get("outline"):
            log.info("%s: using its %s, which is newer than its parts.", folder, STATS_FILE)
            return [folder]
    return parts or [folder]


def _check_alike(first: tuple[Path, Result], other: tuple[Path, Result], *, same_corpus: bool) -> None:
    ours, theirs = first[1], other[1]
    found = frontend_differences(ours.frontend, theirs.frontend)
    for key in ours.settings if same_corpus else ("group_by", "tokens"):
        found += differences(ours.settings.get(key), theirs.settings.get(key), key)
    if found:
        problems = "; ".join(in_words(found[:4], str(first[0]), str(other[0])))
        raise FeatstatsError(f"Cannot merge results that were made differently: {problems}.")


class _Corpus:
    """A whole result, or the parts of one as they come in."""

    def __init__(self, folder: Path, result: Result) -> None:
        self.folder, self.result = folder, result
        self.index, self.total = result.part or (0, 1)
        self.parts = {self.index: folder}

    def add(self, folder: Path, result: Result) -> None:
        index, total = result.part or (0, 1)
        if total != self.total:
            raise FeatstatsError(
                f"{self.folder} is one of {self.total} parts and {folder} is one of {total}, of the same data, "
                "so they overlap. Remove the older ones."
            )
        if index in self.parts:
            raise FeatstatsError(f"{self.parts[index]} and {folder} overlap: they cover the same data.")
        _check_alike((self.folder, self.result), (folder, result), same_corpus=True)
        if result.inputs.get("survey") != self.result.inputs.get("survey"):
            raise FeatstatsError(f"{self.folder} and {folder} could not read the same shards. Run them again.")
        if result.inputs.get("fingerprint") != self.result.inputs.get("fingerprint"):
            log.warning(
                "%s and %s read inputs with other times of change. Unless those were copies, one of them is stale.",
                *(self.folder, folder),
            )
        self.parts[index] = folder
        self.result.tally.merge(result.tally)

    def check_complete(self, others: int) -> None:
        if missing := [f"{index}_{self.total}" for index in range(self.total) if index not in self.parts]:
            hint = " Parts made from other inputs are there too: run them all on the same data." if others else ""
            raise FeatstatsError(
                f"Parts are missing beside {self.folder}: {first_few(missing, 10)}. "
                f"Run each with --part K/{self.total}.{hint}"
            )


def _corpora(folders: list[Path]) -> list[_Corpus]:
    corpora: dict[str, _Corpus] = {}
    for folder in (found for given in folders for found in _result_folders(given)):
        result = Result.load(folder)
        outline = result.inputs.get("outline") or digest(encode(result.tally.moments), result.tally.tokens)
        if outline in corpora:
            corpora[outline].add(folder, result)
        else:
            corpora[outline] = _Corpus(folder, result)
    for corpus in corpora.values():
        corpus.check_complete(sum(other.total > 1 for other in corpora.values() if other is not corpus))
    return list(corpora.values())


def _shared_files(first: dict[str, Any], second: dict[str, Any]) -> Iterator[str]:
    known = {stamp for source in first.get("sources", ()) for stamp in source["files"].values()}
    return (name for source in second.get("sources", ()) for name, stamp in source["files"].items() if stamp in known)


def _check_apart(first: _Corpus, second: _Corpus) -> None:
    ours, theirs = first.result.inputs, second.result.inputs
    shared = list(_shared_files(ours, theirs))
    if shared or set(ours.get("sketch", ())) & set(theirs.get("sketch", ())):
        what = first_few(shared) if shared else "some of the same files"
        raise FeatstatsError(f"{first.folder} and {second.folder} overlap: both cover {what}.")


def merge_results(folders: list[Path]) -> Result:
    first, *others = corpora = _corpora(folders)
    result = replace(first.result, part=None, command="merge")
    for number, other in enumerate(others, 1):
        _check_alike((first.folder, first.result), (other.folder, other.result), same_corpus=False)
        for sample in (corpus.folder for corpus in (first, other) if corpus.result.sample):
            raise FeatstatsError(f"{sample} is a sample, so it would get the wrong weight. Run it in full to merge it.")
        for earlier in corpora[:number]:
            _check_apart(earlier, other)
        filters = differences(result.settings.get("filters"), other.result.settings.get("filters"), "data")
        for problem in in_words(filters, str(first.folder), str(other.folder)):
            log.warning("The filters differ: %s.", problem)
        result.tally.merge(other.result.tally)
    if others:
        inputs = [corpus.result.inputs for corpus in corpora]
        result.inputs = {
            **{key: digest([one.get(key) for one in inputs]) for key in ("fingerprint", "outline")},
            "shards": sum(one.get("shards", 0) for one in inputs),
            **{key: [element for one in inputs for element in one.get(key, ())] for key in ("sources", "sketch")},
        }
    return result
