"""What every statistic offers. `stats/table.py` lists them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from typing_extensions import Self

from featstats_pl.base.arrays import Array, Float64, Int64

if TYPE_CHECKING:  # opening a result needs only NumPy
    from featstats_pl.config.schema import Config
    from featstats_pl.stats.marks import Marks
    from featstats_pl.stats.sums import FrameSums
    from featstats_pl.stats.utterance import Utterance


@dataclass
class Options:
    """What the statistics know of the run. Each process has its own."""

    config: "Config"
    axis: dict[str, Any] | None  # the front end's
    built: dict[str, Any] = field(default_factory=dict)  # for what is costly to make, such as a tokenizer


@dataclass(frozen=True)
class SummedBatch:
    """N whole utterances of one output, each as a few sums."""

    utterances: list["Utterance"]
    sums: list["FrameSums"]
    frames: Int64  # [N]
    rows: Float64  # [N, 4, D]: mean, M2, minimum, maximum
    marks: "Marks"  # takes the ids of those that a statistic finds something in
    measures: list[Array] = field(default_factory=list)  # kept by `utterances.measures`, which two statistics call

    @property
    def variances(self) -> Float64:
        """[N, D]."""
        return self.rows[:, 1] / self.frames[:, None]

    @property
    def bounds(self) -> tuple[Float64, Float64]:
        """(minimum, maximum), each [D]. Adding zero turns -0.0 into 0.0, or the order would choose between them."""
        return self.rows[:, 2].min(axis=0) + 0.0, self.rows[:, 3].max(axis=0) + 0.0


class Statistic(ABC):
    """Made empty. Merging gives the same bits in any order and grouping, which ranks, parts and resuming rely on.

    Most are updated from a `SummedBatch`. One that `needs_frames` is made afresh for each utterance, shown its frames,
    and merged once the utterance is known to be whole.
    """

    needs_frames: ClassVar[bool] = False
    when_absent: ClassVar[dict[str, Any]] = {}  # what stats.json holds for a run without it

    @classmethod
    @abstractmethod
    def is_chosen(cls, config: "Config") -> bool: ...

    def update(self, batch: SummedBatch, options: Options) -> None:  # noqa: B027
        pass

    def see(self, frames: Array, options: Options) -> None:  # noqa: B027
        """The utterance's next frames, [frames, D]. May raise `BadItem`."""

    def end_utterance(self, options: Options) -> None:  # noqa: B027
        """May raise `BadItem`."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Leaves `other` as it is, and shares nothing with it that later changes."""

    def settle(self) -> None:  # noqa: B027
        """The result is whole: put things in a fixed order, and drop what is large and served only exact merging."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Its keys in stats.json and in saved progress."""

    @classmethod
    @abstractmethod
    def from_record(cls, record: dict[str, Any]) -> Self | None:
        """None if the record was made without it."""


class Weighable(Statistic):
    """Also kept for each source, so that a mixture's follows without reading anything again."""

    @classmethod
    @abstractmethod
    def weighted(cls, parts: list[tuple[Self, float]], frames: int) -> Self:
        """Of parts whose frames each count so many times, scaled to `frames`."""
