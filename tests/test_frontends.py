"""Each preset against the toolkit it stands for, in both arrangements."""

import math
from pathlib import Path

import librosa
import numpy as np
import pytest
import torch
import torchaudio
from samples import RATE, caiman_features, long_speech, on_grid, speech
from torch.utils._python_dispatch import TorchDispatchMode

from featstats_pl.config.frontend import LogMelOptions
from featstats_pl.config.presets import PRESETS
from featstats_pl.frontends.build import build_frontend


def frontend(preset, **options):
    return build_frontend(LogMelOptions(preset=preset, **options))


def in_worker(front, *blocks):
    return np.concatenate([np.empty((0, front.width())), *(front.features(one)[""] for one in front.chunks(blocks))])


def batch_of(front, chunks):
    samples = torch.from_numpy(np.concatenate([chunk.samples for chunk in chunks])).to(front.device)
    before = samples.clone()
    batch = front.features_of_batch(samples, [len(one.samples) for one in chunks], [one.context for one in chunks])
    assert samples.is_meta or torch.equal(samples, before)
    return batch[""].values.split(batch[""].lengths)


def on_device(front, *blocks):
    return torch.cat(batch_of(front, list(front.chunks(blocks)))).numpy()


def kaldi(samples, **options):
    options = {"num_mel_bins": 80, **options}
    return torchaudio.compliance.kaldi.fbank(torch.from_numpy(samples)[None] * 32768, **options).numpy()


def lhotse(samples, rate=RATE):
    from lhotse import Fbank, FbankConfig

    return Fbank(FbankConfig(sampling_rate=rate)).extract(samples, rate)


def whisper(samples):
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor()(samples, sampling_rate=RATE, padding="longest").input_features[0].T


def rnnt(samples):
    values = torchaudio.transforms.MelSpectrogram(RATE, n_fft=400, n_mels=80, hop_length=160)(torch.from_numpy(samples))
    values = values.T * 32767**2
    values[values > math.e] = values[values > math.e].log()
    values[values <= math.e] /= math.e
    return values.numpy()


def espnet(samples, **options):
    options = {"n_fft": 512, "hop_length": 128, **options}
    mels = librosa.feature.melspectrogram(y=samples, sr=RATE, n_mels=80, pad_mode="reflect", **options)
    return np.log(np.maximum(mels, 1e-10)).T


def hifigan(samples):
    transform = librosa.stft(np.pad(samples, 384, "reflect"), n_fft=1024, hop_length=256, center=False)
    mels = librosa.filters.mel(sr=22050, n_fft=1024, n_mels=80, fmax=8000) @ np.sqrt(abs(transform) ** 2 + 1e-9)
    return np.log(np.maximum(mels, 1e-5)).T


