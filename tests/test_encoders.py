"""Hugging Face encoders against transformers' own hidden states."""

import os

import numpy as np
import pytest
import torch
import transformers
from running import fit, stats, write_config
from samples import assert_moments, long_speech, speech, write_clips

from featstats_pl.base.compat import full_float32
from featstats_pl.base.errors import ConfigError
from featstats_pl.config.frontend import EncoderOptions
from featstats_pl.frontends.build import build_frontend
from featstats_pl.frontends.padded_groups import padded_groups
from featstats_pl.frontends.pretrained import arithmetic

TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "conv_dim": (8,) * 7,
    "num_conv_pos_embedding_groups": 2,
}
TINY_WHISPER = {
    "d_model": 16,
    "encoder_layers": 3,
    "decoder_layers": 1,
    **{f"{part}_attention_heads": 2 for part in ("encoder", "decoder")},
    **{f"{part}_ffn_dim": 16 for part in ("encoder", "decoder")},
    "max_source_positions": 150,
}
STABLE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}


def features(frontend, samples, output=""):
    with torch.no_grad():
        return np.concatenate(
            [frontend.features(chunk)[output] for chunk in frontend.chunks(np.array_split(samples, 3))]
        )


@torch.no_grad()
def hidden_states(name, layer, samples):
    values = transformers.AutoFeatureExtractor.from_pretrained(name)(samples, sampling_rate=16000, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name).eval()
    chunks = values.input_values.split(1_600_000, dim=1)
    return torch.cat([model(chunk, output_hidden_states=True).hidden_states[layer][0] for chunk in chunks]).numpy()


def save_tiny(kind, normalize=True, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(TINY_WHISPER if kind == "whisper" else TINY), **options)
    model = transformers.AutoModel.from_config(config)
    for parameter in model.parameters():  # biases start at zero, which would hide padding that leaks
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("tiny")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize).save_pretrained("tiny")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("wav2vec2", STABLE),
        ("hubert", {"normalize": False}),
        ("hubert", STABLE),
        ("data2vec-audio", {}),
        ("wavlm", {}),
        ("wavlm", STABLE),
    ],
)
def test_a_layer_of_a_tiny_model(kind, options):
    save_tiny(kind, **options)
    frontend = build_frontend(EncoderOptions(model="tiny", layer=2))
    np.testing.assert_allclose(features(frontend, speech(0)), hidden_states("tiny", 2, speech(0)), atol=1e-5)
    assert len(frontend.model.encoder.layers) == 2
    assert [len(list(frontend.chunks([speech(0)[:size]]))) for size in (0, 399, 400)] == [0, 0, 1]


def batch_of(frontend, clips):
    chunks = [chunk for clip in clips for chunk in frontend.chunks([clip])]
    samples = torch.from_numpy(np.concatenate([chunk.samples for chunk in chunks])).to(frontend.device)
    return frontend.features_of_batch(samples, [len(one.samples) for one in chunks], [one.context for one in chunks])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", STABLE),
        ("hubert", {"conv_pos_batch_norm": True}),
        ("data2vec-audio", {}),
        ("wavlm", {}),
        ("whisper", {}),
    ],
)
def test_an_utterances_features_do_not_depend_on_its_batch(kind, options):
    save_tiny(kind, **options)
    frontend = build_frontend(EncoderOptions(model="tiny", layer=[1, 3]))
    clips = [long_speech(7)[1000 * n :][:size] for n, size in enumerate((9001, 400, 70000, 9160, 32768, 5000, 720))]
    if kind != "whisper":  # so that rounding, which norms over 8 channels amplify, cannot hide padding that leaks
        clips = [clip.astype(np.float64) for clip in clips]
        frontend.model.double()
    alone = {name: [features(frontend, clip, name) for clip in clips] for name in frontend.outputs}
    frontend.batched, calls = True, []
    frontend._blocks[0].register_forward_hook(lambda *_: calls.append(None))
    for name, found in batch_of(frontend, clips).items():
        np.testing.assert_allclose(found.values, np.concatenate(alone[name]), atol=1e-5 if kind == "whisper" else 1e-6)
    assert len(calls) < len(clips) / 2
    copy = frontend.copy_on(torch.device("meta"))  # which has no values, so whatever would wait for a GPU raises
    on_device = batch_of(copy, clips)["layer3"]
    assert all(weight.is_cpu for weight in frontend.model.parameters())
    assert len(list(frontend.without_weights().chunks([clips[0]]))) == 1
    assert on_device.lengths == found.lengths and on_device.values.shape == (sum(found.lengths), frontend.width())


def test_groups_hold_each_utterance_once_in_few_shapes_with_little_padding():
    sizes = np.random.default_rng(0).integers(16000, 200000, 300).tolist()
    groups = padded_groups(sizes, longest=200000, capacity=1 << 21, most_padding=1 << 17)
    assert sorted(place for group in groups for place in group.members) == list(range(300))
    assert all(sizes[place] <= size <= min(200000, (1 << 21) / len(one)) for one, size in groups for place in one)
    assert len({size for _, size in groups}) <= 16 and len(groups) < 30
    assert sum(len(members) * size for members, size in groups) < 1.2 * sum(sizes)


