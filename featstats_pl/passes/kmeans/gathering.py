"""What the workers gather for k-means. The schedule puts its `Request` in `Options.built` before each pass."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import xxhash

from featstats_pl.base.arrays import Array, Float64, Int64
from featstats_pl.base.errors import BadItem
from featstats_pl.config.schema import Config
from featstats_pl.frontends.centroids import Centroids
from featstats_pl.stats.statistic import Options, Statistic
from featstats_pl.stats.sums import NOT_FINITE, is_finite

REQUEST = "kmeans"


class _Labelled(NamedTuple):
    rows: Float64  # [frames, D + 1]: a frame, and 1
    ids: Int64  # [frames]
    clusters: int


@dataclass(eq=False)
class Gathered(Statistic):
    """A sample of the frames if the request is a share of them, or the sums of each cluster if it is `Centroids`."""

    sample: list[Array] = field(default_factory=list)  # each float32 [frames, D]
    sums: Float64 | None = None  # [K, D + 1]: the sum of a cluster's frames, and their number
    # An utterance's last chunk and its ids. Most have no other, and so never need sums of their own.
    unsummed: _Labelled | None = None
    needs_frames: ClassVar[bool] = True

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        return False

    def see(self, frames: Array, options: Options) -> None:
        request = options.built[REQUEST]
        if isinstance(request, Centroids):
            self._add(self.unsummed)
            rows = np.ones((len(frames), frames.shape[1] + 1))
            rows[:, :-1] = frames
            self.unsummed = _Labelled(rows, request.ids_of(frames)[:, 0], request.count)
            return
        if not is_finite(frames):
            raise BadItem(NOT_FINITE)
        # Seeded by the frames themselves, so that it does not matter who reads them, or what their file is called.
        values32 = np.ascontiguousarray(frames, np.float32)
        generator = np.random.default_rng([options.config.data.seed, xxhash.xxh3_64_intdigest(values32.data)])
        self.sample.append(values32[generator.random(len(frames)) < request])

    def _add(self, unsummed: _Labelled | None) -> None:
        if unsummed:
            rows, ids, clusters = unsummed
            if self.sums is None:
                self.sums = np.zeros((clusters, rows.shape[1]))
            torch.from_numpy(self.sums).index_add_(0, torch.from_numpy(ids), torch.from_numpy(rows))

    def merge(self, other: "Gathered") -> None:
        self.sample += [frames for frames in other.sample if len(frames)]
        if other.sums is not None:
            self.sums = other.sums.copy() if self.sums is None else self.sums + other.sums
        self._add(other.unsummed)

    def record(self) -> dict[str, Any]:
        return {}  # `SavedClustering` stores it

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> None:
        return None
