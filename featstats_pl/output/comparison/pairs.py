"""Pairing two results' outputs, and saying how far apart they lie, and why."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from featstats_pl.base.differences import Names
from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.output.comparison.causes import data_differences
from featstats_pl.output.comparison.shift import Shift, TokenShift
from featstats_pl.output.identity import frontend_differences
from featstats_pl.output.reference import FOREIGN
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.tokens import TokenCounts


@dataclass(frozen=True)
class Pair:
    """One output held against the other result's."""

    other: StoredResult
    other_name: str
    shift: Shift | TokenShift
    frontend_changes: list[str]

    def in_words(self) -> str:
        said = [f"Against {self.other_name}:", *self.shift.sentences()]
        if self.frontend_changes:
            changes = "; ".join(self.frontend_changes[:3])
            said.append(f"The front ends differ ({changes}), so the old statistics do not apply.")
        elif isinstance(self.shift, Shift):
            said.append(self.shift.advice)
        return " ".join(said)


def _paired(first: StoredResult, second: StoredResult, names: Names) -> dict[str, tuple[StoredResult, StoredResult]]:
    """By the first's named outputs. One that the other lacks is an error, unless the other is one output's folder."""
    ours, theirs = (one.outputs or {one.output or "": one} for one in (first, second))
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))  # whatever their names
    wanted = list(ours if second.outputs else theirs)
    if not all(name in ours and name in theirs for name in wanted):
        held = [first_few(filter(None, one), 20) or "none" for one in (ours, theirs)]
        raise FeatstatsError(
            f"The named outputs do not match: {names[0]} has {held[0]}, but {names[1]} has {held[1]}. "
            "Give the folder of one output, as in DIR/NAME."
        )
    return {name if first.outputs else "": (ours[name], theirs[name]) for name in wanted}


def _tokens(result: StoredResult) -> Counter[int]:
    return (result.tally.get(TokenCounts) or TokenCounts()).counts


def _holding(result: StoredResult) -> str:
    return f"{len(result.mean)} bins" if result.tally.moments else "token counts" if _tokens(result) else "no frames"


def _shift(ours: StoredResult, theirs: StoredResult, names: Names, causes: list[str]) -> Shift | TokenShift:
    if _tokens(ours) and _tokens(theirs):
        return TokenShift.between(_tokens(ours), _tokens(theirs))
    if not ours.tally.moments or _holding(ours) != _holding(theirs):
        why = f" The front ends differ: {'; '.join(causes)}." if causes else ""
        raise FeatstatsError(
            f"Cannot compare {_holding(ours)} in {names[0]} with {_holding(theirs)} in {names[1]}.{why}"
        )
    shift = Shift.between(ours, theirs)
    if not shift.is_finite:
        raise FeatstatsError(f"Cannot compare {names[0]} with {names[1]}: their distance is no finite number.")
    return shift


@dataclass(frozen=True)
class Comparison:
    pairs: dict[str, Pair]  # by the first's named outputs, or under an empty name
    differences: list[str]  # between the two runs
    unrecorded: list[str]  # the sides that are another toolkit's files, so that nothing is known of their runs

    @classmethod
    def of(cls, first: StoredResult, second: StoredResult, names: Names) -> "Comparison":
        unrecorded = [name for name, one in zip(names, (first, second), strict=True) if one.command == FOREIGN]
        changes = [] if unrecorded else frontend_differences(first, second, names)
        pairs = {
            output: Pair(theirs, names[1], _shift(ours, theirs, names, changes), changes)
            for output, (ours, theirs) in _paired(first, second, names).items()
        }
        return cls(pairs, [] if unrecorded else changes + data_differences(first, second, names), unrecorded)

    def record(self) -> dict[str, Any]:
        records = {output: pair.shift.record() for output, pair in self.pairs.items()}
        about_the_runs = {"differences": None if self.unrecorded else self.differences}
        if "" in records:
            return records[""] | about_the_runs
        worst = {
            key: max(record[key] for record in records.values())
            for key in ("max_shift", "max_spread_shift", "token_distance")
            if all(key in record for record in records.values())
        }
        return worst | {"outputs": records} | about_the_runs

    def lines(self) -> list[str]:
        lines = []
        for output, pair in self.pairs.items():
            lines += [f"{output}: " * bool(output) + sentence for sentence in pair.shift.sentences()]
        if self.unrecorded:
            return [*lines, f"Nothing is recorded of the run behind {' or '.join(self.unrecorded)}."]
        if not self.differences:
            return [*lines, "The two runs record the same front end, sources and filters."]
        return [*lines, "The two runs differ:", *(f"  - {difference}" for difference in self.differences)]
