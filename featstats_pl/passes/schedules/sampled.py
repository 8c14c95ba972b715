"""The schedule for `stats.tolerance`: read a random sample, in rounds, until the answer is known well enough."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Int64
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.data.task import Task
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.inputs import inputs_record
from featstats_pl.passes.resume.row_store import RowStore
from featstats_pl.passes.schedules.base import Round, Schedule
from featstats_pl.sources.shard import Shard
from featstats_pl.stats.marks import Marks
from featstats_pl.stats.mixture import times_seen_in
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.sampling import FIRST_ARCHIVES, FIRST_CLIPS, Estimate, Sampler, Stratum, UnevenUnit
from featstats_pl.stats.tally import Tally, check_widths

CHECK_CONFIDENCE = 0.999


class _StratumUnits:
    """A stratum's units, numbered through its shards."""

    def __init__(self, shards: list[Shard]) -> None:
        self.shards = shards
        self._ends = np.cumsum([1 if (starts := shard.cluster_starts()) is None else len(starts) for shard in shards])
        self.stratum = Stratum(int(self._ends[-1]), FIRST_ARCHIVES if shards[0].count is None else FIRST_CLIPS)

    def tasks(self, numbers: Int64) -> Iterator[Task]:
        for number in np.sort(numbers).tolist():
            index = int(self._ends.searchsorted(number, "right"))
            shard = self.shards[index]
            if (starts := shard.cluster_starts()) is None:
                yield Task(shard)
            else:
                own = number - (self._ends[index] - len(starts))
                yield Task(shard, np.arange(starts[own], starts[own + 1] if own + 1 < len(starts) else shard.count))


def _strata(shards: list[Shard], mixed: bool) -> list[_StratumUnits]:
    """A stratum for each source. Unless weighed, small ones of a kind share one, or all would be read whole."""
    by_source: dict[tuple[str, bool], list[Shard]] = defaultdict(list)
    pooled: dict[object, list[Shard]] = defaultdict(list)
    for shard in shards:
        by_source[shard.source, shard.count is None].append(shard)
    for key, members in by_source.items():
        stratum = _StratumUnits(members).stratum
        pooled[key if mixed or stratum.size > stratum.first_round else key[1:]] += members
    return [_StratumUnits(members) for members in pooled.values()]


class DrawnUnit(NamedTuple):
    """What one drawn clip, recording or archive gave."""

    counts: Tally
    moments: dict[str, Moments]  # by output

    @classmethod
    def of(cls, tally: Tally) -> "DrawnUnit":
        moments = {name: one.moments.without_sums() for name, one in tally.by_output.items() if one.moments}
        return cls(replace(tally, statistics={}, outputs={}, skips=[], marks=Marks()), moments)


class Estimator:
    """A `Sampler` over all outputs at once: their bins stand side by side, each with its own count of frames."""

    def __init__(self, sampler: Sampler, outputs: tuple[str, ...]) -> None:
        self.sampler, self._outputs = sampler, outputs
        self._widths: dict[str, tuple[int, str]] = {}

    def record(self, units: dict[Stratum, list[DrawnUnit]]) -> None:
        for unit in (unit for found in units.values() for unit in found):
            for name, moments in unit.moments.items():
                found = moments.width, unit.counts.example_place
                check_widths(self._widths.setdefault(name, found), found)
        if units and (unseen := set(self._outputs) - set(self._widths)):
            raise FeatstatsError(f"The sample holds no frame of the output {min(unseen)}. Read all of the data.")
        for stratum, of_stratum in units.items():
            self.sampler.record(stratum, [self._side_by_side(unit) for unit in of_stratum])

    def _side_by_side(self, unit: DrawnUnit) -> UnevenUnit:
        parts = []
        for name in self._outputs:
            one, zeros = unit.moments.get(name), np.zeros(self._widths[name][0])
            parts.append((zeros + one.count, one.mean, one.m2) if one else (zeros, zeros, zeros))
        return UnevenUnit(*map(np.concatenate, zip(*parts, strict=True)))

    def estimates(self) -> dict[str, Estimate]:
        """By output. Empty while too little is known."""
        if (whole := self.sampler.estimate()) is None:
            return {}
        ends = np.cumsum([self._widths[name][0] for name in self._outputs])[:-1]
        parts = zip(*(np.split(values, ends) for values in vars(whole).values()), strict=True)
        return {name: Estimate(*part) for name, part in zip(self._outputs, parts, strict=True)}


