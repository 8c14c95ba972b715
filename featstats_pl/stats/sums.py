"""One utterance's frames as a few sums, from the CPU's kernel or from a device's."""

from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array, Float64
from featstats_pl.base.errors import BadItem
from featstats_pl.kernels.sums import for_kernels, summarize
from featstats_pl.stats.moments import Moments

SUBSAMPLE = 32  # the histograms see every this many frames
FIRST_SAMPLED = 7  # the very first frames are mostly padding
NOT_FINITE = "its features are not finite (NaN or infinity), or too large to square"
LARGEST = 1e100  # sums of the squares of larger values could overflow
_MOST_SAMPLED_VALUES = 1 << 20


def is_finite(values: Array) -> bool:
    """Whether features can be counted, or trained on. The sums tell the same without another look at the values."""
    return bool((abs(values) < LARGEST).all() if values.dtype == np.float64 else np.isfinite(values).all())


class ChunkSums(NamedTuple):
    frames: int
    rows: Float64  # [4, D]: mean, M2, minimum, maximum
    flat_frames: int  # with one value in every bin
    sampled: Array  # every SUBSAMPLE-th frame, or none
    finite: bool


class FrameSums:
    __slots__ = ("flat_frames", "frames", "rows", "sampled", "stride")
    rows: Float64  # as in ChunkSums, once there are frames

    def __init__(self) -> None:
        self.frames = self.flat_frames = 0
        self.sampled: list[Array] = []
        self.stride = SUBSAMPLE

    def add_frames(self, values: Array, subsampled: bool) -> None:
        """values [frames, D]."""
        values, rows = for_kernels(values), np.empty((4, values.shape[1]))
        flat = summarize(values, rows)
        first = (FIRST_SAMPLED - self.frames) % SUBSAMPLE if subsampled else len(values)
        finite = bool(rows[1].max() < np.inf) and (values.itemsize == 4 or bool(abs(rows[2:]).max() < LARGEST))
        self.add(ChunkSums(len(values), rows, flat, values[first::SUBSAMPLE].copy(), finite))

    def add(self, chunk: ChunkSums) -> None:
        if not chunk.finite:
            raise BadItem(NOT_FINITE)
        rows = chunk.rows
        if self.frames:
            if rows.shape != self.rows.shape:
                raise BadItem("the width of its features changes along the way")
            both = np.stack([self.rows, rows], axis=1)
            pooled = Moments.pooled(np.array([self.frames, chunk.frames]), both[0], both[1])
            rows = np.stack([pooled.mean, pooled.m2, both[2].min(axis=0), both[3].max(axis=0)])
        skipped = self.stride // SUBSAMPLE
        self.sampled.append(
            chunk.sampled if skipped == 1 else chunk.sampled[-self.frames // SUBSAMPLE % skipped :: skipped].copy()
        )
        self.frames, self.flat_frames, self.rows = (
            self.frames + chunk.frames,
            self.flat_frames + chunk.flat_frames,
            rows,
        )
        if self.frames * rows.shape[1] > _MOST_SAMPLED_VALUES * self.stride:
            self.sampled, self.stride = [np.concatenate(self.sampled)[::2].copy()], 2 * self.stride
