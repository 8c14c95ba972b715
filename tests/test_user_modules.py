"""A user's module as the front end: how it is called, which frames count, and what identifies it."""

import json
import warnings

import numpy as np
import pytest
import torch
import torchaudio
from samples import speech
from user_frontends import Giving, frames_of, levels, loud, padded

from featstats_pl.base.errors import BadItem, ConfigError
from featstats_pl.config.frontend import ModuleOptions
from featstats_pl.frontends.base import Chunk
from featstats_pl.frontends.build import build_frontend
from featstats_pl.frontends.probe import same_values, signals

CLIPS = [speech(0), speech(1)[:300], np.zeros(5000, np.float32), speech(2)[:20001]]


def frontend(module):
    if isinstance(module, str):
        return build_frontend(ModuleOptions(class_path=f"user_frontends.{module}"))
    module = module if isinstance(module, torch.nn.Module) else Giving(module)
    return build_frontend(ModuleOptions(class_path="ready.Module"), module)


def every_frame(clip):
    return levels(torch.from_numpy(clip)[None])[0].T.numpy() if len(clip) >= 400 else np.empty((0, 4), np.float32)


def loud_frames(clip):
    return every_frame(clip)[every_frame(clip).mean(1) > -9]


def assert_gives(front, oracle, output=""):
    """For each clip alone, and for all in a batch."""
    samples = torch.from_numpy(np.concatenate(CLIPS))
    batch = front.features_of_batch(samples, [len(clip) for clip in CLIPS], [None] * len(CLIPS))[output]
    np.testing.assert_array_equal(samples, np.concatenate(CLIPS))
    for clip, in_batch in zip(CLIPS, batch.values.split(batch.lengths), strict=True):
        for found in (front.features(Chunk(clip))[output], in_batch.numpy()):
            assert found.shape == (len(oracle(clip)), front.width(output))
            np.testing.assert_allclose(found, oracle(clip), rtol=1e-6)


PADDING = {
    **{name: name for name in ("Keywords", "KeywordLengths", "OptionalLengths", "LikeNemo")},
    "a plain number": lambda x: (padded(x), frames_of(x.shape[1])),
    "floats, and more": lambda x: [padded(x), torch.tensor([float(frames_of(x.shape[1]))]), "more"],
    "to a large multiple": lambda x: (padded(x, 512), [frames_of(x.shape[1])]),
    "to 30 s": lambda x: (padded(x, 3000), frames_of(x.shape[1])),
    "to 30 s, with a mask": lambda x: (padded(x, 3000), ~padded(x, 3000)[:, :1].isnan()),
    "a mask of integers": lambda x: (padded(x), padded(x)[:, 0].isfinite().long()),
    "a mask of floats, to 30 s": lambda x: (padded(x, 3000), padded(x, 3000)[:, :1].isfinite().float()),
    "in place": lambda x: (padded(x), frames_of(x.zero_().shape[1])),
}


@pytest.mark.parametrize("module", PADDING)
def test_padding_does_not_count(module, caplog):
    assert_gives(frontend(PADDING[module]), every_frame)
    assert not caplog.text


def test_named_outputs_each_have_their_own_frames(caplog):
    front = frontend("Speech")
    assert front.outputs == ("bands", "level") and not caplog.text
    assert 0 < len(loud_frames(CLIPS[0])) < len(every_frame(CLIPS[0]))
    assert_gives(front, every_frame, "bands")
    assert_gives(front, lambda clip: loud_frames(clip).mean(1, keepdims=True), "level")
    assert_gives(front.for_training(), lambda clip: every_frame(clip).mean(1, keepdims=True), "level")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_a_mask_of_0_and_1_is_a_mask(dtype):
    assert_gives(frontend(lambda x: (levels(x), loud(x).to(dtype))), loud_frames)


BESIDE = {
    "a loss": lambda x: [x.abs().mean()],
    "a constant": lambda x: [80],
    "relative lengths": lambda x: [torch.ones(1)],
    "lengths in samples": lambda x: [x.shape[1]],
    "a mask of samples": lambda x: [x > 0],
    "weights": lambda x: [levels(x).mean(1).sigmoid()],
    "weights that are 1 on noise": lambda x: [torch.where(loud(x), 1, 0.5)],
    "text": lambda x: ["text"],
    "a mask in third place": lambda x: [None, loud(x)],
}


@pytest.mark.parametrize("beside", BESIDE)
def test_what_is_neither_lengths_nor_a_mask_is_refused(beside):
    with pytest.raises(ConfigError, match="Return the features alone if every frame counts"):
        frontend(lambda x: (levels(x), *BESIDE[beside](x)))


def test_a_mask_that_turns_into_weights_stops_the_pass():
    front = frontend(lambda x: (levels(x), loud(x) * (1 if x.shape[1] < 40000 else 0.5)))
    with pytest.raises(ConfigError, match=r"ready\.Module returns a mask with values other than 0 and 1"):
        front.features(Chunk(np.resize(speech(0), 48000)))


@pytest.mark.parametrize("multiple", [2, 16, 3000])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_a_mask_that_marks_the_padding_is_refused(multiple, dtype):
    with pytest.raises(ConfigError, match="Return mask == 0"):
        frontend(lambda x: (padded(x, multiple), padded(x, multiple)[:, 0].isnan().to(dtype)))


