"""Modules that take stereo, name their feature axis, or give one vector for an utterance."""

from pathlib import Path

import librosa
import numpy as np
import pytest
import torch
import torchaudio
from running import write_config
from samples import assert_moments, encoded, on_grid, speech, write, write_clips
from torch.nn.functional import conv2d, pad
from user_frontends import Giving, frames_of, levels, padded

import featstats_pl
from featstats_pl import AudioDataModule, FeatstatsError
from featstats_pl.audio.stream import Audio, AudioFacts
from featstats_pl.audio.waveform import waveform_blocks
from featstats_pl.base.errors import ConfigError
from featstats_pl.cli import main
from featstats_pl.config.frontend import ModuleOptions
from featstats_pl.frontends.base import Chunk
from featstats_pl.frontends.build import build_frontend

CLIP = speech(0)[:20001]
PAIR = on_grid(np.stack([CLIP, speech(1)[:20001] / 4], 1))
IDENTITY = {"class_path": "torch.nn.Identity", "channels": 2}  # its frames are the samples


class Embedding(torch.nn.Module):
    def forward(self, audio):
        return levels(audio).mean(2)


def features(function, **options):
    frontend = build_frontend(ModuleOptions(class_path="ready.Module", **options), Giving(function))
    return frontend.features(Chunk(CLIP))[""]


def in_training(frontend=IDENTITY, **data):
    module = AudioDataModule(write_config("speech", frontend=frontend, data={"num_workers": 0, **data}))
    module.setup("fit")
    return next(iter(module.train_dataloader())).features[0].numpy()


@pytest.mark.parametrize("place", ["workers", "device"])
def test_stereo_through_resampling_filters_a_dump_and_the_report(place):
    for number, (samples, rate) in enumerate([(PAIR, 16000), (PAIR, 22050), (CLIP, 16000), (PAIR, 8000)]):
        write(f"speech/u{number}.flac", encoded(samples, rate=rate))
    expected = [PAIR, librosa.resample(PAIR, orig_sr=22050, target_sr=16000, axis=0), np.stack([CLIP, CLIP], 1)]
    data = {"num_workers": 0, "frontend_on": place, "max_duration": 2}
    write_config("speech", frontend=IDENTITY, data=data, output={"report": True})
    assert main(["dump", "--config", "stats.yaml"]) == 0
    np.testing.assert_allclose(np.load("out/0_1.npy"), np.concatenate(expected), atol=1e-6)
    assert Path("out/0_1.len").read_text().split() == [*(str(len(one)) for one in expected), "0"]
    result = featstats_pl.Result.load("out")
    assert result.tally.seconds == pytest.approx(2 * 20001 / 16000 + 20001 / 22050) and Path("out/report.html").exists()


def test_channels_are_resampled_alone_in_any_blocks():
    audio = Audio(22050, len(PAIR), lambda: iter(np.split(PAIR, [7, 9000, 9001])))
    blocks = waveform_blocks(audio, AudioFacts(), sample_rate=16000, channel="mix", resampler="torchaudio", channels=2)
    expected = torchaudio.functional.resample(torch.from_numpy(PAIR.T.copy()), 22050, 16000).T
    np.testing.assert_allclose(np.concatenate(list(blocks)), expected, atol=1e-5)


def test_other_numbers_of_channels_are_never_guessed_at():
    write("speech/u.wav", encoded(np.concatenate([PAIR, PAIR[:, :1] / 2], 1), "WAV"))
    with pytest.raises(FeatstatsError, match=r"3 channels.*frontend.channel picks one"):
        in_training()
    np.testing.assert_array_equal(in_training({**IDENTITY, "channel": 1}), PAIR[:, [1, 1]])
    with pytest.raises(ConfigError, match="a preset takes one channel"):
        in_training({"preset": "kaldi", "channels": 2})


def test_stereo_batches_of_the_users_own_loader():
    batch = torch.from_numpy(np.stack([PAIR.T, PAIR.T / 2])), torch.tensor([20001, 9000])
    result = featstats_pl.compute_stats([batch], layout="BT", frontend=IDENTITY, sample_rate=16000)
    assert_moments({"frames": result.frames, "mean": result.mean, "var": result.var}, [PAIR, PAIR[:9000] / 2])


AUGMENTS = {
    "speed": {"rates": [0.9]},
    "trim_silence": {"threshold_db": -6},
    "crop": {"seconds": 0.5},
    "reverb": {"path": "sounds", "p": 1},
    "noise": {"path": "sounds", "p": 1},
    "transforms": [{"class_path": "torchaudio.transforms.Fade", "init_args": {"fade_in_len": 9000}}],
}


