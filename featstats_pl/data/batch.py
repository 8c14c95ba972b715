"""What a model gets."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from featstats_pl.base.arrays import Int64
from featstats_pl.data.training.examples import Example
from featstats_pl.data.training.tokenizer import Tokenizer
from featstats_pl.frontends.base import UNNAMED
from featstats_pl.frontends.transfers import pinned_if_possible
from featstats_pl.stats.tally import check_widths


class _IdWithLabels(str):
    """Lightning rebuilds a batch from its four members when it moves or casts it, so the rest travels in the ids."""

    fields: Mapping[str, Any] = {}
    targets: Int64 | None = None
    repeated = False


class Batch(NamedTuple):
    """Padded with zeros. For a front end with named outputs, `features` and `lengths` are dicts by name.

    Example:
        features, lengths, transcripts, ids = batch
        speakers = batch.fields["speaker"]
    """

    features: Any  # float32 [B, T, D]; int64 for stored integer codes; float32 [B, samples] for waveforms
    lengths: Any  # int64 [B], in frames or samples
    transcripts: list[str]  # "" where there is none
    ids: list[str]

    @property
    def fields(self) -> dict[str, list[Any]]:
        """For each name in `data.fields`, the utterances' values as the manifest has them; None where it has none."""
        rows = [getattr(name, "fields", {}) for name in self.ids]
        return {name: [row.get(name) for row in rows] for name in (rows[0] if rows else ())}

    @property
    def targets(self) -> torch.Tensor:
        """With `data.tokenizer`: int64 [B, U], padded with 0."""
        rows = self._target_rows()
        padded = np.zeros((len(rows), max(map(len, rows), default=0)), np.int64)
        for row, values in zip(padded, rows, strict=True):
            row[: len(values)] = values
        return self._beside_the_lengths(padded)

    @property
    def target_lengths(self) -> torch.Tensor:
        """int64 [B]."""
        return self._beside_the_lengths(np.array([len(row) for row in self._target_rows()], np.int64))

    @property
    def repeated(self) -> torch.Tensor:
        """bool [B]: true for an utterance that only fills a step on this rank, and so must not count in a score."""
        return self._beside_the_lengths(np.array([getattr(name, "repeated", False) for name in self.ids], bool))

    def _target_rows(self) -> list[Any]:
        rows = [getattr(name, "targets", None) for name in self.ids]
        if any(row is None for row in rows):
            raise AttributeError("A batch has targets only with data.tokenizer, and while it has its own ids.")
        return rows

    def _beside_the_lengths(self, values: Any) -> torch.Tensor:
        lengths = next(iter(self.lengths.values())) if isinstance(self.lengths, dict) else self.lengths
        return torch.from_numpy(values).to(lengths.device)

    def pin_memory(self) -> "Batch":
        features, lengths = apply_to_collection([self.features, self.lengths], torch.Tensor, pinned_if_possible)
        return self._replace(features=features, lengths=lengths)


def _id_of(example: Example, fields: Sequence[str], tokenizer: Tokenizer | None, repeated: bool) -> str:
    utterance = example.utterance
    if not (fields or tokenizer or repeated):
        return utterance.id
    name = _IdWithLabels(utterance.id)
    known = {"source": example.source, **(utterance.fields or {})}
    name.fields = {field: known.get(field) for field in fields}
    name.targets = tokenizer(utterance) if tokenizer else None
    name.repeated = repeated
    return name


def _padded(examples: list[Example], output: str) -> torch.Tensor:
    parts = [(one.values[output], one.utterance.place) for one in examples]
    longest, its_place = max(parts, key=lambda part: len(part[0]))
    dtype = np.float32 if any(values.dtype.kind == "f" for values, _ in parts) else np.int64
    padded = np.empty((len(parts), *longest.shape), dtype)
    for row, (values, place) in zip(padded, parts, strict=True):
        row[len(values) :] = 0
        if len(values):  # one of several outputs may have no frames, and then has no width
            check_widths((longest[0].size, its_place), (values[0].size, place))
            row[: len(values)] = values
    return torch.from_numpy(padded)


def collate(examples: list[Example], fields: Sequence[str], tokenizer: Tokenizer | None, *, repeated: bool) -> Batch:
    features = {name: _padded(examples, name) for name in examples[0].values}
    lengths = {name: torch.from_numpy(np.array([len(one.values[name]) for one in examples])) for name in features}
    return Batch(
        features.get(UNNAMED, features),
        lengths.get(UNNAMED, lengths),
        [example.utterance.text or "" for example in examples],
        [_id_of(example, fields, tokenizer, repeated) for example in examples],
    )
