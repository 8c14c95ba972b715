"""`stats.tolerance`: read a random sample, in rounds, until the answer is known well enough."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from featstats_pl.arrays import Int64
from featstats_pl.data.reader import Task
from featstats_pl.run.engine import Engine
from featstats_pl.run.outcome import Outcome
from featstats_pl.run.reduce import reduce_tally
from featstats_pl.sources.shard import Shard
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.sampling import FIRST_ARCHIVES, FIRST_CLIPS, Sampler, Stratum
from featstats_pl.stats.tally import Tally, check_widths


class _Units:
    """A stratum's units, numbered through its shards."""

    def __init__(self, shards: list[Shard]) -> None:
        self.shards = shards
        self._ends = np.cumsum([1 if (starts := shard.cluster_starts()) is None else len(starts) for shard in shards])
        self.are_archives = shards[0].count is None
        self.stratum = Stratum(int(self._ends[-1]), FIRST_ARCHIVES if self.are_archives else FIRST_CLIPS)

    def tasks(self, numbers: Int64) -> Iterator[Task]:
        for number in np.sort(numbers).tolist():
            index = int(self._ends.searchsorted(number, "right"))
            shard = self.shards[index]
            if (starts := shard.cluster_starts()) is None:
                yield Task(shard)
            else:
                own = number - (self._ends[index] - len(starts))
                yield Task(shard, np.arange(starts[own], starts[own + 1] if own + 1 < len(starts) else shard.count))


def _strata(shards: list[Shard]) -> list[_Units]:
    """A stratum for each source. Small sources of a kind share one, or they would all be read whole."""
    by_source: dict[tuple[str, bool], list[Shard]] = defaultdict(list)
    pooled: dict[object, list[Shard]] = defaultdict(list)
    for shard in shards:
        by_source[shard.source, shard.count is None].append(shard)
    for key, members in by_source.items():
        stratum = _Units(members).stratum
        pooled[key if stratum.size > stratum.first_round else key[1:]] += members
    return [_Units(members) for members in pooled.values()]


class SampledPass:
    def __init__(self, engine: Engine, *, tolerance: float, seed: int, confidence: float = 0.95) -> None:
        self.engine, self.outcome, self.rounds = engine, Outcome(), 0
        self._strata = _strata(engine.pipeline.plan.shards)
        self._stratum_of = {shard: number for number, units in enumerate(self._strata) for shard in units.shards}
        self._first: tuple[int, str] | None = None  # (width, place)
        strata = [units.stratum for units in self._strata]
        self.sampler = Sampler(strata, tolerance=tolerance, seed=seed, confidence=confidence)

    def read_round(self) -> bool:
        """False if there was no need, or nothing left. The ranks exchange their units' sums once in each round."""
        if (drawn := self.sampler.draw()) is None:
            return False
        tasks = [task for units, numbers in zip(self._strata, drawn, strict=True) for task in units.tasks(numbers)]
        numbers = {task: number for number, task in enumerate(tasks)}
        found: list[tuple[int, Moments, str]] = []

        def on_done(task: Task, tally: Tally) -> None:
            self.outcome.collect(task.shard.source, tally)
            if tally.moments:
                found.append((numbers[task], tally.moments, tally.witness))

        self.rounds += 1
        self.engine.run(tasks, on_done, f"Sampling, round {self.rounds}")
        by_stratum = defaultdict(list)
        for number, moments, place in sorted(
            unit for units in self.engine.session.ranks.all_gather(found) for unit in units
        ):
            self._first = self._first or (len(moments.mean), place)
            check_widths(self._first, (len(moments.mean), place))
            by_stratum[self._stratum_of[tasks[number].shard]].append(moments)
        for number, units in by_stratum.items():
            self.sampler.record(self._strata[number].stratum, units)
        return True

    def run(self) -> Outcome:
        while self.read_round():
            pass
        outcome, sampler = self.outcome, self.sampler
        outcome.tally = reduce_tally(outcome.tally, self.engine.session.ranks)
        if not sampler.exhausted and (estimate := sampler.estimate()):
            # Strata are sampled at different rates, so the result is the weighted estimate, not the plain sum.
            frames = outcome.tally.frames
            outcome.tally.moments = Moments(frames, estimate.mean, estimate.var * frames)
            outcome.sample = {
                "method": "tolerance",
                "drawn": sum(stratum.drawn for stratum in sampler.strata),
                "of": sum(stratum.size for stratum in sampler.strata),
                "tolerance": sampler.tolerance,
                "confidence": sampler.confidence,
                "mean_error": estimate.mean_error.tolist(),
                "std_error": estimate.std_error.tolist(),
            }
        return outcome
