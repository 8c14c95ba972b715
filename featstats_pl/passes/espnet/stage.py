"""The schedules of a job that writes ESPnet's train/ and valid/."""

import logging
from collections.abc import Iterator

from featstats_pl.base.errors import FeatstatsError, counted, first_few
from featstats_pl.output.folder.ownership import Ownership
from featstats_pl.output.formats import writers
from featstats_pl.output.result import StoredResult
from featstats_pl.passes.espnet.speech_shapes import ShardShapes, speech_shapes
from featstats_pl.passes.espnet.splits import TRAIN, VALID, listed_utterances, splits_of
from featstats_pl.passes.espnet.text_shapes import TextShapes, text_shapes_of
from featstats_pl.passes.preflight import input_files
from featstats_pl.passes.schedules.base import Round, Schedule
from featstats_pl.passes.schedules.dry_run import DryRun
from featstats_pl.passes.schedules.whole import WholeCorpus
from featstats_pl.stats.guards import Losses, check_losses

log = logging.getLogger(__name__)

_STATISTICS = f"{TRAIN}/feats_stats.npz"


def _shape_files(split: str, shapes: dict[str, str], tokens: dict[str, int], text: TextShapes | None) -> writers.Files:
    """`tokens` gives the order, and `shapes` which utterances are left."""
    ids = [name for name in tokens if name in shapes]
    files = {"speech_shape": (f"{name} {shapes[name]}\n" for name in ids)}
    if text:
        files["text_shape"] = (f"{name} {tokens[name]}\n" for name in ids)
        files[f"text_shape.{text.token_type}"] = (f"{name} {tokens[name]},{text.vocabulary}\n" for name in ids)
    return {f"{split}/{file}": map(str.encode, lines) for file, lines in files.items()}


def _judge_validation(shards: list[ShardShapes], max_bad_share: float | None) -> None:
    """As the pass judges the training data."""
    kept = sum(len(shard.shapes) for shard in shards)
    skips = [skip for shard in shards for skip in shard.skips]
    bad = [f"{skip.place}: {skip.reason}" for skip in skips if skip.kind != "empty"]
    losses = Losses(items=kept + len(skips), bad=len(bad), example=bad[0] if bad else "")
    check_losses({"data.val_sources": losses}, max_bad_share)
    if skips:
        examples = first_few((f"{skip.id} ({skip.reason})" for skip in skips), 3)
        log.warning("%s/ leaves out %s: %s.", VALID, counted(len(skips), "skipped utterance"), examples)
    if not kept:
        raise FeatstatsError("No utterance of data.val_sources is left. To lift the filters: data.val_filters=false")


class _ListingTheSplits(Schedule):
    """Finds the faults that show without any audio."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._splits = splits_of(self.prepared)
        self.ranks.require_same({split.key: split.plan.order for split in self._splits.values()})
        if self.ranks.is_first:
            self._list()
        self.ranks.barrier()

    def _list(self) -> None:
        config = self.job.config
        self._text = text_shapes_of(config)
        names = [name for split in self._splits for name in _shape_files(split, {}, {}, self._text)]
        Ownership(self.job.folder, input_files(self.job, self.prepared)).refuse_clashes([_STATISTICS, *names])
        self._tokens = {
            name: listed_utterances(split, self._text, config.output.dir) for name, split in self._splits.items()
        }
        if not self._text:
            log.warning("No text_shape is written. For ESPnet's recipes, set output.token_type and output.token_list.")


class EspnetDryRun(_ListingTheSplits, DryRun):
    pass


class EspnetStage(_ListingTheSplits, WholeCorpus):
    def rounds(self) -> Iterator[Round]:
        self._shapes = {VALID: self._measured(VALID)}
        yield from super().rounds()
        self._shapes[TRAIN] = self._measured(TRAIN)

    def _measured(self, split: str) -> dict[str, str]:
        self.progress.begin(f"Shapes of {split}/", None)
        shards = speech_shapes(split, self._splits[split], self)
        self.progress.end()
        if split == VALID and self.ranks.is_first:
            _judge_validation(shards, self.job.config.data.max_bad_share)
        return {name: shape for shard in shards for name, shape in shard.shapes.items()}

    def format_files(self, result: StoredResult) -> writers.Files:
        train = self._shapes[TRAIN]
        for skip in result.tally.skips:  # some faults show only in the features
            train.pop(skip.id, None)
        if len(train) != result.utterances:
            raise FeatstatsError(
                f"The statistics are of {result.utterances:,} utterances, but a second reading found {len(train):,}. "
                "Run it again once the data no longer changes."
            )
        (statistics,) = writers.espnet(result.moments, {}).values()
        files: writers.Files = {_STATISTICS: statistics}
        for split, shapes in self._shapes.items():
            files |= _shape_files(split, shapes, self._tokens[split], self._text)
        return files
