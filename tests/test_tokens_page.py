"""The manual's two routes from speech to token shards, with tiny models in folders of the hub's names."""

import os
from pathlib import Path

import numpy as np
import transformers
import webdataset
from safetensors.numpy import load_file
from samples import speech, write_clips
from test_codecs import ATTENTION, HUBERT, saved_codec
from test_docs import blocks, run_commands


def in_shard(folder):
    return list(webdataset.WebDataset([f"{folder}/0_1.tar"], shardshuffle=False).decode())


def test_both_routes_end_in_shards_that_train(monkeypatch):
    saved_codec("mimi")
    os.renames("tiny", "kyutai/mimi")
    sizes = {**HUBERT, **ATTENTION, "model_type": "wav2vec2", "num_hidden_layers": 6}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).save_pretrained("facebook/wav2vec2-base-960h")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("facebook/wav2vec2-base-960h")
    write_clips("speech", [speech(number)[:16000] for number in range(4)])
    for number, path in enumerate(sorted(Path("speech").iterdir())):
        path.with_suffix(".txt").write_text(f"clip {number}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    run_commands("tokens.md")
    assert [sample["npy"].shape[1] for sample in in_shard("codes")] == [4] * 4
    centroids = load_file("km/centroids.safetensors")["centroids"].astype(np.float64)
    nearest = {
        sample["json"]["text"]: np.square(sample["npy"][:, None] - centroids).sum(axis=2).argmin(axis=1).tolist()
        for sample in in_shard("features")
    }
    exec("\n".join(blocks("tokens.md", "python")), page := {})
    served = zip(page["transcripts"], page["tokens"], page["lengths"], strict=True)
    assert {text: tokens[:length, 0].tolist() for text, tokens, length in served} == nearest
    assert sorted(nearest) == [f"clip {number}" for number in range(4)]
