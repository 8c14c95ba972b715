"""Every config key. docs/config.md describes them, and a test keeps the two in step."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from featstats_pl.config.augment import Augment, ClassSpec
from featstats_pl.config.augment import SpecAugmentConfig as SpecAugmentConfig  # old checkpoints find it here
from featstats_pl.config.frontend import FrontEndOptions, form_of
from featstats_pl.config.section import Section
from featstats_pl.config.source import FilterKeys, Sources
from featstats_pl.config.training import TrainingKeys
from featstats_pl.config.values import Arguments, LocalPlace, Names, Place, Share, Text, as_list, comma_separated

BatchKey = Annotated[
    int | str, BeforeValidator(lambda key: int(key) if isinstance(key, str) and key.lstrip("-").isdigit() else key)
]


class BatchConfig(Section):
    values: BatchKey = 0
    lengths: BatchKey | None = 1
    layout: Literal["BT", "BTD", "BDT"]
    sample_rate: PositiveInt | None = None


class DataConfig(TrainingKeys, FilterKeys):
    sources: Sources = Field(default_factory=list)
    exclude: Annotated[list[Place], BeforeValidator(as_list)] = Field(default_factory=list)
    temperature: NonNegativeFloat | None = None
    seed: NonNegativeInt = 42
    num_workers: Literal["auto"] | NonNegativeInt = "auto"
    start_method: Literal["fork", "spawn", "forkserver"] | None = None
    frontend_on: Literal["auto", "workers", "device"] = "auto"
    on_error: Literal["fail", "skip"] = "fail"
    max_bad_share: Share | None = None
    read_timeout: PositiveFloat | None = None
    class_path: Text | None = None
    init_args: Arguments = Field(default_factory=dict)
    stats_args: Arguments = Field(default_factory=dict)
    batch: BatchConfig | None = None
    allow_random: bool = False
    allow_repeats: bool = False

    def filters_by_text(self, key: str = "sources") -> bool:
        """Whether the sources under `data.<key>` need their transcripts' lengths."""
        return any(one.max_transcript_len for one in (self, *getattr(self, key)))

    @property
    def augments(self) -> list[Augment]:
        """The one that applies to each of `sources`."""
        return [source.augment or self.augment for source in self.sources]


class TokensConfig(Section):
    column: Literal["all"] | NonNegativeInt = 0
    size: PositiveInt | None = None
    tokenizer: Text | ClassSpec | None = None
    vocabulary: Place | None = None
    min_count: NonNegativeInt = 1

    @property
    def chosen_column(self) -> int | None:
        """Where the user has named one."""
        return self.column if self.column != "all" and "column" in self.model_fields_set else None


class StatsConfig(Section):
    group_by: Text | None = None
    max_utterances: PositiveInt | None = None
    tolerance: Annotated[float, Field(gt=0, lt=1)] | None = None
    tokens: TokensConfig | None = None
    covariance: bool = False

    @property
    def of_values(self) -> bool:
        """Whether the frames are values to take means of, and not codes to count."""
        return self.tokens is None


class OutputConfig(Section):
    dir: LocalPlace = "stats"
    formats: Names | None = None
    report: bool = True
    table: bool = False
    token_type: Literal["bpe", "char", "word"] | None = None
    token_list: Place | None = None


class DumpConfig(Section):
    shards: PositiveInt = 1
    format: Literal["npy", "text", "webdataset"] = "npy"
    prefix: str = Field(default="", pattern=r"^[^/\\]*$")


class KMeansConfig(Section):
    clusters: PositiveInt | None = None
    max_passes: NonNegativeInt = 10
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 1e-3


class TrainerConfig(Section):
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: Literal["auto"] | PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] = "auto"
    num_nodes: PositiveInt = 1

    @field_validator("devices", mode="before")
    @classmethod
    def _lightning_spellings(cls, devices: Any) -> Any:
        if devices in (-1, "-1"):
            return "auto"
        return comma_separated(devices) if isinstance(devices, str) and "," in devices else devices


class Config(Section):
    data: DataConfig
    frontend: FrontEndOptions | None = None
    centroids: Place | None = None
    stats: StatsConfig = Field(default_factory=StatsConfig)
    output: OutputConfig = Field(default_factory=OutputConfig)
    dump: DumpConfig = Field(default_factory=DumpConfig)
    kmeans: KMeansConfig = Field(default_factory=KMeansConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)

    @field_validator("frontend", mode="before")
    @classmethod
    def _in_its_form(cls, given: Any) -> Any:
        given = {"preset": given} if isinstance(given, str) else given
        return form_of(given).model_validate(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _codes_are_counted(self) -> Self:
        """What this implies does not count as given, so a recorded config can be run with another front end."""
        of_codec = bool(self.frontend and self.frontend.gives_codes)
        if not (of_codec or self.centroids):
            return self
        tokens = self.stats.tokens or TokensConfig()
        if of_codec and tokens.chosen_column is None:
            tokens = TokensConfig.model_construct(tokens.model_fields_set, **{**dict(tokens), "column": "all"})
        stats = StatsConfig.model_construct(self.stats.model_fields_set, **{**dict(self.stats), "tokens": tokens})
        object.__setattr__(self, "stats", stats)
        return self
