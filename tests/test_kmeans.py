"""`featstats kmeans` and `centroids:`, against scikit-learn and plain NumPy."""

import json
import os
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from gpus import on_gpus
from running import Running, cli, fit, stats, write_config
from safetensors.numpy import load_file, save_file
from samples import speech, write_clips
from sklearn.cluster import KMeans

import featstats_pl
from featstats_pl import AudioDataModule, FeatstatsError
from featstats_pl.cli import main
from featstats_pl.cluster.layout import RankLayout
from featstats_pl.config.load import load_config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.frontends.centroids import Centroids
from featstats_pl.passes.fit import run_job
from featstats_pl.passes.job import Job
from featstats_pl.passes.kmeans import saved, schedule
from featstats_pl.passes.kmeans.start import next_centroids


def squared_distances(frames, centroids):
    return np.square(frames[:, None].astype(np.float64) - centroids).sum(axis=2)


def centroids_in(folder="out"):
    return load_file(f"{folder}/centroids.safetensors")["centroids"]


def stored(folder, frames, files):
    os.mkdir(folder)
    for number, part in enumerate(np.array_split(frames, files)):
        np.save(f"{folder}/{number:04}.npy", part)
    return {"path": folder, "feature_axis": -1}


def blobs(count, centres=30, offset=0.0, seed=0):
    generator = np.random.default_rng(seed)
    means = offset + 4 * generator.normal(size=(centres, 6))
    return (means[generator.integers(centres, size=count)] + generator.normal(size=(count, 6))).astype(np.float32)


def configure(*sources, clusters=20, frontend=None, **sections):
    write_config(*sources, frontend=frontend, data={"num_workers": 0}, kmeans={"clusters": clusters}, **sections)


def kmeans(*overrides, ranks=1):
    return fit(*overrides, ranks=ranks, command="kmeans")


def test_more_frames_than_the_sample_holds_on_any_ranks_and_workers():
    frames = blobs(24_000, offset=1000)
    configure(
        *(stored(f"f{n}", part, 3) for n, part in enumerate(np.split(frames, 4))), output={"formats": ["sklearn"]}
    )
    kmeans().ok()
    distances = squared_distances(frames, centroids_in())
    peer = KMeans(20, n_init=3, random_state=0).fit(frames.astype(np.float64))
    assert distances.min(axis=1).sum() <= squared_distances(frames, peer.cluster_centers_).min(axis=1).sum()
    model = joblib.load("out/kmeans.bin")
    np.testing.assert_array_equal(model.cluster_centers_, centroids_in())
    np.testing.assert_array_equal(model.predict(centroids_in()), np.arange(20))

    kmeans("output.dir=two", "data.num_workers=2", ranks=2).ok()
    assert Path("two/centroids.safetensors").read_bytes() == Path("out/centroids.safetensors").read_bytes()
    kmeans("data.seed=1", "output.formats=[]").ok()
    assert not np.array_equal(centroids_in(), centroids_in("two"))
    np.testing.assert_array_equal(joblib.load("out/kmeans.bin").cluster_centers_, centroids_in())


def _killed_in_pass(number):
    finished = schedule.Clustering.finished
    saved._SHARE_OF_TIME = np.inf

    def dying(self, task, tally):
        finished(self, task, tally)
        if self._number == number and len(self._done) == 2:
            os._exit(9)

    schedule.Clustering.finished = dying
    main(["kmeans", "--config", "stats.yaml"])


def test_it_resumes_inside_a_pass_and_starts_again_on_other_data():
    configure(stored("f0", blobs(1200), 4))
    kmeans("output.dir=whole").ok()
    assert Running(_killed_in_pass, [0]).wait().status == 9
    stopped = Running(_killed_in_pass, [1]).wait()
    assert stopped.status == 9 and "Sampling frames: reused saved progress for 2 of 4" in stopped.said
    assert "pass 1: reused saved progress for 2 of 4" in kmeans().ok().said
    np.testing.assert_array_equal(centroids_in(), centroids_in("whole"))

    np.save("f0/0000.npy", blobs(300, offset=50))
    assert "saved centroids" not in kmeans().ok().said
    assert centroids_in().max() > 40
    featstats_pl.fit("stats.yaml")
    assert centroids_in().max() > 40  # a later run in the folder leaves them


def test_a_mixture_weighs_its_sources():
    first, second = blobs(300), blobs(100, offset=9)
    configure({**stored("a", first, 3), "repeat": 1}, {**stored("b", second, 2), "repeat": 6}, clusters=1)
    kmeans().ok()
    np.testing.assert_allclose(centroids_in()[0], np.concatenate([first, *[second] * 6]).mean(axis=0), atol=1e-4)


def test_empty_clusters_take_different_far_frames():
    spare = torch.tensor([[0.0], [1], [50], [50], [-20]])
    found = next_centroids(np.zeros((3, 1), np.float32), np.array([[0.0], [4], [0]]), np.array([0, 2.0, 0]), spare)
    assert found.tolist() == [[50], [2], [-20]]


