"""The first centroids, fitted to a sample in memory: k-means++, and then moves that Lloyd's steps cannot make."""

import math
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from featstats_pl.base.arrays import Float32, Float64
from featstats_pl.base.errors import ConfigError
from featstats_pl.frontends.centroids import Centroids, Nearest

_SAMPLE_VALUES = 1 << 26  # 256 MB
_ROWS_AT_ONCE = 2048
_SEEDING_FRAMES_FOR_A_CLUSTER = 10
_MOST_ROUNDS_OF_MOVES = 8


def sample_size(clusters: int, width: int) -> int:
    """In frames: 256 for each cluster if they fit, and never under 32."""
    return max(32 * clusters, min(_SAMPLE_VALUES // width, max(256 * clusters, 1 << 14)))


class _Fit(NamedTuple):
    centroids: Float32  # each is the mean of the frames that `nearest` gives it
    nearest: Nearest
    spread: float  # of the centroids about the sample's mean. The inertia falls by as much as this rises


class FrameSample:
    """Distinct frames with weights, in an order that is random and does not depend on the order they came in."""

    def __init__(self, parts: list[Float32], weights: Float64, seed: int) -> None:
        """Each part is [frames, D]. `weights` has a value for each of their frames."""
        rows = [row for part in parts for row in part]
        keys = np.array([xxhash.xxh3_64_intdigest(row.data, seed) for row in rows], np.uint64)
        order = np.lexsort((weights, keys))
        starts = np.unique(keys[order], return_index=True)[1]
        self.frames = torch.from_numpy(np.stack([rows[number] for number in order[starts]]))
        self.weights = torch.from_numpy(np.add.reduceat(weights[order], starts))
        self._generator = np.random.default_rng(seed)

    def centroids(self, clusters: int) -> Float32:
        if len(self.frames) < clusters:
            raise ConfigError(
                f"kmeans.clusters is {clusters:,}, but only {len(self.frames):,} different frames were found. "
                "Ask for fewer."
            )
        best = self._lloyd(self._seeds(clusters), 5)
        moves = math.ceil(clusters / 10) if 1 < clusters < len(self.frames) else 0
        for _ in range(_MOST_ROUNDS_OF_MOVES):
            if not moves:
                break
            grown = self._lloyd(self._with_worst_split(best, moves), 3)
            tried = self._lloyd(self._without_least_needed(grown, clusters), 3)
            if tried.spread > best.spread:
                best = tried
            else:
                moves //= 2
        # A small sample is cheap, and may be the whole corpus.
        return self._lloyd(best.centroids, 10 if self.frames.numel() > _SAMPLE_VALUES // 8 else 100).centroids

    def _seeds(self, clusters: int) -> Float32:
        """Greedy k-means++. In float64, where the threads' rounding tips no draw."""
        size = max(_SEEDING_FRAMES_FOR_A_CLUSTER * clusters, (1 << 20) // self.frames.shape[1])
        weights = self.weights[:size]
        points = self.frames[:size].double() - self.frames[0]
        sizes = points.square().sum(dim=1)
        distances = sizes
        chosen = [0]
        for _ in range(1, clusters):
            odds = (distances * weights).cumsum(0)
            draws = torch.from_numpy(self._generator.random(2 + int(math.log(clusters)))) * odds[-1]
            candidates = torch.searchsorted(odds, draws).clamp(max=len(points) - 1)
            to_candidates = torch.addmm(sizes + sizes[candidates, None], points[candidates], points.T, alpha=-2)
            after = torch.minimum(to_candidates.clamp(min=0), distances)
            winner = int((after * weights).sum(dim=1).float().argmin())  # rounded, so that true ties stay ties
            chosen.append(int(candidates[winner]))
            distances = after[winner]
        seeds: Float32 = self.frames[chosen].numpy()
        return seeds

    def _lloyd(self, centroids: Float32, most_steps: int) -> _Fit:
        for _ in range(most_steps):
            nearest = Centroids(centroids).nearest(self.frames)
            sums = torch.zeros(centroids.shape, dtype=torch.float64)
            for start in range(0, len(self.frames), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                sums.index_add_(0, nearest.ids[rows], self.frames[rows].double().mul_(self.weights[rows, None]))
            counts = self._by_cluster(nearest, torch.ones(()), len(centroids))
            before = centroids
            centroids = next_centroids(before, sums.numpy(), counts, self.frames)
            if np.array_equal(before, centroids):
                break
        mean = sums.numpy().sum(axis=0) / counts.sum()
        return _Fit(centroids, nearest, spread(centroids, mean, counts))

    def _by_cluster(self, nearest: Nearest, values: Tensor, clusters: int) -> Float64:
        return np.bincount(nearest.ids.numpy(), (self.weights * values).numpy(), clusters).astype(np.float64)

    def _with_worst_split(self, fit: _Fit, count: int) -> Float32:
        """Each of the clusters with the most error gets a twin, a short way towards one of its frames."""
        errors = self._by_cluster(fit.nearest, fit.nearest.distances, len(fit.centroids))
        ids = fit.nearest.ids.numpy()
        worst = [cluster for cluster in np.argsort(-errors, kind="stable")[:count] if errors[cluster]]
        members = [self._generator.choice(np.flatnonzero(ids == cluster)) for cluster in worst]
        step = 0.01 * (self.frames.numpy()[members] - fit.centroids[worst])
        centroids = np.concatenate([fit.centroids, fit.centroids[worst] + step])
        centroids[worst] -= step
        return centroids

    def _without_least_needed(self, fit: _Fit, keep: int) -> Float32:
        """Those go whose frames lose least by it. One's neighbour stays, since that is where its frames turn."""
        losses = self._by_cluster(fit.nearest, fit.nearest.margins, len(fit.centroids))
        kept = np.ones(len(losses), bool)
        needed = set[int]()
        for cluster in np.argsort(losses, kind="stable"):
            if kept.sum() > keep and cluster not in needed:
                kept[cluster] = False
                distances = np.square(fit.centroids - fit.centroids[cluster]).sum(axis=1)
                needed.add(int(np.where(kept, distances, np.inf).argmin()))
        remaining: Float32 = fit.centroids[kept]
        return remaining


def spread(centroids: Float32, about: Float64 | Float32, counts: Float64) -> float:
    """The centroids' squared distances from `about`, [D] or [K, D], each taken `counts` times."""
    return float((np.square(centroids.astype(np.float64) - about).sum(axis=1) * counts).sum())


def next_centroids(centroids: Float32, sums: Float64, counts: Float64, spare: Tensor) -> Float32:
    """Each cluster's mean. An empty one takes that of the `spare` frames which lies farthest from all others."""
    filled = counts > 0
    means = centroids.copy()
    means[filled] = sums[filled] / counts[filled, None]
    if filled.all():
        return means
    ids = Centroids(means[filled]).nearest(spare).ids.numpy()
    frames = spare.numpy()
    distances = _distances(frames, means[filled][ids])
    farthest = np.argsort(-distances, kind="stable")[: 4 * int((~filled).sum())]
    frames, distances = frames[farthest], distances[farthest]
    for cluster in np.flatnonzero(~filled):
        means[cluster] = frames[distances.argmax()]
        distances = np.minimum(distances, _distances(frames, means[cluster]))
    return means


def _distances(frames: Float32, points: Float32) -> Float32:
    offsets = frames - points
    distances: Float32 = np.einsum("td,td->t", offsets, offsets)
    return distances
