"""Waveform augmentation, for training only, in this order: trim, reverb, noise, speed, transforms, crop, dither.

Samples are [samples] or [samples, channels]. All channels get the same draw, and levels are of all together.
"""

import numpy as np
import torch

from featstats_pl.audio.resample import resampled
from featstats_pl.base.arrays import Array, Float32, Int64
from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.base.imports import user_instance
from featstats_pl.config.augment import OWN_SPEED, Augment, Speed, Transform
from featstats_pl.config.frontend import WaveformOptions
from featstats_pl.data.training.sounds import Sounds
from featstats_pl.user_loaders.audit import random_state

_TRIM_WINDOW = 2048  # samples, as in DALI's nonsilent_region


def draw_speeds(speed: Speed, count: int, generator: np.random.Generator) -> Int64:
    """[count], in hundredths. They are drawn before the batches are planned, so that the plan knows each length."""
    if speed.rates:
        drawn = generator.choice(speed.rates, count)
    else:
        drawn = generator.uniform(speed.min_rate, speed.max_rate, count)
    rates = np.maximum(1, np.rint(OWN_SPEED * drawn))
    return np.where(generator.random(count) < speed.p, rates, OWN_SPEED).astype(np.int64)


def trim_silence(samples: Float32, threshold_db: float) -> Float32:
    """Drop the ends where the power over a window is this far below the loudest window's."""
    window = min(_TRIM_WINDOW, len(samples))
    channels = samples.size // len(samples)
    energy = np.concatenate([[0], np.cumsum(np.square(samples, dtype=np.float64))[channels - 1 :: channels]])
    power = energy[window:] - energy[:-window]
    loud = np.flatnonzero(power >= power.max() * 10 ** (threshold_db / 10))
    return samples[loud[0] : loud[-1] + window]


def _energy(samples: Array) -> float:
    return float(np.square(samples, dtype=np.float64).sum())


def _for_each_channel(mono: Array, samples: Array) -> Array:
    return mono if samples.ndim == 1 else mono[:, None].repeat(samples.shape[1], axis=1)


def with_noise(samples: Float32, noise: Float32, snr_db: float) -> Float32:
    """`noise` is one channel of the same length."""
    if not noise.any() or not samples.any():  # no ratio can be set
        return samples
    noise = _for_each_channel(noise, samples)
    return samples + np.float32(np.sqrt(_energy(samples) / _energy(noise) / 10 ** (snr_db / 10))) * noise


def in_room(samples: Float32, response: Float32) -> Float32:
    """As long and as loud as before, and with the direct sound where it was, so that labels and plans still fit."""
    if not response.any() or not samples.any():
        return samples
    size = 1 << (len(samples) + len(response)).bit_length()
    direct = int(abs(response).argmax())
    spectrum = np.fft.rfft(samples, size, axis=0) * _for_each_channel(np.fft.rfft(response, size), samples)
    heard = np.fft.irfft(spectrum, size, axis=0)[direct:][: len(samples)]
    scaled: Float32 = (heard * np.sqrt(_energy(samples) / _energy(heard))).astype(np.float32)
    return scaled


class _UserTransform:
    def __init__(self, spec: Transform) -> None:
        self.spec = spec
        self._module = user_instance(spec.class_path, spec.init_args, "augment.transforms")
        if not callable(self._module):
            raise ConfigError(f"augment.transforms: {spec.class_path} must be a module, or have __call__.")

    def __call__(self, samples: Float32, seed: int) -> Float32:
        """It draws from the global generators, so those are seeded for each utterance."""
        waveform = torch.from_numpy(np.atleast_2d(samples.T).copy())
        channels = len(waveform)
        try:
            with random_state(seed), torch.no_grad():
                given = self._module(waveform)
        except Exception as error:
            raise FeatstatsError(
                f"augment.transforms: {self.spec.class_path} raised {type(error).__name__} on "
                f"[{channels}, {len(samples)}] samples: {error}"
            ) from error
        given = given[0] if isinstance(given, tuple) else given  # torchaudio's Speed also returns lengths
        if not (isinstance(given, torch.Tensor) and given.is_floating_point() and given.shape[:-1] == (channels,)):
            found = f"{given.dtype} {list(given.shape)}" if isinstance(given, torch.Tensor) else type(given).__name__
            raise ConfigError(
                f"augment.transforms: {self.spec.class_path} must give floats [{channels}, samples], not {found}."
            )
        return (given[0] if samples.ndim == 1 else given.T).float().contiguous().numpy()


class Augmentation:
    def __init__(self, augment: Augment, options: WaveformOptions) -> None:
        self.augment = augment
        self.options = options
        self._noises = augment.noise and Sounds(augment.noise.path, "augment.noise.path", options.sample_rate)
        self._rooms = augment.reverb and Sounds(augment.reverb.path, "augment.reverb.path", options.sample_rate)
        self._transforms = [_UserTransform(spec) for spec in augment.transforms]
        self._is_random = bool(options.dither or {*augment.switched_on} - {"speed", "trim_silence", "spec_augment"})

    def __call__(self, samples: Float32, seed: list[int], speed: int = OWN_SPEED) -> Float32:
        """The same `seed` gives the same samples, in any process."""
        augment = self.augment
        if not len(samples):
            return samples
        if augment.trim_silence:
            samples = trim_silence(samples, augment.trim_silence.threshold_db)
        if not self._is_random:  # seeding a generator costs 2% of an utterance
            return resampled(samples, speed, OWN_SPEED, "torchaudio")

        generator = np.random.default_rng(seed)
        if augment.reverb and self._rooms and generator.random() < augment.reverb.p:
            samples = in_room(samples, self._rooms.whole(generator))
        if augment.noise and self._noises and generator.random() < augment.noise.p:
            snr_db = generator.uniform(augment.noise.min_snr_db, augment.noise.max_snr_db)
            samples = with_noise(samples, self._noises.stretch(len(samples), generator), snr_db)
        samples = resampled(samples, speed, OWN_SPEED, "torchaudio")
        for transform in self._transforms:
            if generator.random() < transform.spec.p:
                samples = transform(samples, int(generator.integers(1 << 32)))
        if augment.crop:
            count = round(augment.crop.seconds * self.options.sample_rate)
            samples = samples[generator.integers(max(0, len(samples) - count) + 1) :][:count]
        if self.options.dither:
            # Kaldi's dither is in the units of its scaled samples.
            amplitude = np.float32(self.options.dither / getattr(self.options, "scale", 1))
            samples = samples + amplitude * generator.standard_normal(samples.shape, np.float32)
        return samples