def test_a_mask_may_leave_out_a_warm_up():
    front = frontend(lambda x: (levels(x), torch.arange(frames_of(x.shape[1])) >= 3))
    assert_gives(front, lambda clip: every_frame(clip)[3:])


@pytest.mark.parametrize("name", ["", "..", "a/b", "stats.json", "-x", "a\n", "parts", "Refused", "findings", "MEL", 3])
def test_an_output_name_must_be_fit_for_a_folder(name):
    with pytest.raises(ConfigError, match="cannot be its folder's name"):
        frontend(lambda x: {"mel": levels(x), name: levels(x)})


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("ThreeArguments", "only a waveform and perhaps its lengths.*speaker"),
        (lambda x: {"mel": levels(x), "size": torch.ones(1)}, r"'size' as \[1\] for 1 s"),
        (lambda x: levels(x).numpy(), "ndarray in place of a tensor"),
        (lambda x: {"mel": levels(x), "attention_mask": loud(x).long()}, "would mask nothing"),
        (lambda x: {}, "an empty dict"),
        (lambda x: (levels(x), levels(x) > -9), "whole frames"),
        (lambda x: (levels(x), torch.rand(loud(x).shape) > 0.5), "random values"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(module, message):
    with pytest.raises(ConfigError, match=message):
        frontend(module)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda x: (levels(x), loud(x)[:, :250]), "has 298 frames"),
        (lambda x: {"mel" if x.shape[1] < 40000 else "other": levels(x)}, "its outputs are"),
        (lambda x: levels(x)[:, : 4 if x.shape[1] < 40000 else 3], "have 3 values"),
    ],
)
def test_an_utterance_for_which_the_module_breaks_its_form_is_bad(module, message):
    with pytest.raises(BadItem, match=message):
        frontend(module).features(Chunk(np.resize(speech(0), 48000)))


def test_a_ready_module_is_left_as_it_was():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        convolution = torch.nn.utils.weight_norm(torch.nn.Conv1d(1, 3, 400, 160))
    module = torch.nn.Sequential(convolution, torch.nn.Dropout())
    front = frontend(module)
    found = front.features(Chunk(CLIPS[0]))[""]
    front.to(torch.device("meta"))
    assert all(part.training for part in module.modules())
    assert all(parameter.requires_grad and parameter.is_cpu for parameter in module.parameters())
    np.testing.assert_allclose(found, convolution(torch.from_numpy(CLIPS[0])[None]).detach().T, atol=1e-6)


def test_secrets_are_not_recorded():
    def built(secret):
        hidden = {"hf_token": secret, "apiKey": secret, "db": [{"password": secret}], "url": f"s3://me:{secret}@b/m.pt"}
        return build_frontend(ModuleOptions(class_path="user_frontends.Speech", init_args={**hidden, **harmless}))

    harmless = {"tokenizer": "bpe", "pad_token": 0, "num_tokens": 5, "key_dim": 8, "monkey": "a", "token": None}
    first, second = built("hunter2"), built("hunter3")
    assert "hunter" not in json.dumps(first.describe()) and first.describe() == second.describe()
    assert harmless.items() <= first.describe()["init_args"].items()


def log_mel(dtype=torch.float32, floor=1e-6, then=lambda mels: mels, **options):
    transform = torchaudio.transforms.MelSpectrogram(**{"n_mels": 40, **options}).to(dtype)
    return frontend(lambda x: then(transform(x.to(dtype)).add(floor).log())).probe()


def test_the_probe_forgives_rounding():
    """float64 rounds differently from float32 in every operation, as another machine's FFT might."""
    stored = json.loads(json.dumps(log_mel(floor=1e-10), allow_nan=False))
    assert stored != log_mel(torch.float64, 1e-10) and same_values(stored, log_mel(torch.float64, 1e-10))


@pytest.mark.parametrize(
    "edit",
    [
        {"floor": 1.1e-6},
        {"f_max": 7990},
        {"n_mels": 41},
        {"hop_length": 201},
        {"pad_mode": "constant"},
        {"then": lambda mels: mels + 0.001},
        {"then": lambda mels: mels.flip(1)},
        {"then": lambda mels: mels.roll(1, 2)},
        {"then": lambda mels: mels.clamp(max=7)},
        {"then": lambda mels: (mels, mels.mean(1) > -13)},
        {"then": lambda mels: {"mel": mels}},
    ],
)
def test_the_probe_notices_an_edit(edit):
    assert not same_values(log_mel(), log_mel(**edit))


@pytest.mark.parametrize(
    "module",
    [
        lambda gain: lambda x: levels(x) * torch.tensor([1e3, 1e3, 1e3, gain / 100])[:, None],
        lambda gain: lambda x: (levels(x) * gain, levels(x)[:, 0] > 99),
        lambda gain: lambda x: x.unfold(1, 400, 160).abs().mean(2).log() * gain,
    ],
    ids=["in a small bin", "in frames that do not count", "beside infinities"],
)
def test_the_probe_notices_an_edit_that_is_hard_to_see(module):
    first, again, edited = (frontend(module(gain)).probe() for gain in (1, 1, 3))
    assert same_values(json.loads(json.dumps(first, allow_nan=False)), again) and not same_values(first, edited)


def test_the_probes_signals_never_change():
    """Stored results hold what modules gave on them."""
    sums = [int(np.abs(signal * 32768).sum(dtype=np.float64)) for signal in signals(16000)]
    assert sums == [277725798, 280507, 179467119, 87929059, 140625027]
