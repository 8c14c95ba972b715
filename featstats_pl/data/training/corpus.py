"""A list of sources made ready for planning batches: a few numbers for each utterance that the filters keep."""

import logging
import math
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import FeatstatsError, counted
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.schema import Config
from featstats_pl.data.reader import Reader
from featstats_pl.data.survey import DAMAGED, FILTERED, KEPT, Survey, SurveyNeeds, survey
from featstats_pl.data.training.index_file import FORMAT, load_index, save_index
from featstats_pl.io.staging import PRIVATE
from featstats_pl.sources.locate import locate
from featstats_pl.sources.plan import make_plan
from featstats_pl.stats.guards import Losses
from featstats_pl.stats.mixture import SourceSize

log = logging.getLogger(__name__)

_RUNS = 4096  # each costs one more opening of a file in an epoch, and many more than this mix no better


class Corpus:
    """The arrays are [utterances]. A cluster is best read in one go: a clip, a recording's segments, or an archive."""

    def __init__(self, found: Survey, *, in_runs: bool = False) -> None:
        """A run is what a shuffle keeps together. `in_runs` cuts up the clusters that can be entered anywhere."""
        self.survey, self.shards = found, list(found.indexes)
        self.sources = list(dict.fromkeys(shard.source for shard in self.shards))
        columns, lengths, clusters = [], [], 0
        for number, (shard, index) in enumerate(found.indexes.items()):
            if len(positions := np.flatnonzero(index.states != FILTERED)):
                starts = shard.cluster_starts()
                own = np.zeros_like(positions) if starts is None else np.searchsorted(starts, positions, "right") - 1
                column = [np.full_like(positions, number), positions, clusters + own, index.states[positions]]
                columns.append(np.array(column, np.int32))
                lengths.append(index.lengths[positions])
                clusters += int(own[-1]) + 1
        if not columns:
            raise FeatstatsError("No data is left: the filters keep no utterance, or every shard is damaged.")
        self.shard_of, self.position_of, self.cluster_of, self.state_of = np.concatenate(columns, axis=1)
        numbers = {name: number for number, name in enumerate(self.sources)}
        self.source_of = np.array([numbers[shard.source] for shard in self.shards], np.int32)[self.shard_of]
        self.seekable = self._seekable() if in_runs else np.zeros(len(self), bool)
        starts_run = self.seekable & (np.arange(len(self)) % math.ceil(len(self) / _RUNS) == 0)
        self.run_of = np.cumsum(starts_run | (np.diff(self.cluster_of, prepend=-1) != 0), dtype=np.int32)
        self.streamed = bool((np.diff(self.run_of) == 0).any())
        self.lengths = np.concatenate(lengths)  # seconds, or frames
        # Bad items borrow the lengths of others, or they would all be sorted into the same few batches.
        unknown = ~(self.lengths > 0)
        others = np.ones(1) if unknown.all() else self.lengths[~unknown]
        self.lengths[unknown] = np.random.default_rng(0).choice(others, int(unknown.sum()))

    def __len__(self) -> int:
        return len(self.shard_of)

    def _seekable(self) -> Array:
        """bool [utterances]."""
        firsts = np.flatnonzero(np.diff(self.cluster_of, prepend=-1))
        sizes = np.diff(firsts, append=len(self))
        of_clusters = sizes == 1
        larger = np.flatnonzero(sizes > 1)
        for clusters in np.split(larger, np.flatnonzero(np.diff(self.shard_of[firsts[larger]])) + 1):
            if len(clusters):
                shard = self.shards[self.shard_of[firsts[clusters[0]]]]
                of_clusters[clusters] = shard.seekable(self.position_of[firsts[clusters]])
        return np.repeat(of_clusters, sizes)

    def sizes(self) -> dict[str, SourceSize]:
        """Without the items known to be bad, as the pass counts."""
        good = self.state_of == KEPT
        counts = np.bincount(self.source_of[good], minlength=len(self.sources))
        lengths = np.bincount(self.source_of[good], self.lengths[good], len(self.sources))
        return {name: SourceSize(int(counts[at]), float(lengths[at])) for at, name in enumerate(self.sources)}

    def sources_in_frames(self) -> set[str]:
        """Stored features without durations."""
        return {shard.source for shard, index in self.survey.indexes.items() if index.in_frames}

    def known_losses(self) -> dict[str, Losses]:
        """What the survey already found bad, by source."""
        found = defaultdict[str, Losses](Losses)
        for shard, index in self.survey.indexes.items():
            losses = found[shard.source]
            losses.shards += 1
            losses.items += int((index.states != FILTERED).sum())
            losses.bad += int((index.states >= DAMAGED).sum())
            losses.example = losses.example or index.problem or ""
        for skip in self.survey.lost:
            losses = found[skip.source]
            losses.shards += 1
            losses.lost_shards += 1
            losses.example = f"{skip.place}: {skip.reason}"
        return found

    def shape_digest(self) -> str:
        """Of all that a plan depends on. It stays the same when the files move."""
        return digest([zlib.crc32(one.tobytes()) for one in (self.cluster_of, self.source_of, self.lengths)])

    def content_digest(self) -> str:
        return digest([shard.key for shard in self.shards], zlib.crc32(self.position_of.tobytes()))


@dataclass(frozen=True)
class Surveyor:
    """Lists sources and surveys them, through the index in the output folder. Every rank must take part."""

    config: Config
    ranks: Ranks
    workers: int
    keeps_index: bool  # one rank on each node does

    def __call__(self, key: str, reader: Reader, questions: SurveyNeeds, only: int | None = None) -> Survey:
        """Of the sources under `data.<key>`, or of the one with the number `only`."""
        data, folder = self.config.data, self.config.output.dir
        sources = locate(getattr(data, key), stored=reader.frontend is None, key=f"data.{key}")
        sources = sources if only is None else [sources[only]]
        plan = make_plan(sources, reader.wanted, ignore=folder)
        self.ranks.require_same({f"data.{key}": plan.order})
        names = [source.name for source in sources]
        name = digest(names, reader.settings, questions.lengths, questions.health)
        path = Path(folder, PRIVATE, "index", f"{name}.{FORMAT}.npz")
        known = earlier = load_index(path)
        if not known and any("." not in file.stem for file in path.parent.glob("*.npz")):
            from featstats_pl.migrations.index import earlier_index

            earlier = earlier_index(path.parent, plan, reader, questions)
        found = survey(
            reader,
            plan.shards,
            self.ranks,
            workers=self.workers,
            start_method=data.start_method,
            questions=replace(questions, known=earlier),
        )
        if self.keeps_index:
            save_index(path, found.indexes, known)
        if found.lost and self.ranks.is_first:
            first = found.lost[0]
            log.warning(
                "Skipped %s of data.%s, such as %s: %s.",
                counted(len(found.lost), "shard"),
                key,
                first.place,
                first.reason,
            )
        return found
