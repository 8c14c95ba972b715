"""Every codebook in one pass."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from running import cli, fit, stats, write_config
from safetensors.numpy import save_file

CODES = [np.random.default_rng(n).integers(0, [60, 32, 8], (100 + n, 3)) for n in range(24)]


@pytest.fixture(autouse=True)
def codes():
    os.mkdir("codes")
    for number, array in enumerate(CODES):
        np.save(f"codes/{number:02}.npy", array)
    write_config("codes", frontend=None, data={"num_workers": 0}, stats={"tokens": {"column": "all", "size": 64}})


def assert_counts(arrays):
    for column in range(max(array.shape[1] for array in arrays)):
        ids = np.concatenate([array[:, column] for array in arrays if column < array.shape[1]])
        assert stats(f"out/codebook{column}")["tokens"] == Counter(map(str, ids))
    assert stats()["frames"] == sum(map(len, arrays))


def test_each_codebook_is_counted_shown_resumed_and_checked():
    said = fit("output.report=true", "output.table=true", ranks=2).ok().said
    assert_counts(CODES)
    shares = np.bincount(np.concatenate(CODES)[:, 1]) / sum(map(len, CODES))
    words = f"32 of 64 (50.0%), perplexity {np.exp(-(shares * np.log(shares)).sum()):.1f}"
    reports = [Path("out", folder, "report.html").read_text() for folder in ("", "codebook1")]
    assert all(words in text for text in (said, *reports))
    assert len(Path("out/codebook2/utterances.jsonl").read_text().splitlines()) == len(CODES)
    cli("check", "out").ok()
    np.save("codes/24.npy", CODES[0][:7])
    cli("check", "out").failed(1, "inputs were changed")
    assert "Reused" in fit("output.table=true").ok().said
    assert_counts([*CODES, CODES[0][:7]])
    fit("stats.tokens.size=59", "output.table=true", "data.on_error=skip").failed(1, ".npy: column 0 gives the id 59")


def test_parts_merge_though_only_one_has_the_last_codebook():
    np.save("codes/24.npy", wide := np.ones((5, 4), int))
    fit().failed(1, "differ in width")
    for part in range(2):
        fit("--part", f"{part}/2", "data.sources.0={path: codes, feature_axis: -1}").ok()
    assert "1 of 64" in cli("merge", "out", "--output", "out").ok().said
    assert_counts([*CODES, wide])


def test_centroids_that_no_frame_has_count_for_the_size():
    centroids = np.array([[10, 10, 4], [999, 0, 0], [50, 20, 4], [999, 9, 9]], np.float32)
    save_file({"centroids": centroids}, "centroids.safetensors")
    write_config("codes", frontend=None, data={"num_workers": 0}, centroids="centroids.safetensors")
    assert "2 of 4 (50.0%)" in fit("dump.format=text", command="dump").ok().said
    nearest = [np.square(array[:, None] - centroids).sum(axis=2).argmin(axis=1) for array in CODES]
    assert Path("out/0_1.km").read_text() == "".join(" ".join(map(str, ids)) + "\n" for ids in nearest)
    assert Path("out/dict.km.txt").read_text() == "0 1\n1 1\n2 1\n3 1\n"


class Quantizer(torch.nn.Module):
    def forward(self, samples):
        return (samples[..., : samples.shape[-1] // 400 * 400].reshape(-1, 400)[:, :2] * 7 + 8).round()


@pytest.mark.parametrize("arrangement", ["workers", "device"])
def test_a_front_ends_codes_are_dumped_as_integers(clips, arrangement):
    data = {"num_workers": 0, "frontend_on": arrangement}
    tokens = {"column": "all", "size": 16}
    write_config("speech", frontend={"class_path": "test_codebooks.Quantizer"}, data=data, stats={"tokens": tokens})
    fit("output.table=true", command="dump").ok()
    expected = [Quantizer()(torch.from_numpy(clip)).long().numpy() for clip in clips]
    assert_counts(expected)
    assert np.load("out/0_1.npy").dtype.kind == "i" and (np.load("out/0_1.npy") == np.concatenate(expected)).all()