class UntilPrecise(Schedule):
    """For a check it stops at the first estimate, and draws another sample than the result's."""

    slack = 0.0  # a random sample needs none beyond its error

    def __post_init__(self) -> None:
        super().__post_init__()
        config = self.job.config
        self._for_result = self.job.purpose == "result"
        self._mixture = self.prepared.mixture
        self._strata = _strata(self.prepared.plan.shards, self._mixture is not None)
        self._stratum_of = {shard: units.stratum for units in self._strata for shard in units.shards}
        self._sources: dict[str, Tally] = defaultdict(Tally)  # every rank's counts so far
        strata = [units.stratum for units in self._strata]
        if self._for_result:
            self.sampler = Sampler(
                strata, tolerance=config.stats.tolerance or 0, seed=config.data.seed, confidence=0.95
            )
        else:
            self.sampler = Sampler(strata, tolerance=0, seed=config.data.seed + 1, confidence=CHECK_CONFIDENCE)
        self.estimator = Estimator(self.sampler, self.prepared.reader.outputs)
        self._tasks: list[Task] = []  # of all rounds and ranks
        self.rows = RowStore(self.job.folder, None) if self._for_result else None

    def rounds(self) -> Iterator[Round]:
        """The ranks exchange their units' sums once in each round."""
        count = 0
        while (self._for_result or not self.estimator.estimates()) and (drawn := self.sampler.draw()) is not None:
            tasks = [task for units, numbers in zip(self._strata, drawn, strict=True) for task in units.tasks(numbers)]
            self._numbers, self._found = {task: number for number, task in enumerate(tasks)}, dict[int, DrawnUnit]()
            yield Round(f"Sampling, round {(count := count + 1)}", tasks)
            found = {number: unit for units in self.ranks.all_gather(self._found) for number, unit in units.items()}
            by_stratum = defaultdict(list)
            self._tasks += tasks
            for number, unit in sorted(found.items()):
                if unit.counts.frames:
                    by_stratum[self._stratum_of[tasks[number].shard]].append(unit)
                self._sources[tasks[number].shard.source].merge(unit.counts)
            self.estimator.record(by_stratum)
            if self._mixture:
                times = times_seen_in(self._sources, self._mixture, self._stands_for())
                for units in self._strata:
                    units.stratum.weight = (
                        times.get(units.shards[0].source, 0) * units.stratum.drawn / units.stratum.size
                    )

    def _stands_for(self) -> dict[str, float]:
        """How many of a source's utterances each one that was read stands for."""
        return {shard.source: stratum.size / stratum.drawn for shard, stratum in self._stratum_of.items()}

    def finished(self, task: Task, tally: Tally) -> None:
        self._found[self._numbers[task]] = DrawnUnit.of(tally)

    def complete(self, result: StoredResult) -> None:
        sampler = self.sampler
        result.inputs = inputs_record(self.prepared.plan, self._tasks, result.tally.contents)
        self.prepared.check_exclusion(result.tally, all_seen=sampler.exhausted)
        if not sampler.exhausted and (estimates := self.estimator.estimates()):
            errors = {
                name: {"mean_error": one.mean_error.tolist(), "std_error": one.std_error.tolist()}
                for name, one in estimates.items()
            }
            result.sample = {
                "method": "tolerance",
                "drawn": sum(stratum.drawn for stratum in sampler.strata),
                "of": sum(stratum.size for stratum in sampler.strata),
                "tolerance": sampler.tolerance,
                "confidence": sampler.confidence,
                "stands_for": self._stands_for(),  # sources are sampled at different rates, and so are weighed
                **(errors.get("") or {"outputs": errors}),
            }
