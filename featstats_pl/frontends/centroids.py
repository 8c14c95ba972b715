"""Frames to the numbers of their nearest centroids."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from featstats_pl.base.arrays import Array, Float32, Int64
from featstats_pl.base.compat import full_float32
from featstats_pl.base.errors import BadItem, FeatstatsError
from featstats_pl.frontends.base import FeatureBatch, PackedFrames

_DISTANCES_AT_ONCE = 1 << 21
_NEAR_TIE = 2.0**-16  # of the squared lengths involved: 256 times float32's rounding


class Nearest(NamedTuple):
    """For each frame. The distances are squared, and as good as float32."""

    ids: Tensor  # int64
    distances: Tensor
    margins: Tensor  # how much farther the second nearest is


class _Table(NamedTuple):
    """The centroids, seen from an origin among them, which keeps rounding small."""

    origin: Tensor  # float32 [D]
    rounded: Tensor  # float32 [K, D]
    exact: Tensor  # float64 [K, D]
    sizes: Tensor  # float64 [K]: the squared lengths


class Centroids:
    """Near ties are settled in float64, so an id does not depend on the batch, the threads or the device."""

    def __init__(self, values: Float32) -> None:
        """values [K, D]."""
        self.values = values
        self.count = len(values)
        self._tables: dict[torch.device, _Table] = {}

    def __reduce__(self) -> tuple[type, tuple[Float32]]:
        return Centroids, (self.values,)  # a worker must get no tensor that is on a GPU

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.values.tobytes())

    def _table(self, device: torch.device) -> _Table:
        if device not in self._tables:
            origin = self.values.mean(axis=0, dtype=np.float64).astype(np.float32)
            offsets = self.values.astype(np.float64) - origin
            arrays = origin, offsets.astype(np.float32), offsets, np.square(offsets).sum(axis=1)
            self._tables[device] = _Table(*(torch.from_numpy(array).to(device) for array in arrays))
        return self._tables[device]

    def check_width(self, width: int) -> None:
        if width != self.values.shape[1]:
            raise FeatstatsError(
                f"The centroids have {self.values.shape[1]} values each, but a frame has {width}. "
                "Use the front end that they were fitted on."
            )

    def nearest(self, frames: Tensor) -> Nearest:
        """frames [T, D], on any device. Raises `BadItem` if one is not finite."""
        self.check_width(frames.shape[1])
        with full_float32(), torch.autocast(frames.device.type, enabled=False):
            blocks = [self._of_block(block) for block in frames.split(max(1, _DISTANCES_AT_ONCE // self.count))]
        return Nearest(*map(torch.cat, zip(*blocks, strict=True)))

    def _of_block(self, frames: Tensor) -> Nearest:
        origin, rounded, exact, sizes = self._table(frames.device)
        centred = (frames - origin).float()
        own_sizes = torch.linalg.vector_norm(centred, dim=1).square()
        if not own_sizes.isfinite().all():
            raise BadItem("its features are not finite (NaN or infinity), or too large to square")
        scores = torch.addmm(sizes.float(), centred, rounded.T, alpha=-2)
        best, ids = scores.min(dim=1)
        margins = scores.scatter_(1, ids[:, None], torch.inf).amin(dim=1) - best
        unsure = (margins <= _NEAR_TIE * (own_sizes + sizes[ids])).nonzero()[:, 0]
        if len(unsure):
            precise = frames[unsure].double() - origin
            ids[unsure] = torch.addmm(sizes, precise, exact.T, alpha=-2).argmin(dim=1)
        return Nearest(ids, (best + own_sizes).clamp(min=0), margins)

    def ids_of(self, frames: Array) -> Int64:
        """frames [T, D] to [T, 1]."""
        if not len(frames):
            return np.zeros((0, 1), np.int64)
        ids: Int64 = self.nearest(_as_tensor(frames)).ids[:, None].numpy()
        return ids

    def labelled(self, batch: FeatureBatch) -> FeatureBatch:
        """The same for a batch, which stays on its device."""
        return {
            name: PackedFrames(self.nearest(frames.values).ids[:, None], frames.lengths)
            if len(frames.values)
            else frames
            for name, frames in batch.items()
        }


def _as_tensor(frames: Array) -> Tensor:
    """float64 stays so, and any other becomes float32. Stored features may be read-only, which torch does not take."""
    return torch.from_numpy(np.require(frames, np.float64 if frames.dtype == np.float64 else np.float32, ["C", "W"]))
