"""Waveform augmentation, for training only, in CAIMAN's order: trim, noise, speed, dither."""

import os

import numpy as np

from featstats_pl.audio.decode import open_audio
from featstats_pl.audio.recording import Recording
from featstats_pl.audio.resample import resampled
from featstats_pl.audio.stream import AudioFacts
from featstats_pl.audio.waveform import waveform_blocks
from featstats_pl.base.arrays import Float32, Int64
from featstats_pl.base.errors import BadItem, FeatstatsError
from featstats_pl.base.streams import joined
from featstats_pl.config.frontend import WaveformOptions
from featstats_pl.config.training import Augment, Noise, Speed
from featstats_pl.io.blob import Blob
from featstats_pl.sources.paths import AUDIO_SUFFIXES, data_among, expand, walk

_TRIM_WINDOW = 2048  # samples, as in DALI's nonsilent_region
OWN_SPEED = 100  # speeds are in hundredths, which keeps the resampler's filter small


def draw_speeds(speed: Speed | None, count: int, generator: np.random.Generator) -> Int64:
    """[count], in hundredths. They are drawn before the batches are planned, so that the plan knows each length."""
    if speed is None:
        return np.full(count, OWN_SPEED)
    rates = np.maximum(1, np.rint(OWN_SPEED * generator.uniform(speed.min_rate, speed.max_rate, count)))
    return np.where(generator.random(count) < speed.p, rates, OWN_SPEED).astype(np.int64)


def trim_silence(samples: Float32, threshold_db: float) -> Float32:
    """Drop the ends where the power over a window is this far below the loudest window's."""
    window = min(_TRIM_WINDOW, len(samples))
    energy = np.concatenate([[0], np.cumsum(np.square(samples, dtype=np.float64))])
    power = energy[window:] - energy[:-window]
    loud = np.flatnonzero(power >= power.max() * 10 ** (threshold_db / 10))
    return samples[loud[0] : loud[-1] + window]


def _noise_files(noise: Noise) -> list[str]:
    places = [place for found in expand([noise.path]) for place in data_among(found, AUDIO_SUFFIXES)]
    files = [path for place in places for path in (walk(place, AUDIO_SUFFIXES) if os.path.isdir(place) else [place])]
    if not files:
        raise FeatstatsError(f"data.augment.noise.path: {noise.path} holds no audio.")
    return files


class Augmentation:
    def __init__(self, augment: Augment, options: WaveformOptions) -> None:
        self.augment, self.options = augment, options
        self._noise_files = _noise_files(augment.noise) if augment.noise else []

    def __call__(self, samples: Float32, seed: list[int], speed: int = OWN_SPEED) -> Float32:
        trim, noise = self.augment.trim_silence, self.augment.noise
        if not len(samples):
            return samples
        if trim:
            samples = trim_silence(samples, trim.threshold_db)
        generator = np.random.default_rng(seed) if noise else None  # seeding one costs 2% of an utterance
        if noise and generator and generator.random() < noise.p:
            samples = self._with_noise(samples, generator.uniform(noise.min_snr_db, noise.max_snr_db), generator)
        samples = resampled(samples, speed, OWN_SPEED, "torchaudio")
        if self.options.dither:
            # Kaldi's dither is in the units of its scaled samples.
            amplitude = np.float32(self.options.dither / getattr(self.options, "scale", 1))
            generator = generator or np.random.default_rng(seed)
            samples = samples + amplitude * generator.standard_normal(len(samples), np.float32)
        return samples

    def _with_noise(self, samples: Float32, snr_db: float, generator: np.random.Generator) -> Float32:
        path, rate = self._noise_files[generator.integers(len(self._noise_files))], self.options.sample_rate
        try:
            audio = open_audio(Blob.from_path(path))
            needed = -(-len(samples) * audio.sample_rate // rate)
            if audio.length is not None and audio.length > needed:
                start = int(generator.integers(audio.length - needed + 1))
                audio = Recording(audio).segment(start, start + needed, None)
            blocks = waveform_blocks(audio, AudioFacts(), sample_rate=rate, channel="mix", resampler="soxr")
            noise = joined(blocks)
        except BadItem as error:
            raise FeatstatsError(f"The noise file {path}: {error}.") from None
        noise = np.resize(
            np.roll(noise, generator.integers(len(noise) + 1) * (len(noise) != len(samples))), len(samples)
        )
        if not noise.any() or not samples.any():  # no ratio can be set
            return samples
        energy, noise_energy = (np.square(one, dtype=np.float64).sum() for one in (samples, noise))
        noisy: Float32 = samples + np.float32(np.sqrt(energy / noise_energy / 10 ** (snr_db / 10))) * noise
        return noisy
