"""The options of one source."""

import os
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from featstats_pl.base import limits
from featstats_pl.config.augment import Augment
from featstats_pl.config.section import Section
from featstats_pl.config.values import Names, Place, Text, as_list, check_order

Column = Text | None  # its name, or its number from 1


class Columns(Section):
    """The columns of a source's rows, where the usual names do not apply."""

    audio: Column = None
    id: Column = None
    text: Column = None
    duration: Column = None
    offset: Column = None
    end: Column = None
    channel: Column = None
    speaker: Column = None
    # Of a padded array:
    mask: Column = None  # 1 marks a real frame
    padding: Column = None  # 1 marks padding
    frames: Column = None  # how many are real


def _as_axis(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "none":
        return "none"
    if not str(value).removeprefix("-").isdigit():
        raise ValueError(f"expected the number of an axis, or none, but found {value!r:.60}.")
    return value


class FilterKeys(Section):
    """Under `data`, and on a source, whose own come first."""

    min_duration: NonNegativeFloat | None = None
    max_duration: Annotated[float, Field(gt=0, allow_inf_nan=True)] | None = None
    max_transcript_len: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_order(self, "min_duration", "max_duration")
        return self

    @property
    def filters(self) -> dict[str, float]:
        """Those that are on."""
        return {name: limit for name, limit in self.given_filters.items() if limit != float("inf")}

    @property
    def given_filters(self) -> dict[str, float]:
        """A source lifts the limit under `data` with an infinite one."""
        limits = {name: getattr(self, name) for name in FilterKeys.model_fields}
        return {name: limit for name, limit in limits.items() if limit is not None}


class SourceConfig(FilterKeys):
    path: Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)]
    type: Text | None = None
    name: Text | None = None
    root: Place | None = None
    allow_pipes: bool = False
    column: Text | None = None
    columns: Columns | None = None
    subsets: Names | None = None
    pair: Text | None = None
    sample_rate: Annotated[int, Field(ge=limits.SAMPLE_RATES[0], le=limits.SAMPLE_RATES[-1])] | None = None
    key: Text | None = None
    feature_axis: Annotated[int | Literal["none"], BeforeValidator(_as_axis)] = -1
    weight: PositiveFloat | None = None
    repeat: PositiveFloat | None = None
    augment: Augment | None = None  # in place of `data.augment`

    @field_validator("augment")
    @classmethod
    def _of_waveforms(cls, augment: Augment | None) -> Augment | None:
        if augment and augment.spec_augment:
            raise ValueError("spec_augment runs in the model, on all sources alike. Put it under data.augment.")
        return augment

    @model_validator(mode="before")
    @classmethod
    def _null_axis_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if key != "feature_axis" or value is not None}

    @property
    def payload_column(self) -> str | None:
        """Which column or member holds the audio or the array. `column` is short for `columns: {audio: ...}`."""
        return self.column or (self.columns.audio if self.columns else None)

    @property
    def gives_axis(self) -> bool:
        """An explicit -1 reads the same frames as the default, but needs no proof from the arrays."""
        return "feature_axis" in self.model_fields_set


Sources = Annotated[
    list[SourceConfig],
    BeforeValidator(
        lambda value: [{"path": one} if isinstance(one, str | os.PathLike) else one for one in as_list(value)]
    ),
]
