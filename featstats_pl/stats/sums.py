"""One utterance's frames as a few sums, from the CPU's kernel or from a device's."""

from dataclasses import dataclass, field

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
_NO_ROWS = np.empty((4, 0))


def is_finite(values: Array) -> bool:
    """Whether features can be counted, or trained on. The sums tell the same without another look at the values."""
    return bool((abs(values) < LARGEST).all() if values.dtype == np.float64 else np.isfinite(values).all())


@dataclass(slots=True, eq=False)
class FrameSums:
    """Of a chunk, or of the chunks of an utterance so far."""

    frames: int = 0
    rows: Float64 = field(default_factory=lambda: _NO_ROWS)  # [4, D]: mean, M2, minimum, maximum
    flat_frames: int = 0  # with one value in every bin
    sampled: list[Array] = field(default_factory=list)  # every `stride`-th frame, or none
    finite: bool = True
    stride: int = SUBSAMPLE

    def add_frames(self, values: Array, subsampled: bool) -> None:
        """values [frames, D]."""
        values = for_kernels(values)
        rows = np.empty((4, values.shape[1]))
        flat = summarize(values, rows)
        first = (FIRST_SAMPLED - self.frames) % SUBSAMPLE if subsampled else len(values)
        finite = bool(rows[1].max() < np.inf) and (values.itemsize == 4 or bool(abs(rows[2:]).max() < LARGEST))
        self.add(FrameSums(len(values), rows, flat, [values[first::SUBSAMPLE].copy()], finite))

    def add(self, chunk: "FrameSums") -> None:
        if not chunk.finite:
            raise BadItem(NOT_FINITE)
        rows = chunk.rows
        if self.frames:
            if rows.shape != self.rows.shape:
                raise BadItem("the width of its features changes along the way")
            both = np.stack([self.rows, rows], axis=1)
            pooled = Moments.pooled(np.array([self.frames, chunk.frames]), both[0], both[1])
            rows = np.stack([pooled.mean, pooled.m2, both[2].min(axis=0), both[3].max(axis=0)])
        (sampled,) = chunk.sampled
        thinning = self.stride // SUBSAMPLE
        if thinning > 1:
            sampled = sampled[-self.frames // SUBSAMPLE % thinning :: thinning].copy()
        self.sampled.append(sampled)
        self.frames += chunk.frames
        self.flat_frames += chunk.flat_frames
        self.rows = rows
        if self.frames * rows.shape[1] > _MOST_SAMPLED_VALUES * self.stride:
            self.sampled = [np.concatenate(self.sampled)[::2].copy()]
            self.stride *= 2
