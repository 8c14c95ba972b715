"""Finding out, without decoding, which items of each shard the filters keep, and how long they are."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from featstats_pl.audio.stream import Audio
from featstats_pl.base.arrays import Array, Float32
from featstats_pl.base.errors import BadItem, NothingToCount, Unreadable
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.data.reader import Reader, known_length
from featstats_pl.data.stalls import watching
from featstats_pl.data.task import Task
from featstats_pl.data.workers import NumberedTasks, SharedTasks, SpeechDataset, run_in_workers
from featstats_pl.io.text import printable
from featstats_pl.sources.shard import Item, Shard
from featstats_pl.stats.utterance import Skip

KEPT, FILTERED, EMPTY, DAMAGED, UNREADABLE = range(5)  # what the survey found of an item
LISTING_ALONE = "listing"  # as a stamp: no file was opened, so the shard's key says it all


class ShardIndex(NamedTuple):
    states: Array  # uint8 [items]
    lengths: Float32  # [items], in seconds. NaN where it was not found
    in_frames: bool = False  # stored features without a duration: their lengths count frames
    fields: tuple[str, ...] = ()  # the wanted fields that some item has
    excluded: tuple[str, ...] = ()  # an `exclusion_match` for each item that `data.exclude` dropped
    problem: str | None = None  # of one damaged or unreadable item
    stamp: str | None = None  # it holds while `Reader.stamp` gives this; or it is LISTING_ALONE


class Survey(NamedTuple):
    indexes: dict[Shard, ShardIndex]  # for each whole shard, in order
    lost: list[Skip]

    @property
    def exclusion_matches(self) -> list[str]:
        return [match for index in self.indexes.values() for match in index.excluded]

    @property
    def kept(self) -> dict[Shard, Array]:
        """A mask over each shard's items. A bad item is kept: reading it will name it."""
        return {shard: index.states != FILTERED for shard, index in self.indexes.items()}


@dataclass(frozen=True)
class SurveyNeeds:
    """What to find out beyond what the filters need."""

    lengths: bool = False  # from the header, where the manifest gives none
    health: bool = False  # whether each item can be opened at all
    known: Mapping[str, ShardIndex] = field(default_factory=dict)  # earlier answers, by the shards' keys

    def need_items(self, reader: Reader, shard: Shard) -> bool:
        if shard.key in self.known and self.known[shard.key].stamp == LISTING_ALONE:
            return False
        if self.health or reader.can_filter(shard) or shard.count is None:
            return True
        return self.lengths and bool(np.isnan(shard.durations()).any())

    def __call__(self, reader: Reader, tasks: NumberedTasks) -> Iterator[tuple[str, ShardIndex | Skip]]:
        for _, task in tasks:
            try:
                yield task.shard.key, self._index(task.shard, reader)
            except BadItem as error:
                yield task.shard.key, reader.lost(error, task.shard)

    def _index(self, shard: Shard, reader: Reader) -> ShardIndex:
        known = self.known.get(shard.key)
        if not self.need_items(reader, shard):
            return known or ShardIndex(np.full(shard.count or 0, KEPT, np.uint8), shard.durations())
        may_open = self.health or shard.count is None or bool(np.isnan(shard.durations()).any())
        stamp = reader.stamp(Task(shard)) if may_open else LISTING_ALONE
        return known if known and stamp and known.stamp == stamp else self._read(shard, reader, stamp)

    def _read(self, shard: Shard, reader: Reader, stamp: str | None) -> ShardIndex:
        rows, fields, excluded, in_frames, problem = [], set[str](), [], False, None
        measuring = self.lengths or reader.filters_by_duration(shard)
        for item in reader.items(Task(shard)):
            length, state = item.duration, KEPT
            dropped_by, exclusion = reader.judged(item, shard)
            if not dropped_by and (self.health or (measuring and length is None)):
                stamp = None if item.lies_outside else stamp
                try:
                    length = _opened_length(item, reader)
                    in_frames |= reader.frontend is None and item.duration is None
                    dropped_by = reader.filtered_by(item, shard, length) if reader.frontend else None
                    state = KEPT if length else EMPTY
                except NothingToCount:
                    state = KEPT if length else EMPTY
                except BadItem as error:
                    state = UNREADABLE if isinstance(error, Unreadable) else DAMAGED
                    if isinstance(error, Unreadable) and not error.missing_path:  # it may work next time
                        stamp = None
                    problem = problem or f"{printable(item.place)}: {printable(str(error))}"
            if exclusion:
                excluded.append(exclusion)
            if item.fields:
                fields.update(item.fields)
            rows.append((item.position, FILTERED if dropped_by else state, math.nan if length is None else length))
        _, states, lengths = np.array(sorted(rows), np.float64).reshape(-1, 3).T
        return ShardIndex(
            states.astype(np.uint8),
            lengths.astype(np.float32),
            in_frames,
            tuple(fields),
            tuple(excluded),
            problem,
            stamp,
        )


def _opened_length(item: Item, reader: Reader) -> float:
    """Seconds, or frames for stored features without a duration. Decodes only where no header gives it."""
    with watching(item.place, reader.read_timeout):
        signal = item.open()
        seconds = known_length(item, signal)
        if not isinstance(signal, Audio):
            frames = sum(map(len, signal))
            return frames if seconds is None else seconds
        return sum(map(len, signal.blocks())) / signal.sample_rate if seconds is None else seconds


def survey(
    reader: Reader,
    shards: list[Shard],
    ranks: Ranks,
    *,
    workers: int,
    start_method: str | None,
    questions: SurveyNeeds | None = None,
) -> Survey:
    """The ranks share the work, and all get it all."""
    questions = questions or SurveyNeeds()
    mine = shards[ranks.rank :: ranks.size]
    tasks = [Task(shard) for shard in mine]
    workers = min(workers, sum(questions.need_items(reader, task.shard) for task in tasks))
    dataset = SpeechDataset(reader, SharedTasks(tasks, start_method), questions)
    new = dict(run_in_workers(dataset, workers, start_method=start_method, in_order=False, pinned=False))
    gathered = ranks.all_gather([new[shard.key] for shard in mine])
    found = {shard: gathered[number % ranks.size][number // ranks.size] for number, shard in enumerate(shards)}
    lost = [one for one in found.values() if isinstance(one, Skip)]
    return Survey({shard: one for shard, one in found.items() if not isinstance(one, Skip)}, lost)
