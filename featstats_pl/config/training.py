"""The keys under `data` that only training uses."""

from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from featstats_pl.config.augment import Augment, ClassSpec
from featstats_pl.config.augment import SpecAugmentConfig as SpecAugmentConfig  # pickled models find it here
from featstats_pl.config.section import Section
from featstats_pl.config.source import Sources
from featstats_pl.config.values import Names, Text


class TrainingKeys(Section):
    val_sources: Sources = Field(default_factory=list)
    val_separate: bool = False
    val_filters: bool = True
    test_sources: Sources = Field(default_factory=list)
    predict_sources: Sources = Field(default_factory=list)
    batch_size: PositiveInt | None = 32
    batch_duration: PositiveFloat | None = None
    fields: Names = Field(default_factory=list)
    tokenizer: Text | ClassSpec | None = None
    waveforms: bool = False
    open_streams: PositiveInt = 4
    augment: Augment = Field(default_factory=Augment)

    @model_validator(mode="before")
    @classmethod
    def _default_batch_size(cls, given: Any) -> Any:
        """Beside `batch_duration`, a size limits only if it is given."""
        if not isinstance(given, dict) or given.get("batch_size") is not None:
            return given
        if given.get("batch_duration") is not None:
            return {**given, "batch_size": None}
        return {key: value for key, value in given.items() if key != "batch_size"}
