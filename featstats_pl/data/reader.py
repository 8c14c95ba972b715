"""The one way in which an item is read, filtered and judged, for the pass and for training alike."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from featstats_pl.audio.stream import Audio
from featstats_pl.audio.waveform import waveform_blocks
from featstats_pl.base.arrays import Float32
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import BadItem, ConfigError, FeatstatsError, NothingToCount, Unreadable
from featstats_pl.base.streams import joined
from featstats_pl.config.frontend import resampler_for
from featstats_pl.data.content import Content, DigestCache
from featstats_pl.data.exclusion import Exclusion
from featstats_pl.data.stalls import watching
from featstats_pl.data.task import Task
from featstats_pl.frontends.base import UNNAMED, Chunk, Features, FrontEnd
from featstats_pl.frontends.centroids import Centroids
from featstats_pl.io.text import printable
from featstats_pl.sources.shard import Item, NeededLabels, Shard, Signal
from featstats_pl.stats.guards import exclusion_match
from featstats_pl.stats.utterance import Skip, Utterance

TOO_SHORT = "too short for one frame"


class End(NamedTuple):
    """Follows a task's last utterance. If the shard was lost, nothing of it may count."""

    lost: Skip | None
    reading_seconds: float
    decoding_seconds: float
    content: str | None  # its digest, where the reader takes one


Augmenter = Callable[[Float32, Utterance], Float32]


@dataclass
class _Clock:
    reading: float = 0.0


