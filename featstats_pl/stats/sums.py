"""Summing one utterance. It joins a tally only once it is known to be whole."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from featstats_pl.arrays import Array, Float64, Int64
from featstats_pl.errors import BadItem, FeatstatsError
from featstats_pl.stats.kernels import summarize
from featstats_pl.stats.moments import Moments
from featstats_pl.streams import joined

SUBSAMPLE = 32  # the histograms see every this many frames
_FIRST_SAMPLED = 7  # the very first frames are mostly padding
_MOST_SAMPLED_VALUES = 1 << 20
_CODE_ERROR = 0.05  # lilcom stores whole numbers inexactly

Tokenizer = Callable[[Int64], Any]


def for_kernels(values: Array) -> Array:
    """One of the two forms that the kernels are compiled for."""
    dtype = np.float32 if values.dtype.kind == "f" and values.itemsize <= 4 else np.float64
    view = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view


class FrameSums:
    def __init__(self, subsampled: bool) -> None:
        self.frames = self.flat_frames = 0
        self.rows: Float64 = np.empty((4, 0))  # mean, M2, minimum, maximum
        self.sampled: list[Array] = []
        self.stride = SUBSAMPLE if subsampled else 0

    def add(self, values: Array) -> None:
        """values [frames, D]."""
        values, rows = for_kernels(values), np.empty((4, values.shape[1]))
        self.flat_frames += summarize(values, rows)
        if not rows[1].sum() < np.inf:
            raise BadItem("its features are not finite (NaN or infinity)")
        if self.frames:
            if rows.shape != self.rows.shape:
                raise BadItem("the width of its features changes along the way")
            both = np.stack([self.rows, rows], axis=1)
            pooled = Moments.pooled(np.array([self.frames, len(values)]), both[0], both[1])
            rows = np.stack([pooled.mean, pooled.m2, both[2].min(axis=0), both[3].max(axis=0)])
        if self.stride:
            self.sampled.append(values[(_FIRST_SAMPLED - self.frames) % self.stride :: self.stride].copy())
        self.frames, self.rows = self.frames + len(values), rows
        if self.stride and self.frames * values.shape[1] > _MOST_SAMPLED_VALUES * self.stride:
            self.sampled, self.stride = [joined(self.sampled)[::2].copy()], 2 * self.stride


class CodeSums:
    def __init__(self, column: int) -> None:
        self.column, self.frames = column, 0
        self._codes: list[Int64] = []

    def add(self, values: Array) -> None:
        """values [frames, codebooks]."""
        if self.column >= values.shape[1]:
            raise FeatstatsError(
                f"stats.tokens.column is {self.column}, from 0, but the codes have {values.shape[1]} columns."
            )
        codes = values[:, self.column]
        if codes.dtype.kind == "f":
            if not (np.isfinite(codes).all() and abs(codes - np.rint(codes)).max() <= _CODE_ERROR):
                raise BadItem("its values are not whole numbers, so they are not codes")
            codes = np.rint(codes)
        self._codes.append(codes.astype(np.int64))
        self.frames += len(codes)

    def counts(self, tokenizer: Tokenizer | None) -> Counter[int]:
        tokens = joined(self._codes)
        if tokenizer is not None:
            try:
                given = tokenizer(tokens)
                tokens = np.asarray(given if hasattr(given, "__len__") else list(given))
            except Exception as error:
                raise BadItem(f"the tokenizer raised {type(error).__name__}: {error}") from None
            if tokens.size and tokens.dtype.kind not in "iu":
                raise FeatstatsError(f"stats.tokens.tokenizer must return integer ids, but gave {given!r:.80}.")
        ids, counts = np.unique(tokens, return_counts=True)
        return Counter(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
