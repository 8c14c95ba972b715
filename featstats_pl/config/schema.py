"""Every config key. docs/config.md describes them, and a test keeps the two in step."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from featstats_pl.formats.table import check_format_names
from featstats_pl.frontends.options import FrontEndOptions, form_of
from featstats_pl.strict import Section


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _comma_separated(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else _as_list(value)


def _ordered(section: Section, low: str, high: str) -> None:
    lowest, highest = getattr(section, low), getattr(section, high)
    if lowest is not None and highest is not None and lowest > highest:
        raise ValueError(f"{low} ({lowest:g}) is above {high} ({highest:g}).")


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int or isinstance(value, os.PathLike) else value


Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1, pattern=r"^[^\x00]*$")]
Place = Annotated[Text, AfterValidator(os.path.expanduser)]
Names = Annotated[list[Text], BeforeValidator(_comma_separated)]
Share = Annotated[float, Field(ge=0, le=1)]
Arguments = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


class SourceConfig(Section):
    path: Annotated[list[Text], BeforeValidator(_as_list), Field(min_length=1)]
    type: Text | None = None
    name: Text | None = None
    root: Place | None = None
    allow_pipes: bool = False
    column: Text | None = None
    subsets: Names | None = None
    pair: Text | None = None
    key: Text = "audio_z"


Sources = Annotated[
    list[SourceConfig],
    BeforeValidator(
        lambda value: [{"path": one} if isinstance(one, str | os.PathLike) else one for one in _as_list(value)]
    ),
]


class Speed(Section):
    min_rate: PositiveFloat = 0.85
    max_rate: PositiveFloat = 1.15
    p: Share = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        _ordered(self, "min_rate", "max_rate")
        return self


class TrimSilence(Section):
    threshold_db: float = Field(-60.0, lt=0)


class Noise(Section):
    path: Text
    min_snr_db: float = 0.0
    max_snr_db: float = 30.0
    p: Share = 0.25

    @model_validator(mode="after")
    def _check(self) -> Self:
        _ordered(self, "min_snr_db", "max_snr_db")
        return self


class SpecAugmentConfig(Section):
    freq_masks: NonNegativeInt = 2
    min_freq: NonNegativeInt = 0
    max_freq: NonNegativeInt = 20
    time_masks: NonNegativeFloat = 10
    min_time: NonNegativeFloat = 0
    max_time: NonNegativeFloat = 0.03

    @model_validator(mode="after")
    def _check(self) -> Self:
        _ordered(self, "min_freq", "max_freq")
        return self


class Augment(Section):
    speed: Speed | None = None
    trim_silence: TrimSilence | None = None
    noise: Noise | None = None
    spec_augment: SpecAugmentConfig | None = None


BatchKey = Annotated[
    int | str, BeforeValidator(lambda key: int(key) if isinstance(key, str) and key.lstrip("-").isdigit() else key)
]


class BatchConfig(Section):
    values: BatchKey = 0
    lengths: BatchKey | None = 1
    layout: Literal["BT", "BTD", "BDT"]
    sample_rate: PositiveInt | None = None


class DataConfig(Section):
    sources: Sources = Field(default_factory=list)
    min_duration: NonNegativeFloat | None = None
    max_duration: Annotated[float, Field(gt=0, allow_inf_nan=True)] | None = None
    max_transcript_len: PositiveInt | None = None
    seed: NonNegativeInt = 42
    num_workers: Literal["auto"] | NonNegativeInt = "auto"
    start_method: Literal["fork", "spawn", "forkserver"] | None = None
    frontend_on: Literal["auto", "workers", "device"] = "auto"
    on_error: Literal["fail", "skip"] = "fail"
    max_bad_share: Share | None = None
    val_sources: Sources = Field(default_factory=list)
    batch_size: PositiveInt = 32
    augment: Augment = Field(default_factory=Augment)
    class_path: Text | None = None
    init_args: Arguments = Field(default_factory=dict)
    stats_args: Arguments = Field(default_factory=dict)
    batch: BatchConfig | None = None
    allow_random: bool = False
    allow_repeats: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        _ordered(self, "min_duration", "max_duration")
        return self

    @property
    def filters(self) -> dict[str, float]:
        """Those that are on."""
        limits = {name: getattr(self, name) for name in ("min_duration", "max_duration", "max_transcript_len")}
        return {name: limit for name, limit in limits.items() if limit not in (None, float("inf"))}


class ClassSpec(Section):
    class_path: Text
    init_args: Arguments = Field(default_factory=dict)


class TokensConfig(Section):
    column: NonNegativeInt = 0
    tokenizer: Text | ClassSpec | None = None
    vocabulary: Place | None = None
    min_count: NonNegativeInt = 1


class StatsConfig(Section):
    group_by: Text | None = None
    max_utterances: PositiveInt | None = None
    tolerance: Annotated[float, Field(gt=0, lt=1)] | None = None
    tokens: TokensConfig | None = None


class OutputConfig(Section):
    dir: Place = "stats"
    formats: Names | None = None
    report: bool = True

    @field_validator("formats")
    @classmethod
    def _known(cls, names: list[str] | None) -> list[str] | None:
        check_format_names(names or [])
        return names


class DumpConfig(Section):
    shards: PositiveInt = 1
    prefix: str = Field(default="", pattern=r"^[^/\\]*$")


class TrainerConfig(Section):
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: Literal["auto"] | PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] = "auto"
    num_nodes: PositiveInt = 1

    @field_validator("devices", mode="before")
    @classmethod
    def _lightning_spellings(cls, devices: Any) -> Any:
        if devices in (-1, "-1"):
            return "auto"
        return _comma_separated(devices) if isinstance(devices, str) and "," in devices else devices


class Config(Section):
    data: DataConfig
    frontend: FrontEndOptions | None = None
    stats: StatsConfig = Field(default_factory=StatsConfig)
    output: OutputConfig = Field(default_factory=OutputConfig)
    dump: DumpConfig = Field(default_factory=DumpConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)

    @field_validator("frontend", mode="before")
    @classmethod
    def _in_its_form(cls, given: Any) -> Any:
        given = {"preset": given} if isinstance(given, str) else given
        return form_of(given).model_validate(given) if isinstance(given, dict) else given
