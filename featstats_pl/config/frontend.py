"""The `frontend` section in its three forms."""

import re
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from featstats_pl.base import limits
from featstats_pl.base.errors import suggest
from featstats_pl.base.redaction.secrets import without_secrets
from featstats_pl.config.presets import PRESETS
from featstats_pl.config.section import Section


def resampler_for(resampler: str, source_type: str) -> str:
    """CAIMAN has two: resampy for shards, and DALI's for the rest."""
    if resampler == "caiman":
        return "resampy" if source_type == "webdataset" else "dali"
    return resampler


class WaveformOptions(Section):
    """How decoded audio becomes the channels at one rate that a front end takes."""

    sample_rate: int = Field(16000, ge=limits.SAMPLE_RATES.start, lt=limits.SAMPLE_RATES.stop)
    channel: Literal["mix"] | NonNegativeInt = "mix"
    channels: int | None = Field(None, gt=0, le=64)
    resampler: Literal["soxr", "torchaudio", "dali", "resampy", "caiman"] = "soxr"
    dither: NonNegativeFloat = 0.0

    # Recorded only where they matter, so that a new option does not make every stored result look stale.
    LATER_OPTIONS: ClassVar[tuple[str, ...]] = ("channels",)

    @property
    def channel_count(self) -> int:
        return self.channels or 1

    @property
    def gives_codes(self) -> bool:
        """Whether its frames are entries of codebooks, which are counted and not averaged."""
        return False

    def recorded(self) -> dict[str, Any]:
        """The options that decide the pass's values, without any secrets."""
        return self.model_dump(exclude={"dither", *filter(self._goes_without_saying, self.LATER_OPTIONS)})

    def _goes_without_saying(self, name: str) -> bool:
        return bool(getattr(self, name) == type(self).model_fields[name].default)


