"""One task's features to its tally, and to its piece of a dump. Runs in a worker or beside the device alike."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, ConfigError, FeatstatsError, NothingToCount
from featstats_pl.config.schema import Config
from featstats_pl.data.reader import TOO_SHORT, End, Reader
from featstats_pl.data.task import Task
from featstats_pl.data.workers import NumberedTasks
from featstats_pl.frontends.base import UNNAMED
from featstats_pl.kernels.jit import seconds_compiling
from featstats_pl.passes.counting.reports import Counted, Done, Tick, Timing
from featstats_pl.passes.dump.pieces import PieceWriter
from featstats_pl.passes.dump.values import as_dumped
from featstats_pl.stats import marks
from featstats_pl.stats.profile import Profile
from featstats_pl.stats.statistic import Options, Statistic, SummedBatch
from featstats_pl.stats.sums import FrameSums
from featstats_pl.stats.table import STATISTICS
from featstats_pl.stats.tally import Tally, check_widths
from featstats_pl.stats.tokens import CODEBOOK, TokenCounts
from featstats_pl.stats.utterance import Skip, Utterance
from featstats_pl.stats.utterances import CLIPPED_SHARE, Rows, UtteranceRows

LENGTH_SLACK = 160  # samples
_BATCH_UTTERANCES, _BATCH_VALUES = 256, 1 << 27
_TICK_SECONDS = 0.5
_MOST_CODEBOOKS = 256


@dataclass(frozen=True)
class Counting:
    """What a run counts."""

    reader: Reader
    options: Options
    of_sums: list[type[Statistic]]
    of_frames: list[type[Statistic]]
    pieces: Path | None  # the folder for a dump's pieces

    @classmethod
    def of(cls, config: Config, reader: Reader, pieces: Path | None = None) -> "Counting":
        if len(reader.outputs) > 1 and not config.stats.of_values:
            raise ConfigError(f"Tokens are counted in one output, but the front end gives {', '.join(reader.outputs)}.")
        chosen = [kind for kind in STATISTICS if kind.is_chosen(config)]
        of_sums, of_frames = ([kind for kind in chosen if kind.needs_frames == needs] for needs in (False, True))
        return cls(reader, Options(config, reader.axis), of_sums, of_frames, pieces)

    @property
    def needs_frames(self) -> bool:
        return bool(self.of_frames or self.pieces)

    @property
    def subsampled(self) -> bool:
        return Profile in self.of_sums

    @property
    def by_codebook(self) -> bool:
        """Whether each column of the frames is an output of its own."""
        tokens = self.options.config.stats.tokens
        return tokens is not None and tokens.column == "all"

    def for_an_utterance(self, codebook: int) -> list[Statistic]:
        return [self._token_counts(codebook) if kind is TokenCounts else kind() for kind in self.of_frames]

    def _token_counts(self, codebook: int) -> TokenCounts:
        tokens, sizes = self.options.config.stats.tokens, self.reader.codebook_sizes
        assert tokens is not None
        column = codebook if tokens.column == "all" else tokens.column
        known = sizes[column] if column < len(sizes) and not tokens.tokenizer else 0
        return TokenCounts(column, tokens.size or known)

    def in_worker(self, reader: Reader, tasks: NumberedTasks) -> Iterator[Counted]:
        """A data set's last stage. It also runs the front end, so a worker sends back only tallies."""
        for number, task in tasks:
            counter, started, compiling = TaskCounter(self, number, task), time.perf_counter(), seconds_compiling()
            for event in reader.features(task):
                if isinstance(event, End):
                    computing = time.perf_counter() - started - event.reading_seconds - event.decoding_seconds
                    yield Counted(counter.finish(event, computing, seconds_compiling() - compiling))
                    break
                if isinstance(event, Utterance):
                    counter.end_utterance(event)
                else:
                    for name, frames in event.items():
                        counter.add(name, frames, None)
                if tick := counter.tick():
                    yield Counted(tick)


@dataclass
class _OutputCount:
    """One output's share of a task."""

    tally: Tally
    codebook: int = 0
    width: int = 0
    whole: list[tuple[Utterance, FrameSums]] = field(default_factory=list)  # waiting to be added in one batch
    whole_values: int = 0
    # Of the utterance under way, which counts only once it is known to be whole:
    frames: int = 0
    sums: FrameSums = field(default_factory=FrameSums)
    statistics: list[Statistic] = field(default_factory=list)