@pytest.mark.parametrize("name", AUGMENTS)
def test_each_channel_is_augmented_as_mono_would_be(name):
    write_clips("sounds", [speech(2)[8000:9000]])
    left = on_grid(CLIP / 2)
    gain = 1 if name == "noise" else -2  # noise is scaled to all channels together
    write("speech/u.wav", encoded(np.stack([left, gain * left], 1), "WAV"))
    augment = {name: AUGMENTS[name]}
    mono = in_training({"class_path": "torch.nn.Identity", "channel": 0}, augment=augment)
    assert not np.array_equal(mono[:, 0], left)
    np.testing.assert_allclose(in_training(augment=augment), mono * [1, gain], atol=1e-6)


def test_stereo_waveforms_and_their_dither():
    write("speech/u.wav", encoded(PAIR, "WAV"))
    dither = in_training({**IDENTITY, "dither": 0.01}, waveforms=True) - PAIR
    np.testing.assert_allclose(np.cov(dither.T), 1e-4 * np.eye(2), atol=1e-5)


def planes(features):
    """[1, 4, frames] to [1, 3, 4, frames]."""
    return torch.stack([features, features * 2, features + 1], 1)


@pytest.mark.parametrize(
    ("function", "axis"),
    [
        (lambda x: planes(levels(x)), 1),
        (lambda x: planes(levels(x))[0], -3),
        (lambda x: planes(levels(x)).movedim(1, -1), -1),
        (lambda x: (planes(padded(x)), frames_of(x.shape[1])), 1),
        (lambda x: (planes(padded(x, 3000)), padded(x, 3000)[:, 0].isfinite()), 1),
    ],
)
def test_the_other_axes_become_frames(function, axis):
    expected = planes(levels(torch.from_numpy(CLIP)[None]))[0].flatten(1).T
    np.testing.assert_allclose(features(function, feature_axis=axis), expected)


def test_a_module_that_also_runs_without_a_batch_axis_is_given_one():
    def encoder(audio):
        return conv2d(audio.unfold(-1, 4, 160).transpose(-1, -2), torch.arange(3.0).reshape(3, 1, 1, 1))

    expected = encoder(torch.from_numpy(CLIP)[None, None])[0].flatten(1).T
    np.testing.assert_allclose(features(encoder, feature_axis=1), expected)


@pytest.mark.parametrize(
    ("function", "axis", "words"),
    [
        (levels, 2, "feature_axis cannot be 2"),
        (lambda x: (x.unfold(-1, 400, 160), frames_of(x.shape[-1] * x.shape[-2])), 1, "feature_axis cannot be 1"),
        (levels, -4, "feature_axis cannot be -4"),
        (lambda x: (planes(padded(x)), padded(x)[:, 0].isnan()), 1, "Return mask == 0"),
        (lambda x: padded(x, 3000), None, "If it pads, return its lengths"),
        (lambda x: padded(x, 3000), 1, "If it pads, return its lengths"),
        (lambda x: pad(levels(x)[:, 0], (0, 3000))[:, :3000], None, "If it pads, return its lengths"),
        (lambda x: {"mel": padded(x), "lengths": torch.tensor([1.0 * frames_of(x.shape[1])])}, None, "'lengths' as"),
    ],
)
def test_a_shape_that_leaves_doubt_is_refused(function, axis, words):
    with pytest.raises(ConfigError, match=words):
        features(function, feature_axis=axis)


def test_one_vector_for_an_utterance():
    clips = write_clips("speech", [speech(number)[: 9000 + number] for number in range(5)])
    vectors = [Embedding()(torch.from_numpy(clip)[None]).numpy() for clip in clips]
    frontend = {"class_path": "test_module_shapes.Embedding"}
    config = write_config("speech", frontend=frontend, data={"num_workers": 0}, output={"report": True})
    result = featstats_pl.fit(config)
    assert_moments({"frames": result.frames, "mean": result.mean, "var": result.var}, vectors)
    assert in_training(frontend).shape == (1, 4)
    for function, options in (
        (lambda x: Embedding()(x)[0], {}),
        (lambda x: Embedding()(x)[:, None], {}),
        (Embedding(), {"feature_axis": 1}),
        (lambda x: Embedding()(x[:, 0]), {"channels": 1}),
    ):
        np.testing.assert_allclose(features(function, **options), Embedding()(torch.from_numpy(CLIP)[None]))
