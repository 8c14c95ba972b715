"""What every schedule offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from featstats_pl.cluster.ranks import Ranks
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.task import Task
from featstats_pl.io.staging import Written
from featstats_pl.output.formats.writers import Files
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.job import Job
from featstats_pl.passes.progress_bar import Progress
from featstats_pl.passes.resume.row_store import RowStore
from featstats_pl.stats.tally import Tally


class Round(NamedTuple):
    label: str
    tasks: list[Task]
    # All ranks have these tasks and deal them out. If not, this rank reads its own, without workers.
    shared: bool = True


@dataclass(eq=False)
class Schedule(ABC):
    """Which tasks come next: the whole corpus, a sample, the user's loader, or a trial."""

    job: Job
    prepared: PreparedData
    ranks: Ranks
    progress: Progress
    totals: Tally  # this rank's accumulators. Saved progress goes into them before anything is read
    trainer: Any  # for the user's data module

    def __post_init__(self) -> None:
        self.workers = self.prepared.workers(self.ranks.on_this_node())
        self.rows: RowStore | None = None  # for a schedule whose result is written
        self.pieces: Path | None = None  # where a dump's features go

    @abstractmethod
    def rounds(self) -> Iterator[Round]:
        """On every rank. Each round's tasks are finished before the next is asked for."""

    def finished(self, task: Task, tally: Tally) -> None:  # noqa: B027
        pass

    def complete(self, result: StoredResult) -> None:  # noqa: B027
        """On rank 0, after the all-reduce: add what only the schedule knows."""

    def more_files(self, result: StoredResult) -> dict[str, Written | None]:
        """Published together with the result. No later run removes them. None is a file that stays as it is."""
        return {}

    def format_files(self, result: StoredResult) -> Files:
        """Those of the formats that take more than the result. They are replaced with it."""
        return {}

    def published(self) -> None:  # noqa: B027
        pass

    def close(self) -> None:
        """Also after a failure."""
        if self.rows:
            self.rows.close()
