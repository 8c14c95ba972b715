"""train_hooks.Features against the loader's path, which test_frontends.py holds to the toolkits."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from running import fit, stats, write_config
from samples import caiman_features, speech
from torch.nn.utils.rnn import pad_sequence

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.config.presets import PRESETS
from featstats_pl.frontends.build import build_frontend
from train_hooks import Features

MEAN, STD = -3.0, 4.0
CHANGED = [
    {"preset": "espnet", "pad_start": 100, "preemphasis": 0.9},
    {"preset": "lhotse", "pad_start": 7, "win_length": 1001, "n_fft": 1001},
    {"preset": "whisper", "deltas": 1, "stack_frames": 4, "stack_stride": 3},
]


def module(frontend):
    features = Features(frontend).eval()
    width = features.options.width
    features.normalize.set_statistics(np.full(width, MEAN), np.full(width, STD**2))
    return features


def batch(*sizes):
    clips = [speech(n)[3000 : 3000 + size] * np.float32(10.0 ** -(n % 2)) for n, size in enumerate(sizes)]
    return pad_sequence(list(map(torch.from_numpy, clips)), True, torch.nan), torch.tensor(sizes)


def assert_like_the_loader(options, waveforms, lengths, found):
    front, (values, counts) = build_frontend(options), found
    assert values.dtype == torch.float32 and (values.shape[1] == max(counts.max(), 2) or not counts.any())
    for waveform, length, ours, count in zip(waveforms.numpy(), lengths, values, counts, strict=True):
        parts = [front.features(chunk)[""] for chunk in front.chunks([waveform[:length]])]
        expected = np.concatenate([np.empty((0, front.width())), *parts])
        assert count == len(expected) and not ours[count:].any()
        np.testing.assert_allclose(ours[:count], (expected - MEAN) / STD, atol=1e-3)


@pytest.mark.parametrize("frontend", [*PRESETS, *CHANGED], ids=str)
def test_each_utterance_gets_what_the_loader_gives(frontend):
    features = module(frontend)
    for sizes in [(8000, 0, 1, 79, 80, 160, 200, 201, 256, 257, 385, 400, 513, 1359, 1360, 7999), (50,), (3333,)]:
        waveforms, lengths = batch(*sizes)
        assert_like_the_loader(features.options, waveforms, lengths, features(waveforms, lengths))
    assert torch.equal(features(waveforms)[0], features(waveforms, lengths)[0])
    assert features.to("meta")(waveforms.to("meta"), lengths.to("meta"))[0].is_meta


@pytest.mark.parametrize("preset", ["kaldi", "hubert_mfcc"])
def test_it_stays_float32_in_a_16_bit_model(preset):
    features, given = module(preset), batch(8000, 5000)
    expected, _ = features(*given)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(features(*given)[0], expected)
    assert torch.equal(torch.nn.Sequential(features).half()[0](*given)[0], expected)
    with pytest.raises(ValueError, match=r"rounded to torch\.bfloat16"):
        features.bfloat16()(given[0].bfloat16(), given[1])
    assert features.double()(*given)[0].dtype == torch.float64


@pytest.mark.parametrize("preset", ["lhotse", "whisper", "nemo", "funasr", "hubert_mfcc"])
def test_an_export_takes_any_batch_and_length(preset):
    if not hasattr(torch.export, "Dim"):
        pytest.skip("this torch cannot export with named dynamic shapes")
    features = module(preset)
    rows, samples = torch.export.Dim("rows"), torch.export.Dim("samples")
    program = torch.export.export(features, batch(8000, 5000, 3000), dynamic_shapes=({0: rows, 1: samples}, {0: rows}))
    for sizes in [(12345, 100), (2000,), (500, 450), (4000,) * 5]:
        given = batch(*sizes)
        assert_like_the_loader(features.options, *given, program.module()(*given))


def test_a_checkpoint_holds_the_front_end_and_the_statistics(caplog):
    trained, given = module({"preset": "funasr", "n_mels": 20}), batch(8000, 5000)
    saved = safetensors.torch.save(torch.nn.Sequential(trained).state_dict())
    for start, warns in [(None, False), ({"preset": "funasr", "n_mels": 20, "channel": 1}, False), ("whisper", True)]:
        model = torch.nn.Sequential(Features(start))
        model.load_state_dict(safetensors.torch.load(saved))
        assert torch.equal(model[0](*given)[0], trained(*given)[0])
        assert ("the checkpoint's front end" in caplog.text) == warns
    torch.save(trained, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(*given)[0], trained(*given)[0])


def test_dither_is_added_in_training_mode_only():
    dithered, silence = module({"preset": "kaldi", "dither": 2.0}), torch.zeros(1, 32000)
    assert torch.equal(dithered(silence)[0], module("kaldi")(silence)[0])
    noise = torch.randn(1, 32000) * 2 / 32768
    assert dithered.train()(silence)[0].mean() == pytest.approx(module("kaldi")(noise)[0].mean().item(), abs=0.03)


@pytest.mark.parametrize("preset", ["kaldi", "hifigan", "vocos", "whisper"])
def test_gradients_reach_the_waveform(preset):
    waveforms, lengths = batch(8000, 2000)
    module(preset)(waveforms.requires_grad_(), lengths)[0].sum().backward()
    assert waveforms.grad.isfinite().all() and waveforms.grad[1, :2000].any() and not waveforms.grad[1, 2000:].any()


def test_from_a_result_it_normalises_the_corpus(clips):
    write_config("speech", frontend={"preset": "caiman"})
    fit().ok()
    values, counts = Features.from_dir("out")(torch.from_numpy(clips[0])[None])
    expected = (caiman_features(clips[0]) - stats()["mean"]) / np.sqrt(stats()["var"])
    assert counts.tolist() == [len(expected)]
    np.testing.assert_allclose(values[0], expected, atol=1e-3)
    Path("out/stats.json").unlink()
    with pytest.raises(FeatstatsError, match="records no preset"):
        Features.from_dir("out")


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="no front end"):
        Features()(*batch(4000))
    with pytest.raises(RuntimeError, match="no statistics"):
        Features("kaldi")(*batch(4000))
    with pytest.raises(ValueError, match="presets only"):
        Features({"model": "facebook/wav2vec2-base-960h", "layer": 6})
    with pytest.raises(ValueError, match="must be floats"):
        module("kaldi")(torch.zeros(1, 4000, dtype=torch.int16))
    with pytest.raises(ValueError, match="lengths"):
        module("kaldi")(torch.zeros(1, 4000), torch.tensor([4001]))


def test_it_imports_neither_numba_nor_lightning():
    script = "import sys, train_hooks; train_hooks.Features('nemo'); print({'numba', 'lightning'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr
