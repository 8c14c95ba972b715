"""The schedule for listed sources: choose the tasks, reuse saved progress, and read the rest."""

import logging
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from featstats_pl.base.digests import digest
from featstats_pl.base.errors import FeatstatsError, counted
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.data.content import LOST
from featstats_pl.data.survey import Survey, survey
from featstats_pl.data.task import Task
from featstats_pl.data.verifying import digests_now
from featstats_pl.io.staging import PRIVATE, Written, writing_to
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.dump.formats import DUMP_FORMATS
from featstats_pl.passes.dump.labels import DumpLabels
from featstats_pl.passes.dump.layout import Boundaries, DumpLayout, refuse_strays
from featstats_pl.passes.dump.shards import Dump
from featstats_pl.passes.inputs import inputs_record
from featstats_pl.passes.resume.keys import saved_progress_of
from featstats_pl.passes.resume.row_store import RowStore
from featstats_pl.passes.resume.saved import Journal, SavedProgress
from featstats_pl.passes.schedules.base import Round, Schedule
from featstats_pl.passes.schedules.selection import (
    draw_utterances,
    in_stretches,
    of_dump_part,
    of_part,
    worth_splitting,
)
from featstats_pl.stats.marks import FILTERED
from featstats_pl.stats.tally import Tally

log = logging.getLogger(__name__)


def _check_shared_folder(folder: Path, ranks: Ranks, *, needed: bool) -> None:
    if ranks.size == 1:
        return
    probe = folder / PRIVATE / ranks.broadcast(f"probe-{uuid.uuid4().hex}")
    if ranks.is_first:
        with writing_to(folder):
            probe.touch()
    ranks.barrier()
    shared = all(ranks.all_gather(probe.exists()))
    probe.unlink(missing_ok=True)
    if not shared and needed:
        raise FeatstatsError(f"dump needs {folder} to be one folder for all nodes. Without one, run a --part on each.")
    if not shared:
        log.warning(
            "%s is not shared by all nodes. The result will be right, but only the first node's work can resume.",
            folder,
        )