def test_near_ties_are_settled_exactly_whatever_the_precision_around():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(40, 64)).astype(np.float32)
    pairs = generator.integers(40, size=(2, 2000))
    frames = (values[pairs].mean(axis=0) + 1e-7 * generator.normal(size=(2000, 64))).astype(np.float32)
    with torch.autocast("cpu"):
        ids = Centroids(values).ids_of(frames)[:, 0]
    np.testing.assert_array_equal(ids, squared_distances(frames, values).argmin(axis=1))


def test_what_cannot_be_clustered_is_refused():
    configure(stored("f", np.repeat(blobs(5), 4, axis=0), 2))
    kmeans("kmeans.clusters=21").failed(2, "21", "20 frames")
    kmeans("kmeans.clusters=6").failed(2, "only 5 different frames")
    kmeans("kmeans.clusters=null").failed(2, "kmeans.clusters=500")
    kmeans("--part", "0/2").failed(2, "parts")
    assert not Path("out/centroids.safetensors").exists()
    kmeans("kmeans.clusters=5").ok()
    assert sorted(centroids_in().tolist()) == sorted(blobs(5).tolist())


def test_centroids_of_a_dump_label_its_audio_and_no_other_front_end():
    write_clips("speech", [speech(number) for number in range(3)])
    configure("speech", frontend="kaldi", clusters=8)
    fit("output.dir=dump", command="dump").ok()
    cli("kmeans", "dump", "--output", "km", "kmeans.clusters=8", "output.report=false", "data.num_workers=0").ok()
    ids = squared_distances(np.load("dump/0_1.npy"), centroids_in("km")).argmin(axis=1)
    counts = {str(token): int(count) for token, count in enumerate(np.bincount(ids))}
    on_dump = ["data.sources=[dump]", "frontend=null"]
    for how in ([], ["data.frontend_on=device"], on_dump):
        featstats_pl.fit("stats.yaml", ["centroids=km", f"output.dir=counts{len(how)}", *how])
        assert stats(f"counts{len(how)}")["tokens"] == counts
    for how in ([], on_dump):
        data = AudioDataModule("stats.yaml", ["centroids=km", "frontend.dither=0", *how])
        (batch,) = data.train_dataloader()
        served = torch.cat([row[:length, 0] for row, length in zip(batch[0], batch[1], strict=True)])
        assert served.dtype == torch.int64 and served.bincount().tolist() == list(counts.values())

    with pytest.raises(FeatstatsError, match=r"fitted on another front end: .*window"):
        featstats_pl.fit("stats.yaml", ["centroids=km", "frontend.window=hamming"])
    save_file({"centroids": centroids_in("km")[::-1].copy()}, "own.safetensors")
    featstats_pl.fit("stats.yaml", ["centroids=own.safetensors", "output.dir=counts0"])
    assert stats("counts0")["tokens"] == {str(7 - int(token)): count for token, count in counts.items()}
    with pytest.raises(FeatstatsError, match="centroids"):
        AudioDataModule("stats.yaml", ["centroids=own.safetensors", *on_dump]).load_state_dict(data.state_dict())
    with pytest.raises(FeatstatsError, match="80 values each, but a frame has 39"):
        featstats_pl.fit("stats.yaml", ["centroids=own.safetensors", "frontend=hubert_mfcc"])
    Path("km.bin").write_text(json.dumps("a pickle"))
    with pytest.raises(FeatstatsError, match="cluster_centers_"):
        featstats_pl.fit("stats.yaml", ["centroids=km.bin"])


def test_a_dumps_front_end_is_known_in_parts_after_a_fit_and_in_subfolders():
    def run(*overrides, **how):
        run_job(Job(load_config("stats.yaml", overrides), **how), RankLayout())

    def origins(source):
        return PreparedData(load_config({"data": {"sources": [source]}})).origins("kmeans")

    write_clips("speech", [speech(number)[:2000] for number in range(2)])
    configure("speech", frontend={"class_path": "user_frontends.TwoSpectra"}, clusters=2)
    run(dumping=True, part=(0, 1))
    in_parts = origins("out")
    assert [one.frontend["output_name"] for one in in_parts.values()] == ["all", "low"]
    run()
    assert origins("out") == in_parts
    with pytest.raises(FeatstatsError, match="different front ends"):
        run("data.sources=[out]", "frontend=null", "output.dir=km", clustering=True)

    save_file({"centroids": np.eye(7, dtype=np.float32)}, "own.safetensors")
    run("data.sources=[out/low]", "frontend=null", "output.dir=ids", "centroids=own.safetensors", dumping=True)
    with pytest.raises(FeatstatsError, match="ids is a dump of ids"):
        origins("ids")


@on_gpus()
def test_on_a_gpu():
    write_clips("speech", [speech(number) for number in range(3)])
    configure("speech", frontend="kaldi", clusters=8)
    assert not main(["kmeans", "--config", "stats.yaml", "trainer.accelerator=cuda", "trainer.devices=1"])
    found = []
    for accelerator in ("cpu", "cuda"):
        overrides = [f"trainer.accelerator={accelerator}", "trainer.devices=1", f"output.dir={accelerator}"]
        featstats_pl.fit("stats.yaml", ["centroids=out", *overrides])
        found.append([stats(accelerator)["tokens"][str(token)] for token in range(8)])
    np.testing.assert_allclose(*found, atol=1)
