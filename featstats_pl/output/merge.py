"""Joining results: the parts of a job array, or whole corpora."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from featstats_pl.base.differences import differences
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.io.staging import PARTS
from featstats_pl.output.details import Details
from featstats_pl.output.encoding import encode
from featstats_pl.output.identity import frontend_differences, resampled_nothing, token_differences
from featstats_pl.output.result import STATS_FILE, StoredResult, time_published

log = logging.getLogger(__name__)

_ALIKE_IN_ALL_CORPORA = ("group_by", "covariance", "table", "output")
_COMPARED_OTHERWISE = {"tokens", "exclude_files"}


def _result_folders(folder: Path) -> list[Path]:
    """Its parts, unless a newer result there is more than their merge."""
    parts = sorted(path.parent for path in folder.glob(f"{PARTS}/*/{STATS_FILE}"))
    whole = folder / STATS_FILE
    if not parts and (folder / PARTS).is_dir() and not whole.exists():
        raise FeatstatsError(f"No part has finished in {folder / PARTS}.")
    if parts and whole.exists() and time_published(folder) > max(map(time_published, parts)):
        result = StoredResult.load(folder)
        if result.command != "merge" or not _of_one_corpus(result, StoredResult.load(parts[0])):
            log.info("%s: using its %s, which is newer than its parts.", folder, STATS_FILE)
            return [folder]
    return parts or [folder]


def _of_one_corpus(first: StoredResult, second: StoredResult) -> bool:
    ours, theirs = first.inputs, second.inputs
    if "corpus" not in ours:  # a user's loader
        return encode(first.tally.record()) == encode(second.tally.record())
    # Two corpora may have the same names and sizes, but the parts of one may have been run in two places.
    same_place = bool(first.part and second.part) or ours["sketch"] == theirs.get("sketch")
    return ours["corpus"] == theirs.get("corpus") and same_place


def _containers(result: StoredResult) -> list[dict[str, Any]]:
    return [container for source in result.inputs.get("sources", ()) for container in source["containers"]]


class _CorpusParts:
    """A whole result, or the parts of one as they come in."""

    def __init__(self, folder: Path, result: StoredResult) -> None:
        self.folder, self.result = folder, result
        self.index, self.total = result.part or (0, 1)
        self.parts = {self.index: folder}

    def check_alike(self, folder: Path, other: StoredResult, settings: Any) -> None:
        names = str(self.folder), str(folder)
        found = frontend_differences(self.result, other, names) + token_differences(self.result, other, names)
        for key in sorted(set(settings) - _COMPARED_OTHERWISE):
            found += differences(self.result.settings.get(key), other.settings.get(key), key, names).values()
        if found:
            raise FeatstatsError(f"Cannot merge results that were made differently: {'; '.join(found[:4])}.")

    def absorb(self, other: StoredResult, corpus: int = 0) -> None:
        if other.details:
            self.result.details = (self.result.details or Details(())).joined(other.details, corpus)
        if resampled_nothing(self.result) and not resampled_nothing(other):
            self.result.frontend = other.frontend
        self.result.probe = self.result.probe or other.probe
        self.result.tally.merge(other.tally)

    def add_part(self, folder: Path, result: StoredResult) -> None:
        index, total = result.part or (0, 1)
        ours, theirs = self.result.inputs, result.inputs
        if total != self.total:
            raise FeatstatsError(
                f"{self.folder} is one of {self.total} parts and {folder} is one of {total}, of the same data, "
                "so they overlap. Remove the older ones."
            )
        if index in self.parts:
            raise FeatstatsError(f"{self.parts[index]} and {folder} overlap: they cover the same data.")
        self.check_alike(folder, result, {**self.result.settings, **result.settings})
        problems = {"survey": "could not read the same shards", "order": "found the same data in another order"}
        for key, problem in problems.items():
            if ours.get(key) != theirs.get(key):
                raise FeatstatsError(f"{self.folder} and {folder} {problem}. Run them again.")
        for own, other in zip(_containers(self.result), _containers(result), strict=True):
            own["read"] = sorted(own["read"] + other["read"], key=lambda task: (task[0], task[1] or []))
        self.parts[index] = folder
        self.absorb(result)

    def check_complete(self, others: int) -> None:
        if missing := [f"{index}_{self.total}" for index in range(self.total) if index not in self.parts]:
            hint = " Parts made from other inputs are there too: run them all on the same data." if others else ""
            raise FeatstatsError(
                f"Parts are missing beside {self.folder}: {first_few(missing, 10)}. "
                f"Run each with --part K/{self.total}.{hint}"
            )


def _corpora(folders: list[Path]) -> list[_CorpusParts]:
    corpora: list[_CorpusParts] = []
    found = [(given, {folder: StoredResult.load(folder) for folder in _result_folders(given)}) for given in folders]
    results = [(folder, result) for _, by_folder in found for folder, result in by_folder.items()]
    if any("earlier" in result.inputs for _, result in results):
        from featstats_pl.migrations.inputs import make_comparable

        make_comparable(results)
    for given, by_folder in found:
        here: dict[_CorpusParts, list[str]] = {}
        for folder, result in by_folder.items():
            if corpus := next((one for one in corpora if _of_one_corpus(one.result, result)), None):
                corpus.add_part(folder, result)
            else:
                corpora.append(corpus := _CorpusParts(folder, result))
            here.setdefault(corpus, []).append(folder.name)
        if len(here) > 1:
            raise FeatstatsError(
                f"The parts in {given / PARTS} were made from different inputs: "
                f"{', against '.join(first_few(names, 10) for names in here.values())}. Remove the outdated ones."
            )
    for corpus in corpora:
        corpus.check_complete(sum(other.total > 1 for other in corpora if other is not corpus))
    return corpora


def _check_apart(first: _CorpusParts, second: _CorpusParts) -> None:
    """By content, which shows copies too, and by place, which shows the same files in other shards."""
    known = {content for one in _containers(first.result) for *_, content in one["read"]}
    shared = [
        one["name"]
        for one in _containers(second.result)
        if one["read"] and all(content in known for *_, content in one["read"])
    ]
    if shared or set(first.result.inputs.get("sketch", ())) & set(second.result.inputs.get("sketch", ())):
        what = first_few(shared) if shared else "some of the same files"
        raise FeatstatsError(f"{first.folder} and {second.folder} overlap: both cover {what}.")


def _joint_mixture(corpora: list[_CorpusParts]) -> dict[str, Any] | None:
    """As if one config had listed all their sources."""
    if not any(corpus.result.settings.get("mixture") for corpus in corpora):
        return None
    mixtures = [
        one.result.settings.get("mixture") or {"by": "repeat", "values": dict.fromkeys(one.result.tally.sources, 1.0)}
        for one in corpora
    ]
    values, by = {name: value for one in mixtures for name, value in one["values"].items()}, mixtures[0]["by"]
    folders = first_few(corpus.folder for corpus in corpora)
    if corpora[0].result.output:
        raise FeatstatsError(f"{folders} are single outputs of a mixture. Merge the folders that hold them.")
    if any(one["by"] != by or not one["values"] for one in mixtures) or (
        by == "temperature" and len({*values.values()}) > 1
    ):
        raise FeatstatsError(f"{folders} mix their sources in different ways. Run fit on a config that lists them all.")
    if len(values) < sum(len(one["values"]) for one in mixtures):
        raise FeatstatsError(f"{folders} weigh sources of the same name. Give each source a name of its own.")
    return {"by": by, "values": values}


def _joint(values: list[Any]) -> Any:
    """The `inputs` of several corpora, or the same member of each, as those of one."""
    if all(isinstance(one, dict) for one in values):
        return {key: _joint([one[key] for one in values]) for key in values[0] if all(key in one for one in values)}
    if all(isinstance(one, list) for one in values):
        return [element for one in values for element in one]
    return sum(values) if all(isinstance(one, int) for one in values) else digest(values)


def merge_results(folders: list[Path]) -> StoredResult:
    first, *others = corpora = _corpora(folders)
    for number, other in enumerate(others, 1):
        for sample in (corpus.folder for corpus in (first, other) if corpus.result.sample):
            raise FeatstatsError(f"{sample} is a sample, so it would get the wrong weight. Run it in full to merge it.")
        for earlier in corpora[:number]:
            earlier.check_alike(other.folder, other.result, _ALIKE_IN_ALL_CORPORA)
            _check_apart(earlier, other)
        ours, theirs = (one.result.settings.get("filters") for one in (first, other))
        for problem in differences(ours, theirs, "data", (str(first.folder), str(other.folder))).values():
            log.warning("The filters differ: %s.", problem)
    if others:
        inputs, result = [corpus.result.inputs for corpus in corpora], first.result
        result.settings["mixture"], result.config = _joint_mixture(corpora), None
        result.inputs = _joint(inputs) if all("corpus" in one for one in inputs) else {}
    for number, other in enumerate(others, 1):
        first.absorb(other.result, number)
    return replace(first.result, part=None, command="merge")
