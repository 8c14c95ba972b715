"""The passes of k-means: one that draws a sample to start from, and then Lloyd's steps over all frames."""

import logging
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass

import numpy as np
import torch

from featstats_pl.base.arrays import Float32, Float64
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.cluster.all_reduce import AllReduce
from featstats_pl.data.task import Task
from featstats_pl.frontends.centroids import Centroids
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.kmeans.gathering import REQUEST, Gathered
from featstats_pl.passes.kmeans.saved import Arrays, SavedClustering
from featstats_pl.passes.kmeans.start import FrameSample, next_centroids, sample_size, spread
from featstats_pl.passes.schedules.base import Round, Schedule
from featstats_pl.passes.schedules.own_loader import shard_of_loader
from featstats_pl.stats.statistic import Options
from featstats_pl.stats.tally import Tally

log = logging.getLogger(__name__)


@dataclass
class Clusters:
    centroids: Float32  # [K, D]
    spare: Float32  # some frames, for clusters that turn out empty
    passes: int  # over all frames, after the sample
    finished: bool


@dataclass(eq=False)
class Clustering(Schedule):
    statistics: StoredResult  # of the same frames
    tasks: list[Task] | None  # that those were read in. None for the user's own loader
    all_reduce: AllReduce

    def __post_init__(self) -> None:
        super().__post_init__()
        config, tally = self.job.config, self.statistics.tally
        assert config.kmeans.clusters is not None
        self._count = config.kmeans.clusters
        if self._count > tally.frames:
            raise ConfigError(f"kmeans.clusters is {self._count:,}, but the data has {tally.frames:,} frames.")
        (of_output,) = self.statistics.by_folder.values()
        self._moments = of_output.moments
        self._weights = self.statistics.times_seen or {}
        self._total_weight = sum(self._weights.get(name, 1) * one.frames for name, one in tally.sources.items())
        self._total_weight = self._total_weight or tally.frames
        self.options = Options(config, None)

        # Nothing tells whether the user's own loader gives the same again, so it never resumes.
        contents = [(task.key, tally.contents.get(task.key)) for task in self.tasks or []]
        made_by = self.statistics.frontend, self.statistics.code, self.prepared.reader.settings
        weights = [self._weights.get(task.shard.source) for task in self.tasks or []]
        key = digest(
            contents, made_by, weights, config.kmeans.model_dump(), config.data.seed, self._moments.mean.tolist()
        )
        self._saved = SavedClustering(self.job.folder, key)
        if self.ranks.is_first:
            self._saved.forget(own_too=self.job.recompute or self.tasks is None)

    def rounds(self) -> Iterator[Round]:
        saved = self.ranks.broadcast(self._saved.between_passes() if self.ranks.is_first else None)
        if saved:
            clusters = Clusters(saved["centroids"], saved["spare"], int(saved["passes"]), bool(saved["finished"]))
            log.info("Reused the saved centroids, after %d passes. --recompute starts again.", clusters.passes)
        else:
            clusters = self._agreed((yield from self._start()))
        while not clusters.finished:
            clusters = self._agreed((yield from self._step(clusters)))
        self.clusters = clusters

    def _agreed(self, clusters: Clusters | None) -> Clusters:
        """Rank 0's, which it saves."""
        if self.ranks.is_first and clusters:
            self._saved.save_between_passes(asdict(clusters))
        first = self.ranks.broadcast(clusters)
        assert first is not None
        return first

    def _start(self) -> Generator[Round, None, Clusters | None]:
        share = sample_size(self._count, len(self._moments.mean)) / self._moments.frames
        parts = self.ranks.gather((yield from self._pass(0, "Sampling frames", share)))
        clusters = None
        if self.ranks.is_first:
            self.progress.begin("Clustering the sample", None)
            drawn = [part for of_rank in parts for part in of_rank if "frames" in part]
            weights = np.concatenate([part["weights"] for part in drawn])
            sample = FrameSample([part["frames"] for part in drawn], weights, self.job.config.data.seed)
            del parts, drawn
            spare = sample.frames[: 4 * self._count].numpy().copy()
            clusters = Clusters(sample.centroids(self._count), spare, 0, not self.job.config.kmeans.max_passes)
            self.progress.end()
        return clusters

    def _step(self, clusters: Clusters) -> Generator[Round, None, Clusters]:
        number = clusters.passes + 1
        before = clusters.centroids
        parts = yield from self._pass(number, f"k-means, pass {number}", Centroids(before))
        rows = np.zeros((self.ranks.size, self._count, before.shape[1] + 1))
        rows[self.ranks.rank] += sum(part["sums"] for part in parts if "sums" in part)
        total = self.all_reduce(rows).sum(axis=0) * self._units
        counts = total[:, -1]
        after = next_centroids(before, total[:, :-1], counts, torch.from_numpy(clusters.spare))

        # What the centroids do not explain of the frames' variance is left inside the clusters.
        error = max(0.0, float(self._moments.var.sum() - spread(after, self._moments.mean, counts) / counts.sum()))
        gain = spread(after, before, counts) / counts.sum()
        settings = self.job.config.kmeans
        settled = counts.all() and (gain <= settings.tolerance * error or np.array_equal(after, before))
        log.info("k-means, pass %d: the mean squared distance fell by %.3g to %.6g.", number, gain, error)
        return Clusters(after, clusters.spare, number, bool(settled or number >= settings.max_passes))

    @property
    def _units(self) -> Float64:
        """[D + 1]. As whole numbers of these, the tasks' sums add up without rounding, and so in any order."""
        bounds = self._total_weight * np.append(abs(self._moments.mean) + self._moments.std, 1)
        units: Float64 = np.ldexp(1.0, np.frexp(bounds)[1] - 51)
        return units

    def _pass(self, number: int, label: str, request: float | Centroids) -> Generator[Round, None, list[Arrays]]:
        """Gives what this rank gathered. Rank 0 also has what an interrupted run had."""
        self.options.built[REQUEST] = request
        earlier = list(self._saved.within_pass(number)) if self.ranks.is_first else []
        done = self.ranks.broadcast({task for part in earlier for task in part["tasks"].tolist()})
        self._number = number
        self._done: list[int] = []
        self._sample: list[tuple[Float32, float]] = []
        self._sums: Float64 | None = None
        if self.tasks is None:
            shard = shard_of_loader(self, self.job.config.stats.max_utterances)
            self._numbers = {Task(shard): 0}
        else:
            self._numbers = {task: place for place, task in enumerate(self.tasks) if place not in done}
        if done:
            log.info("%s: reused saved progress for %d of %d shards.", label, len(done), len(self.tasks or ()))
        yield Round(label, list(self._numbers), shared=self.tasks is not None)
        return [*earlier, self._gathered(take=True)]

    def finished(self, task: Task, tally: Tally) -> None:
        if self.tasks and tally.contents.get(task.key) != self.statistics.tally.contents.get(task.key):
            raise FeatstatsError(f"{task.shard.name} has changed during the run. Run the same command again.")
        (of_output,) = tally.by_output.values()
        gathered = of_output.get(Gathered) or Gathered()
        weight = self._weights.get(task.shard.source, 1.0)
        self._sample += [(frames, weight) for frames in gathered.sample]
        if gathered.sums is not None:
            whole_units = np.rint(gathered.sums * (weight / self._units))
            self._sums = whole_units if self._sums is None else self._sums + whole_units
        self._done.append(self._numbers[task])
        if self.tasks and self._saved.is_due:
            self._saved.save_within_pass(self._number, self._gathered(take=False))

    def _gathered(self, *, take: bool) -> Arrays:
        arrays: Arrays = {"tasks": np.array(self._done, np.int64)}
        if self._sums is not None:
            arrays["sums"] = self._sums
        if self._sample:
            arrays["frames"] = np.concatenate([frames for frames, _ in self._sample])
            arrays["weights"] = np.concatenate([np.full(len(frames), weight) for frames, weight in self._sample])
        if take:
            self._sample = []
        return arrays