def nemo(samples, rate=RATE, n_fft=512):
    samples, hop = torch.from_numpy(samples), rate // 100
    emphasized = torch.cat([samples[:1], samples[1:] - 0.97 * samples[:-1]])
    window = torch.hann_window(rate // 40, periodic=False)
    power = torch.stft(emphasized, n_fft, hop, len(window), window, pad_mode="constant", return_complex=True).abs() ** 2
    mels = librosa.filters.mel(sr=rate, n_fft=n_fft, n_mels=80) @ power.numpy()
    return np.log(mels + 2**-24).T[: len(samples) // hop]


def stacked(frames, count=7, stride=6):
    padded = np.pad(frames, [((count - 1) // 2, count), (0, 0)], "edge")
    return np.stack([padded[start : start + count].ravel() for start in range(0, len(frames), stride)])


def with_deltas(frames, orders=2):
    parts = [torch.from_numpy(frames).T]
    for _ in range(orders):
        parts.append(torchaudio.functional.compute_deltas(parts[-1]))
    return torch.cat(parts).T.numpy()


def mfcc(samples, **options):
    return torchaudio.compliance.kaldi.mfcc(torch.from_numpy(samples)[None], use_energy=False, **options).numpy()


def vocos(samples):
    transform = torchaudio.transforms.MelSpectrogram(24000, n_fft=1024, hop_length=256, n_mels=100, power=1)
    return transform(torch.from_numpy(samples)).clamp(min=1e-7).log().T.numpy()


ORACLES = {
    "caiman": caiman_features,
    "torchaudio_rnnt": rnnt,
    "kaldi": kaldi,
    "lhotse": lhotse,
    "whisper": whisper,
    "espnet": espnet,
    "hifigan": hifigan,
    "nemo": nemo,
    "funasr": lambda samples: stacked(kaldi(samples, window_type="hamming")),
    "hubert_mfcc": lambda samples: with_deltas(mfcc(samples)),
    "vocos": vocos,
}
AUDIO = {
    "loud": on_grid(long_speech(20) * 1.9),
    "very quiet": on_grid(long_speech(20.007) / 100),
    "partly silent": np.concatenate([long_speech(8), np.zeros(30001, np.float32), long_speech(9)]),
}


def assert_parity(ours, theirs):
    assert ours.shape == theirs.shape
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    deviation = np.maximum(theirs.std(axis=0), 1e-2)  # some bins of the quiet audio stay at the floor
    assert np.max(abs(ours.mean(axis=0) - theirs.mean(axis=0)) / deviation) < 1e-4
    assert np.max(abs(ours.std(axis=0) - theirs.std(axis=0)) / deviation) < 1e-4
    assert np.quantile(abs(ours - theirs), 0.999) < 1e-3


@pytest.mark.parametrize("arrangement", [in_worker, on_device])
@pytest.mark.parametrize("audio", AUDIO)
@pytest.mark.parametrize("preset", PRESETS)
def test_preset_equals_its_toolkit(preset, audio, arrangement):
    assert_parity(arrangement(frontend(preset), AUDIO[audio]), ORACLES[preset](AUDIO[audio]))


@pytest.mark.parametrize("compute", [in_worker, on_device, lambda _, samples: caiman_features(samples)])
def test_caiman_and_its_test_oracle_equal_dali(compute):
    stored = np.load(Path(__file__).parent / "data/dali.npz")
    assert_parity(compute(frontend("caiman"), stored["signal"]), stored["features"])


@pytest.mark.parametrize("arrangement", [in_worker, on_device])
@pytest.mark.parametrize(
    ("name", "options"), [("nemo", {}), ("nemo_8000", {"sample_rate": 8000}), ("funasr", {}), ("vocos", {})]
)
def test_preset_equals_what_the_real_toolkit_gave(name, options, arrangement):
    data = Path(__file__).parent / "data"
    ours = arrangement(frontend(name.partition("_")[0], **options), np.load(data / "dali.npz")["signal"])
    assert_parity(ours, np.load(data / "toolkits.npz")[name])


@pytest.mark.parametrize(
    ("preset", "options", "oracle"),
    [
        ("kaldi", {"sample_rate": 8000, "n_mels": 23}, lambda x: kaldi(x, sample_frequency=8000, num_mel_bins=23)),
        ("kaldi", {"sample_rate": 22050}, lambda x: kaldi(x, sample_frequency=22050)),
        ("kaldi", {"window": "hamming", "win_length": 800}, lambda x: kaldi(x, window_type="hamming", frame_length=50)),
        ("kaldi", {"window": "blackman", "f_max": -200}, lambda x: kaldi(x, window_type="blackman", high_freq=-200)),
        ("lhotse", {"sample_rate": 24000}, lambda x: lhotse(x, 24000)),
        ("nemo", {"sample_rate": 8000}, lambda x: nemo(x, 8000, 256)),
        ("nemo", {"sample_rate": 8000, "n_fft": 512}, lambda x: nemo(x, 8000, 512)),
        ("espnet", {"win_length": 400, "hop_length": 160}, lambda x: espnet(x, win_length=400, hop_length=160)),
        ("espnet", {"n_fft": 462}, lambda x: espnet(x, n_fft=462)),  # radices 3, 7 and 11
        ("espnet", {"n_fft": 551}, lambda x: espnet(x, n_fft=551)),
        (
            "kaldi",
            {"deltas": 1, "stack_frames": 4, "stack_stride": 3},
            lambda x: stacked(with_deltas(kaldi(x), 1), 4, 3),
        ),
        ("kaldi", {"stack_stride": 9}, lambda x: kaldi(x)[::9]),
        ("whisper", {"stack_frames": 2, "stack_stride": 2}, lambda x: stacked(whisper(x), 2, 2)),
        ("hubert_mfcc", {"deltas": 0, "cepstra": 20, "lifter": 0}, lambda x: mfcc(x, num_ceps=20, cepstral_lifter=0)),
    ],
)
def test_changed_options_follow_the_toolkit(preset, options, oracle):
    front, expected = frontend(preset, **options), oracle(AUDIO["loud"])
    for arrangement in (in_worker, on_device):
        assert_parity(arrangement(front, *np.array_split(AUDIO["loud"], 97)), expected)


@pytest.mark.parametrize("preset", PRESETS)
def test_frame_counts_are_exact_at_every_length(preset):
    front = frontend(preset)
    for size in range(1030, 1030 + 256, 3):
        samples = speech(0)[4000 : 4000 + size]
        np.testing.assert_allclose(in_worker(front, samples), ORACLES[preset](samples), atol=2e-3)


@pytest.mark.parametrize(
    ("preset", "shortest"),
    [
        ("caiman", 160),
        ("torchaudio_rnnt", 201),
        ("kaldi", 400),
        ("lhotse", 80),
        ("whisper", 201),
        ("hifigan", 385),
        ("nemo", 160),
        ("funasr", 400),
        ("hubert_mfcc", 400),
        ("vocos", 513),
    ],
)
def test_too_short_gives_no_frame(preset, shortest):
    front = frontend(preset)
    assert [len(in_worker(front, speech(0)[:size])) > 0 for size in (0, shortest - 1, shortest)] == [False, False, True]


@pytest.mark.parametrize("preset", PRESETS)
def test_features_do_not_depend_on_how_the_audio_is_split(preset):
    front, generator = frontend(preset), np.random.default_rng(0)
    for _ in range(25):
        samples = speech(1)[: generator.integers(1, 20000)]
        blocks = np.split(samples, np.sort(generator.integers(0, len(samples) + 1, generator.integers(1, 12))))
        rounding = 1e-4 if front.options.cepstra else 0  # BLAS may add in another order for another number of rows
        np.testing.assert_allclose(in_worker(front, *blocks), in_worker(front, samples), rtol=0, atol=rounding)


@pytest.mark.parametrize("preset", PRESETS)
def test_an_utterance_alone_equals_itself_in_a_batch(preset):
    front, generator = frontend(preset), np.random.default_rng(1)
    clips = [speech(n)[: generator.integers(1100, 20000)] * 10.0 ** -(n % 3) for n in range(6)]
    batch = batch_of(front, [next(front.chunks([clip])) for clip in clips])
    for clip, features in zip(clips, batch, strict=True):
        np.testing.assert_allclose(features, on_device(front, clip), atol=1e-4 if front.options.cepstra else 1e-5)


@pytest.mark.parametrize("preset", PRESETS)
def test_on_a_device_nothing_is_read_back_or_left_on_the_host(preset):
    """Tensors on torch's meta device have no values, so whatever would make the host wait for a GPU raises."""
    front, clips = frontend(preset), [speech(0), speech(1)]
    expected = [in_worker(front, clip).shape for clip in clips]
    front.to(torch.device("meta"))
    batch = batch_of(front, [next(front.chunks([clip])) for clip in clips])
    assert [features.shape for features in batch] == expected and all(features.is_meta for features in batch)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("preset", PRESETS)
def test_a_larger_batch_takes_no_more_operations(preset):
    front, counts = frontend(preset), []
    (chunk,) = front.chunks([speech(0)[:3000]])
    for size in (2, 40):
        samples = torch.from_numpy(np.tile(chunk.samples, size))
        with Operations() as operations:
            front.features_of_batch(samples, [len(chunk.samples)] * size, [chunk.context] * size)
        counts.append(operations.count)
    print(preset, counts)
    assert 0 < counts[0] == counts[1]


def test_only_mel_bins_have_a_frequency_axis():
    fronts = {preset: frontend(preset) for preset in PRESETS}
    assert {preset for preset, front in fronts.items() if not front.axis} == {"funasr", "hubert_mfcc"}
    assert all(len(front.axis["hz"]) == front.width() for front in fronts.values() if front.axis)


@pytest.mark.parametrize("preset", PRESETS)
def test_what_is_recorded_gives_the_same_front_end_again(preset):
    for changes in ({}, {"stack_frames": 1, "deltas": 0, "cepstra": 0, "magnitude_offset": 1e-9}):
        front = frontend(preset, **changes)
        assert LogMelOptions(**front.describe()).model_dump() == front.options.model_dump()


def test_caiman_keeps_an_fft_of_512_at_a_lower_rate():
    assert frontend("caiman", sample_rate=8000).options.n_fft == 512


def test_empty_filters_get_a_warning(caplog):
    frontend("caiman")
    assert not caplog.text
    frontend("caiman", n_mels=256)
    assert "are empty" in caplog.text and "n_mels" in caplog.text
