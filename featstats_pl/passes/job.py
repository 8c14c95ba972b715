"""What a pass is asked to do, and where it runs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from featstats_pl.base.errors import ConfigError
from featstats_pl.config.combinations import check_splitting
from featstats_pl.config.schema import Config
from featstats_pl.output.folder.publish import checked_formats, refuse_clashes
from featstats_pl.output.formats.writers import Files
from featstats_pl.output.merge import PARTS
from featstats_pl.output.public_result import Result
from featstats_pl.output.report.page import REPORT_FILE
from featstats_pl.stats.tally import Tally

if TYPE_CHECKING:  # a config is checked before torch is imported
    import torch

    from featstats_pl.cluster.ranks import Ranks
    from featstats_pl.data.pipeline import Pipeline
    from featstats_pl.data.reader import Task
    from featstats_pl.passes.progress_bar import Progress
    from featstats_pl.passes.resume.row_store import RowStore


class GivenLoader(NamedTuple):
    """The user's loader, where the config does not name its data module."""

    make: Callable[["Run"], Any]
    description: dict[str, Any]


@dataclass(frozen=True)
class Job:
    config: Config
    dumping: bool = False
    part: tuple[int, int] | None = None
    recompute: bool = False
    writes: bool = True
    loader: GivenLoader | None = None
    schedule: Callable[["Run"], "Schedule"] | None = None  # in place of the one that the config calls for
    config_file: str | None = None

    @property
    def folder(self) -> Path:
        """Where its result and saved progress go."""
        output = Path(self.config.output.dir)
        return output / PARTS / f"{self.part[0]}_{self.part[1]}" if self.part else output

    @property
    def dump_shards(self) -> int:
        return self.part[1] if self.part else self.config.dump.shards

    def check(self) -> None:
        checked_formats(self.config.output.formats or [], "output.formats")
        data = self.config.data
        if not (data.sources or data.class_path or self.loader):
            raise ConfigError("data.sources is empty. List the data, or give data.class_path.")
        if self.part or self.dumping:
            check_splitting(self.config, dumping=self.dumping)


@dataclass(frozen=True)
class Run:
    """A job on one rank."""

    job: Job
    pipeline: "Pipeline"
    ranks: "Ranks"
    device: "torch.device"
    trainer: Any  # for the user's data module, which may ask it for the rank and the world size
    progress: "Progress"
    totals: Tally  # this rank's accumulators; after the all-reduce, on rank 0, everybody's
    workers: int
    result: Result  # its provenance from the start, and its tally at the end
    started: float  # by time.perf_counter

    @property
    def input_files(self) -> list[str]:
        """Those that the result's provenance does not name."""
        places = [place for source in self.pipeline.sources for place in source.places]
        return [*places, self.job.config_file] if self.job.config_file else places

    def check_folder(self) -> None:
        """Only with the front end built are the files' names known, and whether a dump there is of the same one."""
        job = self.job
        outputs = self.pipeline.reader.outputs
        numbers = [job.part[0]] if job.part else range(job.dump_shards)
        stems = [f"{job.config.dump.prefix}{number}_{job.dump_shards}" for number in numbers if job.dumping]
        shards = [
            os.path.relpath(Path(job.config.output.dir, output, stem + suffix), job.folder)
            for output in outputs
            for stem in stems
            for suffix in (".npy", ".len")
        ]
        report_file = REPORT_FILE if job.config.output.report else None
        refuse_clashes(
            self.result, job.folder, outputs, report_file=report_file, shards=shards, inputs=self.input_files
        )


class Round(NamedTuple):
    label: str
    tasks: list["Task"]
    shared: bool = (
        True  # all ranks have these tasks and deal them out. If not, this rank reads its own, without workers
    )


class Schedule(ABC):
    """Which tasks come next: the whole corpus, a sample, the user's loader, or a trial."""

    gives_result = True
    pieces: Path | None = None  # where a dump's features go

    def __init__(self, run: Run) -> None:
        self.run = run
        self.rows: RowStore | None = None  # for a schedule whose result is written
        if run.job.writes and run.ranks.is_first:  # before anything is read
            run.check_folder()

    @abstractmethod
    def rounds(self) -> Iterator[Round]:
        """On every rank. Each round's tasks are finished before the next is asked for."""

    def finished(self, task: "Task", tally: Tally) -> None:
        self.run.totals.merge(tally, task.shard.source)

    def complete(self, result: Result) -> None:  # noqa: B027
        """On rank 0, after the all-reduce: add what only the schedule knows."""

    def more_files(self, result: Result) -> Files:
        """Published together with the result. No later run removes them."""
        return {}

    def published(self) -> None:  # noqa: B027
        pass

    def close(self) -> None:
        """Also after a failure."""
        if self.rows:
            self.rows.close()
