"""The full covariance of the features."""

import base64
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from featstats_pl.base.arrays import Array, Float64, Int64
from featstats_pl.base.errors import ConfigError
from featstats_pl.base.threads import one_blas_thread
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.statistic import Options, Weighable

if TYPE_CHECKING:
    from featstats_pl.config.schema import Config

WIDEST = 1024  # a matrix is saved for every shard, and the exact sums of this one take over 10 MB


class Comoments(Moments):
    """Their `var` is the upper triangle of the covariance, row by row."""

    __slots__ = ()

    @staticmethod
    @cache
    def pairs(width: int) -> tuple[Int64, Int64]:
        rows, columns = np.triu_indices(width)
        return rows, columns


@dataclass(eq=False)
class Covariance(Weighable):
    moments: Comoments | None = None
    needs_frames: ClassVar[bool] = True
    when_absent: ClassVar[dict[str, Any]] = {"covariance": None}

    @property
    def matrix(self) -> Float64:
        """Of the population, [D, D]."""
        assert self.moments
        width = self.moments.width
        matrix, upper = np.empty((width, width)), Comoments.pairs(width)
        matrix[upper] = matrix.T[upper] = self.moments.var
        return matrix

    @classmethod
    def is_chosen(cls, config: "Config") -> bool:
        return config.stats.covariance

    def see(self, frames: Array, options: Options) -> None:
        if frames.shape[1] > WIDEST:
            raise ConfigError(f"stats.covariance takes at most {WIDEST:,} values in a frame, not {frames.shape[1]:,}.")
        distances = frames.astype(np.float64, order="C") - frames[0]
        offset = distances.mean(axis=0)
        distances -= offset
        with one_blas_thread():
            products = distances.T @ distances
        upper = np.concatenate([row[number:] for number, row in enumerate(products)])  # faster than by `pairs`
        self.merge(Covariance(Comoments(len(frames), frames[0] + offset, upper)))

    def merge(self, other: "Covariance") -> None:
        if other.moments:
            self.moments = other.moments.merged(self.moments)

    def settle(self) -> None:
        self.moments = self.moments and self.moments.without_sums()

    @classmethod
    def weighted(cls, parts: list[tuple["Covariance", float]], frames: int) -> "Covariance":
        return cls(Comoments.weighted([(part.moments, times) for part, times in parts if part.moments], frames))

    def record(self) -> dict[str, Any]:
        if not self.moments:
            return self.when_absent
        own = self.moments.record()
        if "var" in own:
            own["upper"] = base64.b64encode(own.pop("var").astype("<f8").tobytes()).decode()
        return {"covariance": own}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Covariance | None":
        if not (own := record.get("covariance")):
            return None
        if "upper" in own:
            own = {**own, "var": np.frombuffer(base64.b64decode(own["upper"]), "<f8")}
        return cls(Comoments.from_record(own))