@dataclass(frozen=True)
class Reader:
    frontend: FrontEnd | None  # None for stored features
    filters: dict[str, float]
    skip_bad: bool
    wanted: NeededLabels
    excluded: Exclusion = field(default_factory=Exclusion)
    read_timeout: float | None = None  # seconds
    cache: DigestCache | None = None  # with one, each task's content is digested as it is read
    by_sources_filters: bool = True
    centroids: Centroids | None = None  # with them, each frame becomes the number of its nearest

    @property
    def axis(self) -> dict[str, Any] | None:
        return self.frontend.axis if self.frontend else None

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.frontend.outputs if self.frontend else (UNNAMED,)

    @property
    def codebook_sizes(self) -> tuple[int, ...]:
        """One for each column, where the frames are known to be codes."""
        if self.centroids:
            return (self.centroids.count,)
        return self.frontend.codebook_sizes if self.frontend else ()

    def items(self, task: Task) -> Iterator[Item]:
        """Unfiltered and unopened. Raises `BadItem` if the shard itself is broken."""
        positions = None if task.positions is None else task.positions.tolist()
        return watching(task.shard.name, self.read_timeout).each(task.shard.items(self.wanted, positions))

    @cached_property
    def settings(self) -> str:
        """A digest of what decides, beside the data, which items are read and how they are labelled."""
        return digest(self.filters, self.excluded.record, self.wanted.field, self.wanted.fields)

    def stamp(self, task: Task) -> str | None:
        """While it stays the same, so does all that this reader finds in the task."""
        of_files = task.shard.stamp(None if task.positions is None else task.positions.tolist())
        return of_files and xxhash.xxh3_128_hexdigest(
            ascii((of_files, task.key, task.shard.name, self.settings)).encode()
        )

    def digest(self, task: Task, stamp: str | None) -> str:
        """As `events` would take it, without decoding."""
        content = Content(stamp, listed=task.shard.count is not None)
        try:
            for item in self.items(task):
                filtered_by = self.judged(item, task.shard)[0]
                content.add(item, filtered_by)
                if not filtered_by:
                    with watching(item.place, self.read_timeout):
                        content.read_through(item)
        except BadItem as error:
            content.lose(error)
        return self._noted(content)

    def _noted(self, content: Content) -> str:
        if self.cache and content.stamp:
            self.cache.add(content.stamp, content.digest)
        return content.digest

    def events(
        self, task: Task, augment: Augmenter | None = None, *, cut: bool = True
    ) -> Iterator[Chunk | Features | Utterance | End]:
        """For each item: its chunks or stored features, then its `Utterance`. At last, `End`."""
        clock, busy, lost = _Clock(), 0.0, None
        started = time.perf_counter()
        content = Content(self.stamp(task), listed=task.shard.count is not None) if self.cache else None
        try:
            for event in self._events(task, augment, cut, clock, content):
                busy += time.perf_counter() - started
                yield event
                started = time.perf_counter()
        except BadItem as error:
            lost = self.lost(error, task.shard)
            if content:
                content.lose(error)
        yield End(lost, clock.reading, max(0.0, busy - clock.reading), self._noted(content) if content else None)

    def features(self, task: Task, augment: Augmenter | None = None) -> Iterator[Features | Utterance | End]:
        """The same with the front end run on each chunk, on the CPU."""
        problem = None
        for event in self.events(task, augment):
            if isinstance(event, Chunk):
                assert self.frontend is not None
                try:
                    if problem is None:
                        yield self._labelled(self.frontend.features(event))
                except BadItem as error:
                    problem = error
                continue
            if isinstance(event, Utterance) and problem:
                self.reject(event, problem)
                problem = None
            yield event

    def _labelled(self, features: Features) -> Features:
        if self.centroids is None:
            return features
        return {name: self.centroids.ids_of(frames) for name, frames in features.items()}

    def _events(
        self, task: Task, augment: Augmenter | None, cut: bool, clock: _Clock, content: Content | None
    ) -> Iterator[Chunk | Features | Utterance]:
        asked = time.perf_counter()
        for item in self.items(task):
            clock.reading += time.perf_counter() - asked
            name, place, group = printable(item.id), printable(item.place), item.group and printable(item.group)
            labels = item.text, item.text_length is not None, group, item.fields, item.samples
            utterance = Utterance(item.position, name, place, item.progress, *labels)
            utterance.filtered_by, utterance.exclusion = self.judged(item, task.shard)
            if content:
                content.add(item, utterance.filtered_by)
            try:
                if not utterance.filtered_by:
                    started = time.perf_counter()
                    with watching(place, self.read_timeout):
                        signal = content.open(item) if content else item.open()
                    clock.reading += time.perf_counter() - started
                    chunks = self._chunks(item, signal, task.shard, utterance, augment, cut)
                    yield from watching(place, self.read_timeout).each(chunks)
            except BadItem as error:
                if content:
                    content.failed(error)
                if isinstance(error, NothingToCount):
                    utterance.planned_length = item.duration
                self.reject(utterance, error)
            yield utterance
            asked = time.perf_counter()

    def _chunks(
        self, item: Item, signal: Signal, shard: Shard, utterance: Utterance, augment: Augmenter | None, cut: bool
    ) -> Iterator[Chunk | Features]:
        seconds = known_length(item, signal)
        if not isinstance(signal, Audio):
            frames = 0
            for block in signal:
                frames += len(block)
                yield self._labelled({UNNAMED: block})
            utterance.seconds = seconds or 0.0
            utterance.planned_length = frames if seconds is None else seconds
            return

        assert self.frontend is not None
        utterance.planned_length = seconds
        utterance.filtered_by = self.filtered_by(item, shard, seconds)
        if utterance.filtered_by:
            return
        options, facts = self.frontend.options, utterance.facts
        resampler = resampler_for(options.resampler, shard.source_type)
        blocks = waveform_blocks(
            signal,
            facts,
            sample_rate=options.sample_rate,
            channel=options.channel,
            resampler=resampler,
            channels=options.channel_count,
        )
        augmented = [augment(joined(blocks), utterance)] if augment else blocks
        yield from self.frontend.chunks(augmented) if cut else map(Chunk, augmented)
        utterance.seconds = facts.samples / facts.sample_rate
        if seconds is None:
            utterance.planned_length = utterance.seconds
            utterance.filtered_by = self.filtered_by(item, shard, utterance.seconds)

    def filters_of(self, shard: Shard) -> Mapping[str, float]:
        return {**self.filters, **shard.filters} if shard.filters and self.by_sources_filters else self.filters

    def filters_by_duration(self, shard: Shard) -> bool:
        filters = self.filters_of(shard)
        return "min_duration" in filters or filters.get("max_duration", np.inf) < np.inf

    def can_filter(self, shard: Shard) -> bool:
        return bool(self.filters_of(shard) or self.excluded)

    def unfiltered(self) -> "Reader":
        return replace(self, filters={}, excluded=Exclusion(), by_sources_filters=False)

    def judged(self, item: Item, shard: Shard) -> tuple[str | None, str | None]:
        """Before it is opened: (the key of the filter that drops it, its `exclusion_match` if that is `exclude`)."""
        filtered_by = self.filtered_by(item, shard, item.duration)
        if self.excluded and (naming := self.excluded.line_naming(item, shard)):
            # A manifest may repeat an utterance, so its line is no part of the place.
            place = "" if filtered_by else printable(item.place).partition(f" ({shard.name}:")[0]
            return "exclude", exclusion_match(naming.line, shard.name, naming.number, place)
        return filtered_by, None

    def filtered_by(self, item: Item, shard: Shard, seconds: float | None) -> str | None:
        """The key of the filter that drops the item. `seconds` is None while its duration is not known."""
        filters = self.filters_of(shard)
        if item.text_length is not None and item.text_length >= filters.get("max_transcript_len", np.inf):
            return "max_transcript_len"
        if seconds is None:
            if self.frontend is None and item.audio_digest is None and self.filters_by_duration(shard):
                raise ConfigError(f"{item.place} has no duration, so data.min_duration and max_duration cannot apply.")
            return None
        if seconds <= filters.get("min_duration", -1):
            return "min_duration"
        return "max_duration" if seconds > filters.get("max_duration", np.inf) else None

    def reject(self, utterance: Utterance, error: BadItem) -> None:
        """Skip it, or raise if bad items are not to be skipped. One that is already dropped stays as it is."""
        if not utterance.skip and not utterance.filtered_by:
            utterance.skip = self.skip_or_raise(error, utterance.id, utterance.place)

    def lost(self, error: BadItem, shard: Shard) -> Skip:
        return self.skip_or_raise(error, shard.name, shard.name)._replace(whole_shard=True, source=shard.source)

    def skip_or_raise(self, error: BadItem, name: str, place: str) -> Skip:
        reason = printable(str(error))
        if isinstance(error, NothingToCount):
            return Skip(name, place, reason, "empty")
        if isinstance(error, Unreadable) and error.missing_path and name != place and not os.path.isabs(name):
            reason += " (if its path is relative, the source's root says where that starts)"
        if not self.skip_bad:
            what = place if name in place else f"{name} in {place}"
            raise FeatstatsError(f"{what}: {reason}. Mend or remove such items, or set data.on_error: skip.") from None
        if isinstance(error, Unreadable):
            missing = error.missing_path and printable(error.missing_path)
            return Skip(name, place, reason, "unreadable", missing_path=missing)
        return Skip(name, place, reason, "damaged")


def known_length(item: Item, signal: Signal) -> float | None:
    """The seconds that training plans its batches and its mixture with. None where only reading all of it tells."""
    if item.duration is not None or not isinstance(signal, Audio) or signal.length is None:
        return item.duration
    return signal.length / signal.sample_rate