class TaskCounter:
    def __init__(self, counting: Counting, number: int, task: Task) -> None:
        self.counting, self.reader, self.number, self.task = counting, counting.reader, number, task
        self._tally, self._progress, self._next_tick = Tally(), 0.0, time.monotonic() + _TICK_SECONDS
        self._marked: dict[str, list[str]] = defaultdict(list)
        self._outputs: dict[str, _OutputCount] = {}
        self.problem: BadItem | None = None  # with the utterance under way
        self._frames = 0  # of the same, in all the front end's outputs
        self._by_codebook = counting.by_codebook
        folder = counting.pieces
        self._pieces = {name: PieceWriter(folder / name) for name in self.reader.outputs} if folder else {}
        for name in () if self._by_codebook else self.reader.outputs:
            self._output(name)

    def _output(self, name: str, codebook: int = 0) -> _OutputCount:
        """Stored codes show only as they are read how many codebooks they have."""
        if name not in self._outputs:
            tally = self._tally if name == UNNAMED else self._tally.outputs.setdefault(name, Tally())
            tally.statistics = {kind: kind() for kind in self.counting.of_sums + self.counting.of_frames}
            self._outputs[name] = _OutputCount(tally, codebook)
        return self._outputs[name]

    def add(self, name: str, frames: Array | None, sums: FrameSums | None) -> None:
        """A chunk's frames [frames, D], or the sums that a device took of them, or both."""
        count = len(frames) if frames is not None else sums.frames if sums else 0
        if self.problem or not count:
            return
        self._frames += count
        try:
            if frames is not None and self._pieces:
                frames, dumped = as_dumped(frames, self.counting.options.config, self.reader.codebook_sizes)
                self._pieces[name].write(dumped)
            for output in self._codebooks(frames) if self._by_codebook else [self._outputs[name]]:
                output.frames += count
                self._show(output, frames, sums)
        except BadItem as error:
            self.problem = error

    def _codebooks(self, frames: Array | None) -> list[_OutputCount]:
        assert frames is not None
        if frames.shape[1] > _MOST_CODEBOOKS:
            raise FeatstatsError(
                f"{self.task.shard.name} holds codes of {frames.shape[1]:,} columns, so their last axis must be time. "
                "Set the source's feature_axis to the axis of the codebooks."
            )
        return [self._output(f"{CODEBOOK}{number}", number) for number in range(frames.shape[1])]

    def _show(self, output: _OutputCount, frames: Array | None, sums: FrameSums | None) -> None:
        counting = self.counting
        if sums:
            output.sums.add(sums)
        elif frames is not None and counting.of_sums:
            own = frames[:, [output.codebook]] if self._by_codebook else frames
            output.sums.add_frames(own, counting.subsampled)
        if frames is not None and counting.of_frames:
            output.statistics = output.statistics or counting.for_an_utterance(output.codebook)
            for statistic in output.statistics:
                statistic.see(frames, counting.options)

    def _end_statistics(self, utterance: Utterance) -> None:
        try:
            if self.problem or not self._frames:
                raise self.problem or NothingToCount(TOO_SHORT)
            for statistic in (one for output in self._outputs.values() for one in output.statistics):
                statistic.end_utterance(self.counting.options)
        except BadItem as error:
            self.reader.reject(utterance, error)
        except ConfigError:
            raise
        except FeatstatsError as error:
            raise FeatstatsError(f"{utterance.place}: {error}") from None

    def end_utterance(self, utterance: Utterance) -> None:
        outputs, self._progress = self._outputs, utterance.progress
        if not (utterance.skip or utterance.filtered_by):
            self._end_statistics(utterance)
        counts = not (utterance.skip or utterance.filtered_by)
        if not utterance.filtered_by and (utterance.planned_length or counts):
            self._tally.planned_utterances += 1
            self._tally.planned_length += utterance.planned_length or utterance.seconds
        if utterance.filtered_by:
            self._marked[marks.FILTERED + utterance.filtered_by].append(utterance.exclusion or utterance.id)
        elif utterance.skip:
            self._tally.skips.append(utterance.skip)
        else:
            for label in _labels(utterance, self.reader):
                self._marked[label].append(utterance.id)
            if UNNAMED not in outputs:
                _count(self._tally, utterance, self._frames)
        for name, output in outputs.items():
            if counts and output.frames:
                self._keep(output, utterance)
            elif counts and not self._by_codebook:
                output.tally.skips.append(Skip(utterance.id, utterance.place, f"no frame of {name} counts", "empty"))
            output.frames, output.sums, output.statistics = 0, FrameSums(), []
        for piece in self._pieces.values():
            piece.end_utterance(utterance, keep=counts)
        self.problem = None
        self._frames = 0

    def _keep(self, output: _OutputCount, utterance: Utterance) -> None:
        if self.counting.of_sums:
            width = output.sums.rows.shape[1]
            output.width = output.width or width
            check_widths((output.width, output.tally.example_place), (width, utterance.place))
            output.whole.append((utterance, output.sums))
            output.whole_values += output.frames * width
        _count(output.tally, utterance, output.frames)
        for statistic in output.statistics:
            output.tally.statistics[type(statistic)].merge(statistic)
        if len(output.whole) >= _BATCH_UTTERANCES or output.whole_values >= _BATCH_VALUES:
            self._update(output)

    def _update(self, output: _OutputCount) -> None:
        if output.whole:
            utterances, sums = map(list, zip(*output.whole, strict=True))
            frames, rows = np.array([one.frames for one in sums]), np.array([one.rows for one in sums])
            batch = SummedBatch(utterances, sums, frames, rows, output.tally.marks)
            for kind in self.counting.of_sums:
                output.tally.statistics[kind].update(batch, self.counting.options)
        output.whole, output.whole_values = [], 0

    def tick(self) -> Tick | None:
        if (now := time.monotonic()) < self._next_tick:
            return None
        self._next_tick = now + _TICK_SECONDS
        return Tick(self.number, self._progress, self._tally.seconds, self._take_rows())

    def _take_rows(self) -> list[tuple[str, Rows]]:
        found = ((name, output.tally.get(UtteranceRows)) for name, output in self._outputs.items())
        return [(name, rows) for name, statistic in found if statistic for rows in statistic.take()]

    def finish(self, end: End, computing_seconds: float, compiling_seconds: float) -> Done:
        timing = Timing(end.reading_seconds, end.decoding_seconds, computing_seconds)
        if compiling_seconds:  # they are inside the stages' seconds, and would pass for slow decoding
            timing = Timing(compiling=compiling_seconds)
        for output in self._outputs.values():
            self._update(output)
        rows = self._take_rows()
        for output in self._outputs.values():
            output.tally.statistics = output.tally.statistics if output.tally.frames else {}
        for piece in self._pieces.values():
            piece.finish(self.task.key, end.content or "", keep=not end.lost)
        for label, ids in self._marked.items():
            self._tally.marks.add(label, ids)
        tally = Tally(skips=_skips_of(self.task, end.lost)) if end.lost else self._tally
        tally.contents = {self.task.key: end.content} if end.content else {}
        return Done(self.number, tally, timing, rows)