class LogMelOptions(WaveformOptions):
    """Sizes are in samples, frequencies in Hz. docs/frontends.md explains each option."""

    preset: str
    n_mels: int = Field(80, gt=0, le=4096)
    n_fft: int = Field(gt=1, le=65536)
    win_length: int = Field(gt=1)
    hop_length: PositiveInt
    pad_start: int = Field(0, ge=0, le=1 << 20)
    edges: Literal["none", "center", "zeros", "overlap", "mirror"] = "center"
    drop_last_frame: bool = False
    scale: PositiveFloat = 1.0
    remove_dc: bool = False
    preemphasis: float = Field(0.0, ge=0, le=1)
    preemphasis_per_frame: bool = False
    window: Literal["hann", "hanning", "hamming", "povey", "blackman", "rectangular"] = "hann"
    window_sampling: Literal["periodic", "symmetric", "midpoint"] = "periodic"
    spectrum: Literal["power", "magnitude"] = "power"
    magnitude_offset: NonNegativeFloat = 1e-9
    mel_scale: Literal["slaney", "htk", "kaldi"] = "slaney"
    mel_norm: bool = True
    f_min: NonNegativeFloat = 0.0
    f_max: float = 0.0
    log: Literal["ln", "ln_plus", "whisper", "rnnt"] = "ln"
    log_floor: float = Field(1e-10, ge=1e-37)
    cepstra: NonNegativeInt = 0
    lifter: NonNegativeFloat = 22.0
    deltas: int = Field(0, ge=0, le=3)
    stack_frames: int = Field(1, gt=0, le=64)
    stack_stride: int = Field(1, gt=0, le=64)

    LATER_OPTIONS = ("channels", "magnitude_offset", "cepstra", "lifter", "deltas", "stack_frames", "stack_stride")

    @model_validator(mode="wrap")
    @classmethod
    def _fill_from_preset(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        name = given.get("preset")
        if not isinstance(name, str) or name not in PRESETS:
            raise ValueError(f"unknown preset '{name}'. {suggest(str(name), PRESETS)}")
        return validate(PRESETS[name].resolve(given))

    @field_validator("win_length", "hop_length", "pad_start", mode="before")
    @classmethod
    def _not_seconds(cls, size: Any) -> Any:
        if re.fullmatch(r"0?\.\d*[1-9]", str(size)):
            raise ValueError(f"should be in samples, not seconds, but is {size}.")
        return size

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.channel_count > 1:
            raise ValueError("a preset takes one channel. Leave channels out, and choose it with frontend.channel.")
        if not self.hop_length <= self.win_length <= self.n_fft:
            raise ValueError(
                f"needs hop_length <= win_length <= n_fft, all in samples, but they are {self.hop_length}, "
                f"{self.win_length} and {self.n_fft}."
            )
        if not self.f_min < self.highest_frequency <= self.sample_rate / 2:
            raise ValueError(
                f"needs f_min < f_max <= half the sample rate, but they are {self.f_min:g}, "
                f"{self.highest_frequency:g} and {self.sample_rate / 2:g} Hz."
            )
        if self.cepstra > self.n_mels:
            raise ValueError(f"needs cepstra <= n_mels, but they are {self.cepstra} and {self.n_mels}.")
        if self.width > limits.FEATURE_WIDTH:
            raise ValueError(f"gives {self.width:,} values a frame, but the limit is {limits.FEATURE_WIDTH:,}.")
        return self

    def _goes_without_saying(self, name: str) -> bool:
        is_default = super()._goes_without_saying(name) and name not in PRESETS[self.preset].values
        return is_default or name == "channels"

    @property
    def width(self) -> int:
        """The values in a frame."""
        return (self.cepstra or self.n_mels) * (1 + self.deltas) * self.stack_frames

    @property
    def highest_frequency(self) -> float:
        """As in Kaldi, an `f_max` of zero or less counts down from half the sample rate."""
        return self.f_max if self.f_max > 0 else self.sample_rate / 2 + self.f_max


class EncoderOptions(WaveformOptions):
    """A speech encoder, which needs `layer`, or a codec or VAE."""

    model: str
    layer: PositiveInt | list[PositiveInt] | None = None
    output: Literal["codes", "latents"] | None = None
    codebooks: PositiveInt | None = None
    posterior: Literal["mean", "sample"] = "mean"
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"

    LATER_OPTIONS = ("channels", "layer", "output", "codebooks", "posterior", "precision")

    @field_validator("layer")
    @classmethod
    def _each_once(cls, layer: int | list[int] | None) -> int | list[int] | None:
        if isinstance(layer, list) and (not layer or len(set(layer)) < len(layer)):
            raise ValueError(f"should list one or more different layers, but is {layer}.")
        return sorted(layer) if isinstance(layer, list) else layer

    @model_validator(mode="after")
    def _of_one_kind(self) -> Self:
        if self.codebooks and self.output == "latents":
            raise ValueError("codebooks goes with output: codes. Latents come before any codebook.")
        if self.layer and (self.gives_codes or self.posterior != "mean"):
            raise ValueError(
                "layer is a speech encoder's, which has no codes or posterior. For a codec or VAE, leave layer out. "
                "For an encoder's ids, run `featstats kmeans`, and set centroids."
            )
        if self.layer and self.channel_count > 1:
            raise ValueError("a speech encoder takes one channel. Leave channels out.")
        return self

    def _goes_without_saying(self, name: str) -> bool:
        return super()._goes_without_saying(name) or bool(self.layer and name in ("channels", "output"))

    @property
    def gives_codes(self) -> bool:
        return self.output == "codes" or self.codebooks is not None

    @property
    def layers(self) -> list[int]:
        """In rising order."""
        return [self.layer] if isinstance(self.layer, int) else self.layer or []

    @property
    def output_after(self) -> dict[int, str]:
        """Each layer's output, which has a name only if `layer` is a list."""
        return {layer: f"layer{layer}" if isinstance(self.layer, list) else "" for layer in self.layers}


class ModuleOptions(WaveformOptions):
    class_path: str
    init_args: dict[str, Any] = Field(default_factory=dict)
    feature_axis: int | None = None

    LATER_OPTIONS = ("channels", "feature_axis")

    def recorded(self) -> dict[str, Any]:
        options = super().recorded()
        return {**options, "init_args": without_secrets(options["init_args"])}


FrontEndOptions = LogMelOptions | EncoderOptions | ModuleOptions
FORMS: dict[str, type[FrontEndOptions]] = {
    "preset": LogMelOptions,
    "model": EncoderOptions,
    "class_path": ModuleOptions,
}


def form_of(given: dict[str, Any]) -> type[FrontEndOptions]:
    """Which form a `frontend` section has."""
    named = [key for key in FORMS if key in given]
    if len(named) != 1:
        known = {name: None for form in FORMS.values() for name in form.model_fields}
        hints = [f" '{key}' is unknown. {suggest(str(key), known)}" for key in given if key not in known]
        raise ValueError(f"needs exactly one of preset, model and class_path.{hints[0] if hints else ''}")
    return FORMS[named[0]]
