"""Codecs, VAEs and torchaudio's encoders, with tiny random weights, against each library's values for a clip alone."""

import dataclasses
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchaudio
import transformers
from gpus import logged, on_gpus
from running import write_config
from samples import assert_moments, encoded, on_grid, speech, write

import featstats_pl
from featstats_pl import AudioDataModule, FeatstatsError
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.frontend import EncoderOptions
from featstats_pl.frontends.build import build_frontend
from featstats_pl.passes.counting.placement import _flipped_codes, place_frontend

SEANET = {"hidden_size": 8, "num_filters": 4, "codebook_size": 16, "sampling_rate": 8000, "upsampling_ratios": [5, 4]}
ENCODEC = {**SEANET, "num_lstm_layers": 1, "codebook_size": 1024, "target_bandwidths": [4.0, 16.0]}
ATTENTION = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
DAC = {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "codebook_size": 16, "n_codebooks": 4}
HUBERT = {"model_type": "hubert", "hidden_size": 8, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
MIMI = {"num_quantizers": 4, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "upsample_groups": 8}
STEREO = {"audio_channels": 2, "normalize": True, "norm_type": "time_group_norm", "use_causal_conv": False}
CODECS = {  # each has 4 codebooks
    "mimi": ("Mimi", {**SEANET, **ATTENTION, **MIMI, "num_key_value_heads": 2}),
    "encodec": ("Encodec", ENCODEC),
    "encodec in chunks": ("Encodec", {**ENCODEC, **STEREO, "chunk_length_s": 0.25, "overlap": 0.01}),
    "dac": ("Dac", {**DAC, "downsampling_ratios": [4, 5], "sampling_rate": 8000}),
    "xcodec": (
        "Xcodec",
        {
            "acoustic_model_config": {**DAC, "model_type": "dac", "downsampling_ratios": [8, 5, 4, 2]},
            "semantic_model_config": {**HUBERT, **ATTENTION},
            "codebook_size": 16,
            "target_bandwidths": [0.2, 0.8],
        },
    ),
}


def randomised(model):
    """Biases and codebooks start at zero, which would hide padding and make every code 0."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith(("cluster_usage", "inited", "initialized")):
            tensor += (0.01 if "bias" in name else 0.1 if "embed" in name else 0.3) * torch.randn_like(tensor)
    return model.eval().requires_grad_(False)


def saved_codec(kind):
    name, settings = CODECS[kind]
    if not hasattr(transformers, f"{name}Model"):
        pytest.skip(f"this transformers has no {name}")
    torch.manual_seed(0)
    model = randomised(getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**settings)))
    model.save_pretrained("tiny")
    return model


def saved_vae(folder="tiny"):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    sizes = {"encoder_hidden_size": 4, "decoder_channels": 2, "decoder_input_channels": 2, "channel_multiples": [1, 2]}
    model = randomised(diffusers.AutoencoderOobleck(downsampling_ratios=[4, 8], sampling_rate=8000, **sizes))
    model.save_pretrained(folder)
    return model


def written_clips(rate, channels, sizes=(5013, 3000, 4444)):
    """Each [1, channels, samples]."""
    clips = [np.stack([speech(n + c)[8000:][:size] for c in range(channels)], 1) for n, size in enumerate(sizes)]
    clips = [on_grid(clip * 0.9 / abs(clip).max()) for clip in clips]
    for number, clip in enumerate(clips):
        write(f"speech/u{number}.wav", encoded(clip, "WAV", rate))
    return [torch.from_numpy(clip.T.copy())[None] for clip in clips]


def clips_for(model):
    config = model.config
    return written_clips(getattr(config, "sampling_rate", 16000), getattr(config, "audio_channels", 1))


def of_the_library(model, audio):
    """(codes [frames, 4], what the quantizer was given, [frames, D]), from its public `encode`."""
    given, method = [], "forward" if model.config.model_type == "dac" else "encode"
    quantize = getattr(model.quantizer, method)
    setattr(model.quantizer, method, lambda latents, *more: given.append(latents) or quantize(latents, *more))
    if model.config.model_type != "encodec":
        codes = model.encode(audio).audio_codes[0]
    elif model.config.chunk_length and transformers.__version__ < "4.56":
        pytest.skip("this transformers takes only padded audio")
    else:
        codes = torch.cat(list(model.encode(audio, bandwidth=16.0).audio_codes[:, 0]), 1)
    delattr(model.quantizer, method)
    latents = torch.cat(given, 2)[0].T
    return codes.T[: len(latents)].numpy(), latents.numpy()


def configure(**frontend):
    data = {"num_workers": 0, "batch_size": 3}
    return write_config("speech", frontend={"model": "tiny", **frontend}, data=data, output={"formats": []})


def in_training(config):
    data = AudioDataModule(config)
    data.setup("fit")
    ((features, lengths, _, ids),) = data.train_dataloader()
    return [features[row, : lengths[row]].numpy() for row in np.argsort(ids)]


def built(**options):
    return build_frontend(EncoderOptions.model_validate({"model": "tiny", **options}))


def in_one_batch(frontend, clips):
    chunks = [chunk for clip in clips for chunk in frontend.chunks([clip[0].T.squeeze(1).numpy()])]
    samples = torch.from_numpy(np.concatenate([chunk.samples for chunk in chunks]))
    found = frontend.features_of_batch(samples, [len(one.samples) for one in chunks], [one.context for one in chunks])
    return {name: [part.numpy() for part in one.values.split(one.lengths)] for name, one in found.items()}


def assert_each_close(found, expected, tolerance=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype and ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=tolerance * abs(theirs).max(), rtol=0)


@pytest.mark.parametrize("kind", CODECS)
def test_codes_and_latents_are_the_librarys(kind):
    model = saved_codec(kind)
    clips = clips_for(model)
    codes, latents = zip(*(of_the_library(model, clip) for clip in clips), strict=True)
    assert len(np.unique(np.concatenate(codes), axis=0)) > 5
    frontend = pickle.loads(pickle.dumps(built(output="codes")))  # as a spawned worker gets it
    assert frontend.codebook_sizes == (model.config.codebook_size,) * 4
    assert_each_close(in_one_batch(frontend, clips)[""], codes, 0)
    assert len(in_one_batch(frontend, [clips[0][..., :1], clips[1]])[""][0]) <= 1
    assert_each_close(in_training(configure(output="codes", codebooks=3)), [one[:, :3] for one in codes], 0)
    assert_each_close(in_one_batch(built(output="latents"), clips)[""], latents)


def test_a_length_on_which_encodecs_own_chunking_fails():
    model = saved_codec("encodec in chunks")
    (clip,) = written_clips(8000, 2, [2 * 1980 + 1])  # the last two chunks are both short
    assert len(in_one_batch(built(output="codes"), [clip])[""][0]) == 100 + 100 + 1
    assert built(output="codes").describe()["chunk_length_s"] == model.config.chunk_length_s


def test_a_training_scripts_low_precision_does_not_reach_the_codec():
    model = saved_codec("encodec")
    clips = clips_for(model)
    with torch.autocast("cpu", torch.bfloat16):
        found = in_one_batch(built(output="latents"), clips)[""]
    assert_each_close(found, [of_the_library(model, clip)[1] for clip in clips])
    rough = built(output="latents", precision="bfloat16")
    assert (
        rough.describe()["precision"] == "bfloat16" and abs(in_one_batch(rough, clips)[""][0] - found[0]).max() > 1e-4
    )


@pytest.mark.parametrize("place", ["workers", "device"])
def test_a_stereo_vae_and_its_scaling_factor(place):
    model = saved_vae("tiny/vae")  # as in a pipeline
    latents = [model.encode(clip).latent_dist.mode()[0].T.numpy() for clip in clips_for(model)]
    write("speech/u3.wav", encoded(np.zeros((5, 2)), "WAV", 8000))
    result = featstats_pl.fit(configure(), [f"data.frontend_on={place}", "output.formats=[diffusers]"])
    assert_moments({"frames": result.frames, "mean": result.mean, "var": result.var}, latents)
    written = json.loads(Path("out/latents_config.json").read_text())["scaling_factor"]
    assert written == result.scaling_factor == pytest.approx(1 / np.concatenate(latents).astype(float).std(), 1e-6)
    assert "too short" in Path("out/skipped.jsonl").read_text()


def test_draws_from_the_posterior_repeat_and_have_its_spread():
    model = saved_vae()
    clips = clips_for(model)
    drawn = in_one_batch(built(posterior="sample"), clips)[""]
    assert_each_close(in_one_batch(built(posterior="sample"), clips[::-1])[""], drawn[::-1], 0)
    posteriors = [model.encode(clip).latent_dist for clip in clips]
    noise = [(one - p.mean[0].T.numpy()) / p.std[0].T.numpy() for one, p in zip(drawn, posteriors, strict=True)]
    assert np.concatenate(noise).std() == pytest.approx(1, abs=0.1) and abs(noise[0][:9] - noise[1][:9]).max() > 1


@pytest.mark.parametrize("name", ["HUBERT_BASE", "torchaudio.pipelines.WAVLM_LARGE"])
def test_an_encoder_of_torchaudio(name, monkeypatch):
    bare = name.rpartition(".")[2]
    real = getattr(torchaudio.pipelines, bare)
    sizes = {"embed_dim": 16, "num_layers": 3, "num_heads": 2, "ff_interm_features": 8, "pos_conv_groups": 2}
    convolutions = [(8, *shape) for _, *shape in real._params["extractor_conv_layer_config"]]
    settings = {**real._params, **{f"encoder_{key}": size for key, size in sizes.items()}}
    bundle = dataclasses.replace(real, _params={**settings, "extractor_conv_layer_config": convolutions})
    make = torchaudio.models.wavlm_model if "WAVLM" in name else torchaudio.models.wav2vec2_model
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(randomised(make(**bundle._params)).state_dict(), f"hub/checkpoints/{bundle._path}")
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    monkeypatch.setattr(torchaudio.pipelines, bare, bundle)

    clips = written_clips(16000, 1)
    states = [bundle.get_model().extract_features(clip[0])[0] for clip in clips]
    found = in_one_batch(built(model=name, layer=[1, 2]), clips)
    for layer in (1, 2):
        assert_each_close(found[f"layer{layer}"], [one[layer - 1][0].detach().numpy() for one in states])
    assert_each_close(in_training(configure(model=name, layer=2)), found["layer2"])
    with pytest.raises(FeatstatsError, match="has 3 layers"):
        built(model=name, layer=4)


def test_what_cannot_work_is_refused_with_the_remedy(monkeypatch):
    saved_codec("encodec")
    written_clips(8000, 1)
    write("bert/config.json", '{"model_type": "bert"}')
    write("hubert/config.json", '{"model_type": "hubert"}')
    write("vae/config.json", '{"_class_name": "AutoencoderOobleck"}')
    write("empty/config.json", Path("tiny/config.json").read_text())
    monkeypatch.setitem(sys.modules, "diffusers", None)
    for frontend, words in [
        ({"output": "codes", "codebooks": 5}, "codebooks is 5, but tiny has 4 codebooks"),
        ({}, "codes or latents"),
        ({"layer": 1}, "Leave layer out"),
        ({"layer": 1, "output": "codes"}, "featstats kmeans"),
        ({"output": "latents", "codebooks": 2}, "goes with output: codes"),
        ({"output": "latents", "posterior": "sample"}, "no VAE"),
        ({"output": "codes", "sample_rate": 16000}, "takes 8000"),
        ({"output": "codes", "channels": 2}, "takes 1"),
        ({"model": "bert", "output": "codes"}, "bert model.*mimi.*class_path"),
        ({"model": "hubert"}, "which of its layers"),
        ({"model": "vae", "output": "codes"}, "has no codes"),
        ({"model": "vae"}, "pip install diffusers"),
        ({"model": "empty", "output": "codes"}, "cannot load"),
        ({"model": "./absent", "output": "codes"}, "no such folder"),
        ({"model": "HUBERT_BAS", "layer": 1}, "HUBERT_BASE"),
        ({"model": "HUBERT_BASE"}, "which of its layers"),
    ]:
        with pytest.raises(FeatstatsError, match=words):
            featstats_pl.fit(configure(**frontend))


def test_a_flipped_code_counts_once_though_it_changes_all_later_codebooks():
    right = np.zeros((100, 8), int)
    rounded, broken = right.copy(), right.copy()
    rounded[:5, 2:] = broken[:, -1] = 1
    assert _flipped_codes(rounded, right) == 5 / (95 * 8 + 5 * 3) and _flipped_codes(broken, right) == 1 / 8


@pytest.mark.skipif(not hasattr(transformers, "MimiModel"), reason="this transformers has no Mimi")
@on_gpus()
def test_mimi_passes_the_trial_on_a_gpu():
    gpu = torch.device("cuda", 0)
    saved_codec("mimi")
    assert place_frontend(built(output="codes"), "auto", gpu, Ranks()).device == gpu, logged()