def test_several_layers_are_named_outputs():
    save_tiny("hubert", **STABLE)
    frontend = build_frontend(EncoderOptions(model="tiny", layer=[2, 1]))
    assert frontend.outputs == ("layer1", "layer2")
    for layer in (1, 2):
        expected = hidden_states("tiny", layer, speech(0))
        np.testing.assert_allclose(features(frontend, speech(0), f"layer{layer}"), expected, atol=1e-5)
    for layers in ([], [1, 1]):
        with pytest.raises(ValueError, match="different layers"):
            EncoderOptions(model="tiny", layer=layers)


def test_lower_precision_is_recorded_and_off_by_default():
    save_tiny("wav2vec2")
    exact = build_frontend(EncoderOptions(model="tiny", layer=2))
    rough = build_frontend(EncoderOptions(model="tiny", layer=2, precision="bfloat16"))
    assert "precision" not in exact.describe() and rough.describe() == {**exact.describe(), "precision": "bfloat16"}
    rough.batched = True
    with full_float32(), torch.autocast("cpu", enabled=False):
        expected, found = (batch_of(one, [speech(0)[:9000], speech(1)[:7000]])[""].values for one in (exact, rough))
    assert found.dtype == torch.float32 and 1e-4 < (found - expected).abs().mean() < 0.05


def test_tf32_is_on_only_inside_the_encoder():
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    with full_float32():
        with arithmetic("tf32", torch.device("cuda")):
            assert switches() == (True, True)
        with arithmetic("float32", torch.device("cuda")):
            assert switches() == (False, False)


def test_long_audio_goes_in_fairseqs_chunks():
    save_tiny("hubert")
    samples = long_speech(103)
    ours = features(build_frontend(EncoderOptions(model="tiny", layer=1)), samples)
    np.testing.assert_allclose(ours, hidden_states("tiny", 1, samples), atol=1e-4)


def test_a_model_that_lacks_only_its_mask_embedding_is_the_same_in_each_run():
    save_tiny("wav2vec2", mask_time_prob=0.0)
    transformers.AutoConfig.for_model("wav2vec2", **TINY, mask_time_prob=0.05).save_pretrained("tiny")
    first, second = (build_frontend(EncoderOptions(model="tiny", layer=1)).describe() for _ in range(2))
    assert first == second


def test_a_model_that_does_not_say_whether_to_normalise_is_refused():
    save_tiny("hubert")
    os.remove("tiny/preprocessor_config.json")
    with pytest.raises(ConfigError, match="do_normalize"):
        build_frontend(EncoderOptions(model="tiny", layer=1))


def test_a_wrong_layer_or_model_is_refused():
    save_tiny("hubert")
    with pytest.raises(ConfigError, match="has 3 layers"):
        build_frontend(EncoderOptions(model="tiny", layer=4))
    transformers.AutoConfig.for_model("hubert", **{**TINY, "num_hidden_layers": 4}).save_pretrained("tiny")
    with pytest.raises(ConfigError, match="would be random"):
        build_frontend(EncoderOptions(model="tiny", layer=4))
    with pytest.raises(ConfigError, match="cannot load"):
        build_frontend(EncoderOptions(model="./absent/folder", layer=1))


@pytest.mark.downloads
def test_wav2vec2_on_real_weights_through_dump_on_two_ranks():
    name, clips = "facebook/wav2vec2-base-960h", write_clips("speech", [speech(n) for n in range(2)])
    expected = [hidden_states(name, 3, clip) for clip in clips]
    write_config("speech", frontend={"model": name, "layer": 3})
    fit(command="dump", ranks=2).ok()
    np.testing.assert_allclose(np.load("out/0_1.npy"), np.concatenate(expected), atol=1e-3)
    assert_moments(stats(), expected)


@pytest.mark.downloads
@pytest.mark.parametrize("size", [33333, 480000])
def test_whisper_on_real_weights(size):
    name, samples = "openai/whisper-tiny", long_speech(30)[:size]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    mels = extractor(samples, sampling_rate=16000, padding="longest", return_tensors="pt").input_features
    encoder = transformers.AutoModel.from_pretrained(name).encoder.eval()
    # transformers takes only as many frames as it has positions, so give it that many.
    encoder.config.max_source_positions = positions = mels.shape[-1] // 2
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions])
    with torch.no_grad():
        expected = encoder(mels, output_hidden_states=True).hidden_states[2][0]
    frontend = build_frontend(EncoderOptions(model=name, layer=2))
    np.testing.assert_allclose(features(frontend, samples), expected, atol=2e-3)
    assert [len(features(frontend, long_speech(40)[:n])) for n in (500, 33500, 600000)] == [1, 104, 1875]
