"""`augment`: what is done to audio in training, and never in the pass."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator
from typing_extensions import Self

from featstats_pl.config.section import Section
from featstats_pl.config.values import Arguments, Share, Text, as_list, check_order

OWN_SPEED = 100  # speeds are in hundredths, which keeps the resampler's filter small
SoundSources = Text | dict[str, Any] | list[Text | dict[str, Any]]  # as `data.sources`, which itself holds an `Augment`


class ClassSpec(Section):
    class_path: Text
    init_args: Arguments = Field(default_factory=dict)


class Speed(Section):
    min_rate: PositiveFloat = 0.85
    max_rate: PositiveFloat = 1.15
    rates: Annotated[list[PositiveFloat], BeforeValidator(as_list), Field(min_length=1)] | None = None
    p: Share = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_order(self, "min_rate", "max_rate")
        if self.rates and (self.min_rate, self.max_rate) != (0.85, 1.15):
            raise ValueError("give rates, or min_rate and max_rate, but not both.")
        if any(round(rate * OWN_SPEED, 6) % 1 for rate in self.rates or ()):
            raise ValueError("rates go in hundredths, as in [0.9, 1.0, 1.1].")
        return self


class TrimSilence(Section):
    threshold_db: float = Field(-60.0, lt=0)


class Noise(Section):
    path: SoundSources
    min_snr_db: float = 0.0
    max_snr_db: float = 30.0
    p: Share = 0.25

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_order(self, "min_snr_db", "max_snr_db")
        return self


class Reverb(Section):
    path: SoundSources
    p: Share = 0.5


class Crop(Section):
    seconds: PositiveFloat


class Transform(ClassSpec):
    p: Share = 1.0


class SpecAugmentConfig(Section):
    freq_masks: NonNegativeInt = 2
    min_freq: NonNegativeInt = 0
    max_freq: NonNegativeInt = 20
    time_masks: NonNegativeFloat = 10
    min_time: NonNegativeFloat = 0
    max_time: NonNegativeFloat = 0.03

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_order(self, "min_freq", "max_freq")
        return self


class Augment(Section):
    speed: Speed | None = None
    trim_silence: TrimSilence | None = None
    noise: Noise | None = None
    reverb: Reverb | None = None
    crop: Crop | None = None
    transforms: Annotated[list[Transform], BeforeValidator(as_list)] = Field(default_factory=list)
    spec_augment: SpecAugmentConfig | None = None

    @property
    def switched_on(self) -> list[str]:
        return [name for name, setting in self if setting]

    @property
    def changes_waveforms(self) -> bool:
        return any(name != "spec_augment" for name in self.switched_on)
