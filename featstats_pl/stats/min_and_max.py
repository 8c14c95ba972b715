"""Each bin's minimum and maximum."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from featstats_pl.base.arrays import Float64
from featstats_pl.stats.statistic import Options, Statistic, SummedBatch

if TYPE_CHECKING:
    from featstats_pl.config.schema import Config


@dataclass(eq=False)
class MinAndMax(Statistic):
    bounds: tuple[Float64, Float64] | None = None  # each [D]
    when_absent: ClassVar[dict[str, Any]] = {"min": None, "max": None}

    @classmethod
    def is_chosen(cls, config: "Config") -> bool:
        return config.stats.of_values

    def update(self, batch: SummedBatch, options: Options) -> None:
        self.merge(MinAndMax(batch.bounds))

    def merge(self, other: "MinAndMax") -> None:
        if other.bounds:
            low, high = self.bounds or other.bounds
            self.bounds = np.minimum(low, other.bounds[0]), np.maximum(high, other.bounds[1])

    def record(self) -> dict[str, Any]:
        return {"min": self.bounds[0], "max": self.bounds[1]} if self.bounds else self.when_absent

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "MinAndMax | None":
        if record.get("min") is None:
            return None
        low, high = (np.asarray(record[name], np.float64) for name in ("min", "max"))
        if not low.shape == high.shape == np.shape(record["mean"]) or not np.isfinite([low, high]).all():
            raise ValueError("min, max and mean do not fit together")
        return cls((low, high))
