"""Weights, covariance and named outputs, through ranks, saved progress, parts and the commands."""

import os

import numpy as np
import pytest
import torch
from running import cli, fit, stats, visible_files, write_config
from safetensors.numpy import load_file
from samples import assert_moments, encoded, speech, write
from test_resume import reused

from featstats_pl import Result


def write_arrays(folder, count, mean, frames):
    generator = np.random.default_rng(count)
    arrays = [generator.normal(mean, 1, (generator.integers(*frames), 3)) @ np.tri(3) for _ in range(count)]
    os.mkdir(folder)
    for number, values in enumerate(arrays):
        np.save(f"{folder}/{number}.npy", values)
    return arrays


def weighted(sources, times):
    """(mean, covariance)."""
    frames = np.concatenate([values for source in sources for values in source])
    weights = np.repeat(times, [sum(map(len, source)) for source in sources])
    return np.average(frames, axis=0, weights=weights), np.cov(frames.T, aweights=weights, bias=True)


def assert_weighted(folder, sources, times):
    mean, covariance = weighted(sources, times)
    np.testing.assert_allclose([stats(folder)["mean"], stats(folder)["var"]], [mean, covariance.diagonal()], rtol=1e-10)
    np.testing.assert_allclose(load_file(f"{folder}/covariance.safetensors")["covariance"], covariance, rtol=1e-10)
    assert stats(folder)["frames"] == sum(len(values) for source in sources for values in source)


def test_a_mixture_is_weighed_without_reading_again():
    sources = write_arrays("a", 12, 5, (20, 40)), write_arrays("b", 5, -1, (3, 9))
    frames = np.array([sum(map(len, source)) for source in sources])
    write_config({"path": "a"}, {"path": "b"}, frontend=None, stats={"covariance": True})
    fit(ranks=3).ok()
    assert_weighted("out", sources, [1, 1])
    weights = ("data.sources.0.weight=1", "data.sources.1.weight=3")
    for overrides, times in (
        (["data.sources.1.repeat=2.5"], [1, 2.5]),
        (["data.temperature=0.5"], frames**-0.5),
        (weights, [1 / 12, 3 / 5]),
    ):
        done, total = reused(finished := fit(*overrides))
        assert done == total
        assert_weighted("out", sources, times)
        assert f"b {times[1] * frames[1] / np.dot(times, frames):.1%}" in finished.said
    cli("check", "out").ok()
    cli("check", "out", "--config", "stats.yaml").failed(1, "the mixture", "does not normalise")
    for part in ("0/2", "1/2"):
        fit("--part", part, "output.dir=split", *weights).ok()
    cli("merge", "split", "--output", "split").ok()
    assert_weighted("split", sources, times)
    for name, weight in (("a", 1), ("b", 3)):
        fit(f"data.sources=[{{path: {name}, weight: {weight}}}]", f"output.dir=of-{name}").ok()
    cli("merge", "of-a", "of-b", "--output", "both").ok()
    assert_weighted("both", sources, times)
    fit("data.sources=a", "output.dir=of-a").ok()
    cli("merge", "of-a", "of-b", "--output", "both").failed(1, "different ways")


@pytest.mark.parametrize("sampling", [{"max_utterances": 400}, {"tolerance": 0.05}])
def test_a_sample_of_a_mixture_stands_for_the_mixture(sampling):
    sources = write_arrays("a", 1500, 5, (20, 40)), write_arrays("b", 20, -1, (20, 40))
    write_config({"path": "a", "weight": 1}, {"path": "b", "weight": 1}, frontend=None, stats=sampling)
    fit().ok()
    mean, covariance = weighted(sources, [1 / 1500, 1 / 20])
    assert stats()["utterances"] < 1000
    assert (abs(stats()["mean"] - mean) < 0.05 * np.sqrt(covariance.diagonal())).all()


def test_a_covariance_that_is_too_wide_is_refused():
    np.save("wide.npy", np.ones((2, 1025), np.float32))
    write_config({"path": "wide.npy", "feature_axis": -1}, frontend=None, stats={"covariance": True})
    fit().failed(2, "stats.covariance", "1,024")


class Tracks(torch.nn.Module):
    def forward(self, samples):
        frames = samples[0].unfold(0, 400, 200)
        peak = frames.abs().amax(1, keepdim=True)
        return {"energy": torch.stack([frames.square().mean(1), frames.amin(1)], 1), "peak": (peak, peak[:, 0] > 0.01)}


def tracks_of(clips):
    found = [Tracks()(torch.from_numpy(clip)[None]) for clip in clips]
    peaks = [one["peak"][0][one["peak"][1]].numpy() for one in found]
    return {"energy": [one["energy"].numpy() for one in found], "peak": [one for one in peaks if len(one)]}


@pytest.mark.parametrize("arrangement", ["workers", "device"])
def test_named_outputs_are_each_a_whole_result(clips, arrangement):
    write("speech/u11.wav", encoded(quiet := speech(0) / 256, "WAV", subtype="FLOAT"))
    expected, data = tracks_of([*clips, quiet]), {"frontend_on": arrangement}
    write_config("speech", frontend={"class_path": "test_mixtures.Tracks"}, data=data, output={"formats": ["wenet"]})
    assert "peak: " in fit(ranks=2).ok().said
    for part in ("0/2", "1/2"):
        fit("--part", part, "output.dir=split", command="dump").ok()
    cli("merge", "split", "--output", "split").ok()
    for name, matrices in expected.items():
        for folder in ("out", "split"):
            assert_moments(stats(f"{folder}/{name}"), matrices, 1e-6)
        np.testing.assert_array_equal(Result.load("out").outputs[name].mean, stats(f"out/{name}")["mean"])
        dumped = np.concatenate([np.load(f"split/{name}/{number}_2.npy") for number in range(2)])
        np.testing.assert_allclose(dumped, np.concatenate(matrices), rtol=1e-5)
    assert (stats()["utterances"], stats("out/peak")["skipped"], stats("out/energy")["skipped"]) == (12, 1, 0)
    if arrangement == "device":
        return
    cli("export", "out", "--formats", "kaldi").ok()
    cli("export", "out/peak", "--formats", "espnet").ok()
    cli("report", "out").ok()
    assert {"peak/cmvn.mat", "peak/feats_stats.npz", "energy/report.html", "energy/global_cmvn"} <= set(visible_files())
    assert "sample of peak" in cli("check", "out").ok().said
    done, total = reused(fit())
    assert done == total and "peak/feats_stats.npz" in visible_files()
    fit("frontend=caiman").ok()
    assert sorted(os.listdir("out/peak")) == ["cmvn.mat", "feats_stats.npz"]  # what was exported
