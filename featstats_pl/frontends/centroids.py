"""Frames to the numbers of their nearest centroids."""

import numpy as np
import xxhash

from featstats_pl.base.arrays import Array, Float32, Int64


class Centroids:
    def __init__(self, values: Float32) -> None:
        """values [K, D]."""
        self.values = values
        self.count = len(values)
        self.digest = xxhash.xxh3_128_hexdigest(values.tobytes())

    def ids_of(self, frames: Array) -> Int64:
        """frames [T, D] to [T, 1]."""
        distances = np.square(self.values).sum(axis=1) - 2 * frames.astype(np.float64) @ self.values.T
        return np.asarray(distances.argmin(axis=1, keepdims=True), np.int64)
