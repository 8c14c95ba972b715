"""The schedule for a fresh sample of the user's own loader, with its sampling error."""

from collections.abc import Iterator
from dataclasses import replace

from featstats_pl.data.task import Task
from featstats_pl.passes.schedules.base import Round, Schedule
from featstats_pl.passes.schedules.own_loader import shard_of_loader
from featstats_pl.passes.schedules.sampled import CHECK_CONFIDENCE, DrawnUnit, Estimator
from featstats_pl.stats.sampling import Sampler, Stratum
from featstats_pl.stats.tally import Tally

_UNSHUFFLED_SLACK = 0.5  # deviations: an iterable loader's first items are no random sample
_ITEMS = 512
_UNITS = 64


class LoaderSample(Schedule):
    def rounds(self) -> Iterator[Round]:
        shard = shard_of_loader(self, _ITEMS)
        found = list(shard.found)
        tasks = [Task(replace(shard, found=iter(found[n::_UNITS]))) for n in range(min(len(found), _UNITS))]
        self._units = list[DrawnUnit]()
        yield Round("Sampling", tasks, shared=False)

        of_ranks = self.ranks.all_gather((len(found), len(tasks), self._units, shard.cut_short))
        items, task_counts, units_of_ranks, cut_short = zip(*of_ranks, strict=True)
        units = [unit for of_rank in units_of_ranks for unit in of_rank]
        whole = sum(items) < _ITEMS and not any(cut_short)
        drawn = sum(task_counts)
        stratum = Stratum(drawn if whole else 1000 * drawn, drawn)
        sampler = Sampler([stratum], tolerance=0, seed=0, confidence=CHECK_CONFIDENCE)
        sampler.draw()
        self.estimator = Estimator(sampler, self.prepared.reader.outputs)
        self.estimator.record({stratum: units} if units else {})
        self.slack = 0.0 if whole or shard.indices is not None else _UNSHUFFLED_SLACK

    def finished(self, task: Task, tally: Tally) -> None:
        if tally.frames:
            self._units.append(DrawnUnit.of(tally))
