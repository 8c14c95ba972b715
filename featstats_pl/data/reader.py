"""Reading a shard: filter, decode, resample, augment if asked, and cut for the front end."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from featstats_pl.arrays import Array, Float32, Int64
from featstats_pl.audio.stream import Audio
from featstats_pl.audio.waveform import Heard, waveform_blocks
from featstats_pl.digests import digest
from featstats_pl.errors import BadItem, ConfigError, FeatstatsError, NothingToCount, Unreadable
from featstats_pl.frontends.base import FrontEnd
from featstats_pl.redact import redact
from featstats_pl.sources.shard import Item, Shard, Wanted
from featstats_pl.stats.tally import Skip
from featstats_pl.streams import joined
from featstats_pl.text import printable

TOO_SHORT = "too short for one frame"


@dataclass(frozen=True, eq=False)
class Task:
    """A shard, or some of its items."""

    shard: Shard
    positions: Int64 | None = None

    @property
    def key(self) -> str:
        return self.shard.key if self.positions is None else f"{self.shard.key}.{digest(self.positions.tolist())}"

    @property
    def count(self) -> int | None:
        return self.shard.count if self.positions is None else len(self.positions)

    @property
    def weight(self) -> float:
        return self.shard.weight * ((self.count or 0) / self.shard.count if self.shard.count else 1)


@dataclass(slots=True)
class Utterance:
    """Follows an item's chunks, and says what became of it. If it was dropped, its chunks must not count."""

    position: int
    id: str
    place: str
    progress: float
    text: str | None
    has_text: bool
    group: str | None
    listed_samples: int | None
    seconds: float = 0.0
    heard: Heard = field(default_factory=Heard)
    filtered_by: str | None = None
    skip: Skip | None = None


class End(NamedTuple):
    """Follows a task's last utterance. If the shard was lost, nothing of it may count."""

    lost: Skip | None
    reading_seconds: float
    decoding_seconds: float


Event = Array | Utterance | End
Augmenter = Callable[[Float32], Float32]


class _Filtered(Exception):
    pass


@dataclass
class _Clock:
    reading: float = 0.0


@dataclass(frozen=True)
class Reader:
    frontend: FrontEnd | None  # None for stored features
    filters: dict[str, float]
    skip_bad: bool
    wanted: Wanted

    @property
    def axis(self) -> dict[str, Any] | None:
        return self.frontend.axis if self.frontend else None

    def events(self, task: Task, augment: Augmenter | None = None) -> Iterator[Event]:
        """For each item: its chunks, then its `Utterance`. At last, `End`."""
        clock, busy, lost = _Clock(), 0.0, None
        started = time.perf_counter()
        try:
            for event in self._events(task, augment, clock):
                busy += time.perf_counter() - started
                yield event
                started = time.perf_counter()
        except BadItem as error:
            lost = self._lost(error, task.shard)
        yield End(lost, clock.reading, max(0.0, busy - clock.reading))

    def _events(self, task: Task, augment: Augmenter | None, clock: _Clock) -> Iterator[Event]:
        asked = time.perf_counter()
        for item in task.shard.items(self.wanted, None if task.positions is None else task.positions.tolist()):
            clock.reading += time.perf_counter() - asked
            name, place, group = printable(item.id), printable(item.place), item.group and printable(item.group)
            has_text = item.text_length is not None
            utterance = Utterance(item.position, name, place, item.progress, item.text, has_text, group, item.samples)
            try:
                yield from self._chunks(item, utterance, augment, clock)
            except _Filtered as filtered:
                utterance.filtered_by = str(filtered)
            except BadItem as error:
                utterance.skip = self.skip_or_raise(error, name, place)
            yield utterance
            asked = time.perf_counter()

    def _chunks(self, item: Item, utterance: Utterance, augment: Augmenter | None, clock: _Clock) -> Iterator[Array]:
        self._filter_by_labels(item)
        started = time.perf_counter()
        signal = item.open()
        clock.reading += time.perf_counter() - started
        if not isinstance(signal, Audio):
            utterance.seconds = item.duration or 0.0
            yield from signal
            return
        assert self.frontend is not None
        if item.duration is None and signal.length is not None:
            self._filter_by_duration(signal.length / signal.sample_rate)
        options, heard = self.frontend.options, utterance.heard
        blocks = waveform_blocks(
            signal, heard, sample_rate=options.sample_rate, channel=options.channel, resampler=options.resampler
        )
        yield from self.frontend.cut([augment(joined(blocks))] if augment else blocks)
        utterance.seconds = heard.samples / heard.sample_rate
        if item.duration is None:
            self._filter_by_duration(utterance.seconds)

    def _filter_by_labels(self, item: Item) -> None:
        if item.text_length is not None and item.text_length >= self.filters.get("max_transcript_len", np.inf):
            raise _Filtered("max_transcript_len")
        if item.duration is not None:
            self._filter_by_duration(item.duration)
        elif self.frontend is None and self._needs_duration:
            raise ConfigError(f"{item.place} has no duration, so data.min_duration and max_duration cannot apply.")

    def _filter_by_duration(self, seconds: float) -> None:
        if seconds <= self.filters.get("min_duration", -1):
            raise _Filtered("min_duration")
        if seconds > self.filters.get("max_duration", np.inf):
            raise _Filtered("max_duration")

    @property
    def _needs_duration(self) -> bool:
        return "min_duration" in self.filters or "max_duration" in self.filters

    def skip_or_raise(self, error: BadItem, name: str, place: str) -> Skip:
        reason = printable(redact(str(error)))
        if isinstance(error, NothingToCount):
            return Skip(name, place, reason, "empty")
        if isinstance(error, Unreadable) and error.missing_path and name != place and not os.path.isabs(name):
            reason += " (if its path is relative, the source's root says where that starts)"
        if not self.skip_bad:
            what = place if name in place else f"{name} in {place}"
            raise FeatstatsError(f"{what}: {reason}. To leave such items out, set data.on_error: skip.") from None
        if isinstance(error, Unreadable):
            return Skip(
                name, place, reason, "unreadable", missing_path=error.missing_path and printable(error.missing_path)
            )
        return Skip(name, place, reason, "damaged")

    def _lost(self, error: BadItem, shard: Shard) -> Skip:
        return self.skip_or_raise(error, shard.name, shard.name)._replace(whole_shard=True)

    def survey(self, shard: Shard) -> Array | Skip:
        """For each item, whether the filters keep it. Decodes only where no header gives a length."""
        if not self.filters and shard.count is not None:
            return np.ones(shard.count, bool)
        try:
            kept = {item.position: self._is_kept(item) for item in shard.items(self.wanted)}
        except BadItem as error:
            return self._lost(error, shard)
        return np.array([kept[position] for position in range(len(kept))], bool)

    def _is_kept(self, item: Item) -> bool:
        try:
            self._filter_by_labels(item)
            if item.duration is None and self._needs_duration and isinstance(audio := item.open(), Audio):
                length = sum(map(len, audio.blocks())) if audio.length is None else audio.length
                self._filter_by_duration(length / audio.sample_rate)
        except _Filtered:
            return False
        except BadItem:
            pass  # reading it will name it
        return True
