"""What a model gets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from featstats_pl.data.training.examples import Example
from featstats_pl.frontends.base import UNNAMED
from featstats_pl.frontends.transfers import pinned_if_possible
from featstats_pl.stats.tally import check_widths


class _IdWithFields(str):
    """Lightning rebuilds a batch from its four members when it moves or casts it, so the fields travel in the ids."""

    fields: dict[str, Any]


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

    def pin_memory(self) -> "Batch":
        features, lengths = apply_to_collection([self.features, self.lengths], torch.Tensor, pinned_if_possible)
        return self._replace(features=features, lengths=lengths)


def _id_of(example: Example, fields: Sequence[str]) -> str:
    if not fields:
        return example.utterance.id
    name = _IdWithFields(example.utterance.id)
    name.fields = {field: (example.utterance.fields or {}).get(field) for field in fields}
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


def collate(examples: list[Example], fields: Sequence[str]) -> Batch:
    features = {name: _padded(examples, name) for name in examples[0].values}
    lengths = {name: torch.tensor([len(one.values[name]) for one in examples]) for name in features}
    return Batch(
        features.get(UNNAMED, features),
        lengths.get(UNNAMED, lengths),
        [example.utterance.text or "" for example in examples],
        [_id_of(example, fields) for example in examples],
    )