class WholeCorpus(Schedule):
    """Or a part of it, or `stats.max_utterances` of it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        job, ranks = self.job, self.ranks
        self._before_reading = Tally()  # what the survey drops
        self._sample: dict[str, Any] | None = None
        self._survey: str | None = None  # a digest of what it found, on which the parts of a job must agree
        self._dump: Dump | None = None
        self._boundaries: Boundaries | None = None
        if job.dumping and ranks.is_first:
            refuse_strays(job, self.prepared.reader.outputs)
        with writing_to(job.folder):  # for the digests, which the parts of a job share
            Path(job.config.output.dir, PRIVATE).mkdir(parents=True, exist_ok=True)
        _check_shared_folder(job.folder, ranks, needed=job.dumping)
        folder = ranks.broadcast(saved_progress_of(job, self.prepared) if ranks.is_first else None)
        assert folder is not None
        self.rows = RowStore(job.folder, folder)
        self._saved = SavedProgress(folder, self.rows, job.config.output.table, self.prepared.reader.skip_bad)
        self._journal = Journal(folder, self.rows.name)
        self._lost: list[Task] = []

        tasks = self._choose_tasks()
        if ranks.is_first:
            self._take_over_earlier_progress(tasks)
        saved_keys = ranks.broadcast(self._saved.keys() if ranks.is_first else set())
        split = worth_splitting(tasks, saved_keys)
        self._tasks = [one for n, task in enumerate(tasks) for one in (in_stretches(task) if n in split else [task])]
        ranks.require_same({"inputs": [task.key for task in self._tasks]})
        begun = [task for task in self._tasks if task.key in saved_keys]
        contents = dict(zip((task.key for task in begun), self._digests(begun, ranks), strict=True))
        self._to_do = ranks.broadcast(self._restore(contents) if ranks.is_first else [])
        self._labels = self._listed_labels()

    def _listed_labels(self) -> DumpLabels | None:
        if not (self._dump and self._dump.format.labelled):
            return None
        self.progress.begin("Listing labels", None)
        labels = DumpLabels(self._dump.label_folder, self._tasks, self.prepared, self.ranks, self.workers)
        self.progress.end()
        return labels

    @property
    def tasks(self) -> list[Task]:
        return self._tasks

    def _digests(self, tasks: list[Task], ranks: Ranks) -> list[str]:
        start_method = self.job.config.data.start_method
        if not tasks:
            return []
        self.progress.begin("Checking saved progress", None)
        found = digests_now(self.prepared.bare_reader, tasks, ranks, workers=self.workers, start_method=start_method)
        self.progress.end()
        return found

    def _take_over_earlier_progress(self, tasks: list[Task]) -> None:
        folder = self._saved.folder
        earlier = any(not other.suffix for other in folder.parent.glob("*"))
        if earlier and not self.job.recompute and not any(folder.glob("*.tasks")):
            from featstats_pl.migrations.progress import carry_over

            with writing_to(folder):
                carry_over(folder, tasks, self.prepared, self._dump, lambda some: self._digests(some, Ranks()))

    def _surveyed(self, *, filtered: bool) -> Survey:
        reader = self.prepared.reader
        self.progress.begin("Counting utterances", None)
        how = {"workers": self.workers, "start_method": self.job.config.data.start_method}
        found = survey(reader if filtered else reader.unfiltered(), self.prepared.plan.shards, self.ranks, **how)  # type: ignore[arg-type]
        self.progress.end()
        return found

    def _choose_tasks(self) -> list[Task]:
        job, prepared, part = self.job, self.prepared, self.job.part
        tasks, most = [Task(shard) for shard in prepared.plan.shards], job.config.stats.max_utterances
        if most or job.dumping:
            found = self._surveyed(filtered=bool(most))
            masks, self._before_reading.skips = found.kept, found.lost
            self._lost = [task for task in tasks if task.shard not in masks]
            tasks = [Task(shard) for shard in masks]
            if most:
                prepared.excluded.check(found.exclusion_matches)
            self._survey = digest([(shard.outline, len(mask), int(mask.sum())) for shard, mask in masks.items()])
        if most and (draw := draw_utterances(masks, most, job.config.data.seed, prepared.mixture)):
            tasks, self._sample = draw.tasks, draw.record
            self._before_reading.marks.add(f"{FILTERED}before sampling", [], draw.filtered)
        if not job.dumping:
            return of_part(tasks, part) if part else tasks
        layout = DumpLayout({shard: len(mask) for shard, mask in masks.items()}, job.dump_shards)
        if DUMP_FORMATS[job.config.dump.format].labelled:
            self._boundaries = Boundaries(layout, job)
            keeps_them = self.ranks.is_first and not job.recompute
            layout.starts = self.ranks.broadcast(self._boundaries.starts() if keeps_them else layout.starts)
            self._survey = digest(self._survey, layout.starts)
        self._dump = Dump(layout, job, prepared, self._saved.folder)
        self.pieces = self._dump.pieces
        return of_dump_part(tasks, layout, part) if part else tasks

    def _restore(self, contents: dict[str, str]) -> list[int]:
        """On rank 0. Returns the numbers of the tasks still to do."""
        tasks, totals = self._tasks, self.totals
        usable = [task for task in tasks if task.key in contents]
        with writing_to(self.job.folder):
            usable = self._dump.take_stock(usable, contents) if self._dump else usable
        self._saved.restore(usable, contents, totals)
        covered = totals.contents
        if covered:
            done = f"{len(covered):,} of {len(tasks):,} shards ({counted(totals.utterances, 'utterance')})"
            log.info("Reused saved progress for %s. --recompute reads everything again.", done)
        elif self._saved.other_settings_exist() and not self.job.recompute:
            log.info("Saved progress is not reused: it is for another front end, other filters or other statistics.")
        return [number for number, task in enumerate(tasks) if task.key not in covered]

    def rounds(self) -> Iterator[Round]:
        yield Round("Reading", [self._tasks[number] for number in self._to_do])

    def finished(self, task: Task, tally: Tally) -> None:
        self._journal.add(tally)

    def complete(self, result: StoredResult) -> None:
        tasks = self._tasks
        if not result.part or result.part[0] == 0:
            self._before_reading.contents = {task.key: LOST for task in self._lost}
            result.tally.merge(self._before_reading)
            tasks = tasks + self._lost
        result.sample = self._sample
        result.inputs = {**inputs_record(self.prepared.plan, tasks, result.tally.contents), "survey": self._survey}
        sampled = self.job.config.stats.max_utterances  # and so was checked by its survey
        self.prepared.check_exclusion(result.tally, all_seen=not result.part and not sampled)

    def more_files(self, result: StoredResult) -> dict[str, Written | None]:
        with writing_to(self.job.folder):
            return self._dump.join(self._tasks, result.tally.contents, self._labels) if self._dump else {}

    def published(self) -> None:
        self._journal.close()
        if not self._sample:
            self._saved.tidy(self._tasks, self.totals.contents)
        with writing_to(self.job.folder):
            if self._dump:
                self._dump.finish()
            if self._boundaries:
                self._boundaries.save()

    def close(self) -> None:
        super().close()
        self._journal.close()