def _count(tally: Tally, utterance: Utterance, frames: int) -> None:
    tally.utterances += 1
    tally.frames += frames
    tally.seconds += utterance.seconds
    tally.example_place = min(tally.example_place or utterance.place, utterance.place)


def _skips_of(task: Task, lost: Skip) -> list[Skip]:
    """A stretch that is lost takes only its own items with it, since the shard's others may have been counted."""
    if task.positions is None or task.stretch_bytes is None:
        return [lost]
    return [lost._replace(id=f"{lost.id}, item {position}", whole_shard=False) for position in task.positions.tolist()]


def _labels(utterance: Utterance, reader: Reader) -> Iterator[str]:
    facts, frontend, wanted = utterance.facts, reader.frontend, reader.wanted
    if wanted.field and utterance.group is None:
        yield marks.UNGROUPED
    if wanted.text_length and not utterance.has_text:
        yield marks.UNTRANSCRIBED
    if frontend is None:
        return
    yield f"{marks.RATE}{facts.sample_rate}"
    if facts.sample_rate != frontend.options.sample_rate:
        yield marks.RESAMPLED
    if facts.mixed:
        yield marks.MIXED
    if facts.samples and facts.clipped / facts.samples > CLIPPED_SHARE:
        yield marks.CLIPPED
    if utterance.listed_samples is not None and abs(facts.samples - utterance.listed_samples) > LENGTH_SLACK:
        yield marks.OTHER_LENGTH
