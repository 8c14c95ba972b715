"""Reading the planned batches, in a worker. A batch depends on its step alone, and not on who reads it."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from featstats_pl.base.arrays import Float32, Int64
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.data.batch import Batch, collate
from featstats_pl.data.reader import Reader
from featstats_pl.data.task import Task
from featstats_pl.data.training.augment import Augmentation
from featstats_pl.data.training.corpus import Corpus
from featstats_pl.data.training.epochs import Planned
from featstats_pl.data.training.examples import Example, examples
from featstats_pl.data.training.tokenizer import Tokenizer
from featstats_pl.data.workers import NumberedTasks
from featstats_pl.stats.utterance import Skip, Utterance

Outcome = Example | Skip | None  # None: a filter dropped it after all, since its file has changed
Outcomes = Generator[tuple[int, Outcome], None, None]  # with the numbers of their draws


class PlannedBatch(NamedTuple):
    batch: Batch | None  # None if all of it was skipped
    skips: list[Skip]

    def pin_memory(self) -> "PlannedBatch":
        return self._replace(batch=self.batch and self.batch.pin_memory())


@dataclass(frozen=True)
class BatchReader:
    """The last stage of training's data set: one rank's steps from `first_step` on. Workers take them in turn."""

    corpus: Corpus
    planned: Planned
    rank: int
    first_step: int
    seed: tuple[int, int]  # the config's, and the epoch
    augmentations: Mapping[str, Augmentation]  # by source
    tokenizer: Tokenizer | None
    waveforms: bool
    every_step: bool  # whether an utterance is repeated where skips would leave a step without any

    def read(self, reader: Reader, draws: Int64) -> Outcomes:
        """Each of these draws of one visit, once."""
        items = self.planned.draws.item[draws]
        positions = self.corpus.position_of[items]
        waiting = dict(zip(positions.tolist(), draws.tolist(), strict=True))
        task = Task(self.corpus.shards[self.corpus.shard_of[items[0]]], positions)
        augmentation = self.augmentations.get(task.shard.source)

        def augment(samples: Float32, utterance: Utterance) -> Float32:
            assert augmentation
            draw = waiting[utterance.position]
            return augmentation(samples, [*self.seed, draw], int(self.planned.draws.speed[draw]))

        lost = None
        for position, found in examples(reader, task, augment if augmentation else None, waveforms=self.waveforms):
            if isinstance(found, Skip):
                found = found._replace(source=task.shard.source)
            if position is None:
                lost = found
            else:
                yield waiting.pop(position), found
        yield from ((draw, lost) for draw in waiting.values())

    def _stand_in(self, reader: Reader, step: int) -> Example:
        generator, lost = np.random.default_rng([*self.seed, self.rank, step, 1]), set()
        for draw in generator.permutation(len(self.planned.draws)):
            if (shard := self.corpus.shard_of[self.planned.draws.item[draw]]) not in lost:
                if isinstance(found := next(self.read(reader, np.array([draw])))[1], Example):
                    return found
                if found and found.whole_shard:
                    lost.add(shard)
        raise FeatstatsError("No data is left: every utterance was skipped.")

    def __call__(self, reader: Reader, _: NumberedTasks) -> Iterator[PlannedBatch]:
        info, batches = get_worker_info(), self.planned.packed.batches[self.rank]
        steps = range(self.first_step + (info.id if info else 0), len(batches), info.num_workers if info else 1)
        visits = _OpenVisits(self, reader, [batches[step] for step in steps])
        for step in steps:
            outcomes = [visits.take(draw) for draw in batches[step].tolist()]
            kept = [one for one in outcomes if isinstance(one, Example)]
            repeated = self.every_step and not kept
            if repeated:
                kept = [self._stand_in(reader, step)]
            batch = collate(kept, reader.wanted.fields, self.tokenizer, repeated=repeated) if kept else None
            yield PlannedBatch(batch, [one for one in outcomes if isinstance(one, Skip)])
            if self.corpus.streamed:
                visits.read_ahead(len(outcomes))


class _OpenVisits:
    """Reads each visit once, for these batches only, and holds what comes before its turn."""

    def __init__(self, serving: BatchReader, reader: Reader, batches: list[Int64]) -> None:
        self._serving, self._reader, self._visit_of = serving, reader, serving.planned.draws.visit
        self._unread = np.zeros(len(self._visit_of), bool)
        self._unread[np.concatenate([np.empty(0, np.int64), *batches])] = True
        mine, order = np.flatnonzero(self._unread), serving.planned.packed.reading_order
        self._by_visit = mine[np.argsort(self._visit_of[mine], kind="stable")]
        self._visit_starts = np.append(0, np.bincount(self._visit_of[mine]).cumsum())  # in `_by_visit`
        self._upcoming = (int(draw) for draw in order[self._unread[order]] if self._unread[draw])
        self._open: dict[int, tuple[Outcomes, int]] = {}  # with how many are still to come
        self._held: dict[int, Outcome] = {}

    def _read_to(self, draw: int) -> None:
        visit = int(self._visit_of[draw])
        while self._unread[draw]:
            if visit not in self._open:
                draws = self._by_visit[self._visit_starts[visit] : self._visit_starts[visit + 1]]
                self._open[visit] = self._serving.read(self._reader, draws), len(draws)
            outcomes, left = self._open.pop(visit)
            found, self._held[found] = next(outcomes)
            self._unread[found] = False
            if left > 1:
                self._open[visit] = outcomes, left - 1
            else:
                outcomes.close()  # the rest of an archive is for others

    def take(self, draw: int) -> Outcome:
        self._read_to(draw)
        return self._held.pop(draw)

    def read_ahead(self, count: int) -> None:
        """Fills the next pool as this one empties, or its first batch would wait for all of it."""
        for draw in islice(self._upcoming, count):
            self._read_to(draw)
