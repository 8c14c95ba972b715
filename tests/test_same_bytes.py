"""No bit of a result depends on how the work was split, and a run rewrites only the files that it changes."""

import base64
import json
import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
import torch
from running import TESTS, Running, cli, rank_environments, stats, together, visible_files, write_config
from samples import caiman_features, encoded, long_speech, speech, tar_bytes, write
from test_stats import OPTIONS, merged_at_random

import featstats_pl
from featstats_pl import FeatstatsError, Result
from featstats_pl.io import stretches
from featstats_pl.output.encoding import encode
from featstats_pl.output.formats.table import FORMATS
from featstats_pl.stats.covariance import Covariance
from featstats_pl.stats.exact import ExactTotal
from featstats_pl.stats.moments import Moments

OF_THE_RUN = ("config", "command", "inputs")  # in stats.json. `inputs` names the stretches that an archive was read in


@pytest.mark.parametrize("seed", range(12))
def test_sums_are_rounded_once(seed):
    """Against fractions, for values of any size side by side, and more frames than 32 bits count."""
    generator = np.random.default_rng(seed)
    rows, width = 9, (1, 5, 300)[seed % 3]
    counts = generator.integers(1, 1 << generator.integers(2, 40), rows)
    sizes = 10.0 ** generator.integers(-40, 40, (rows if seed % 2 else 1, width))
    means = sizes * (generator.choice([0, 1e12], width) + generator.normal(size=(rows, width)))
    variances = sizes**2 * generator.random((rows, width)) * generator.integers(0, 2, width)
    whole = Moments.summed(counts[:4], means[:4], variances[:4])
    for row in range(4, rows):
        whole = whole.merged(Moments.of(int(counts[row]), (means[row], variances[row])))
    shares = [Fraction(int(count), int(counts.sum())) for count in counts]
    for column in range(0, width, 1 + width // 20):
        terms = list(zip(shares, map(Fraction, means[:, column]), map(Fraction, variances[:, column]), strict=True))
        mean = sum(share * own for share, own, _ in terms)
        var = sum(share * ((own - mean) ** 2 + spread) for share, own, spread in terms)
        assert (whole.mean[column], whole.var[column]) == (float(mean), float(var))
    seconds = (generator.integers(1, 10**7, 50) / 22050).tolist()
    assert sum(seconds[:20], ExactTotal()) + sum(seconds[20:], ExactTotal()) == float(sum(map(Fraction, seconds)))


@pytest.mark.parametrize("seed", range(8))
def test_any_order_and_grouping_gives_the_same_record(seed):
    generator = np.random.default_rng(seed)
    utterances = [generator.normal(300 * (seed % 2), 9, (size, 3)) for size in generator.integers(1, 60, 12)]
    for values in utterances:
        values[:, 2] = generator.choice([0.0, -0.0])
    records = set()
    for _ in range(4):
        tally = merged_at_random(utterances * 3, generator)  # so that there are ties
        tally.settle()
        records.add(encode(tally.record()))
    assert len(records) == 1


def test_a_covariance_is_the_same_on_any_number_of_threads():
    frames, found = np.random.default_rng(0).normal(size=(777, 257)), set()
    for threads in (1, 2):
        with threadpoolctl.threadpool_limits(threads):
            (covariance := Covariance()).see(frames, OPTIONS)
        found.add(covariance.matrix.tobytes())
    assert len(found) == 1


class Projected(torch.nn.Module):
    """Two outputs, from a product that MKL rounds differently on more threads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.randn(3072, 64, generator=torch.Generator().manual_seed(0)))

    def forward(self, audio):
        values = (torch.nn.functional.pad(audio, (0, 3072)).unfold(-1, 3072, 160) @ self.weights).transpose(1, 2)
        return {"wide": values[:, :5], "narrow": values[:, 5:8].exp().clamp(max=9)}


def _command(threads, *arguments):
    from featstats_pl.cli import main

    stretches.STRETCH_BYTES = 30_000
    os.sched_getaffinity = lambda process: range(threads)
    return main(arguments)


def run(*more, ranks=1, command="fit", threads=1):
    arguments = [threads, command, "--config", "stats.yaml", *map(str, more)]
    return together([Running(_command, arguments, env) for env in rank_environments(ranks)]).ok()


def write_corpus(generator):
    """An archive that is read in stretches, and overlapping segments of one recording, at an awkward rate."""
    members = []
    for number in range(8):  # so that the parts of a dump divide the recording
        clip = speech(number)[: generator.integers(3000, 9000)]
        members += [(f"t{number}.wav", encoded(clip, "WAV", 22050))]
        members += [(f"t{number}.json", json.dumps({"speaker": f"s{generator.integers(5)}"}).encode())]
    write("clips.tar", tar_bytes(members))
    write("long.wav", encoded(long_speech(19), "WAV"))
    write("data/wav.scp", "long long.wav\n")
    starts = [0, *np.sort(generator.uniform(15.7, 16.3, 11))]  # across the end of the decoder's first block
    write("data/segments", "".join(f"k{n:02} long {at:.3f} {at + 0.7:.3f}\n" for n, at in enumerate(starts)))
    write("data/utt2spk", "".join(f"k{n:02} s{generator.integers(3, 9)}\n" for n in range(12)))


def files_of(folder):
    """But for a dump's shards, the report that `merge` always writes, and what stats.json says of the run itself."""
    files = {name: data for name, data in visible_files(folder).items() if not name.startswith("parts/")}
    for name in [name for name in files if name.endswith("stats.json") and "global" not in name]:
        files[name] = [item for item in json.loads(files[name]).items() if item[0] not in OF_THE_RUN]
    return {name: data for name, data in files.items() if not name.endswith((".npy", ".len", "report.html"))}


def lose_some_progress(folder, generator):
    """As a kill would."""
    for journal in Path(folder).glob(".featstats/progress/*/*.tasks"):
        os.truncate(journal, int(journal.stat().st_size * generator.uniform(0.3, 0.7)))


@pytest.mark.parametrize("seed", range(2))
def test_every_file_is_the_same_however_the_work_is_split(seed):
    generator = np.random.default_rng(seed)
    write_corpus(generator)
    sources = [{"path": "clips.tar", "weight": 0.3}, {"path": "data", "weight": 0.7}]
    write_config(
        *(sources if seed % 2 else ["clips.tar", "data"]),
        frontend={"class_path": "test_same_bytes.Projected"} if seed % 2 else {"preset": "kaldi", "n_mels": 8},
        data={"num_workers": 0},
        stats={"group_by": "speaker", "covariance": True},
        output={"formats": list(FORMATS), "table": True},
    )
    run("output.dir=plain", threads=2)
    expected = files_of("plain")
    assert len(expected) > len(FORMATS)

    run("output.dir=ranks", "data.num_workers=1", ranks=2)
    assert files_of("ranks") == expected
    lose_some_progress("ranks", generator)
    assert "Reused" in run("output.dir=ranks", "data.num_workers=2").said
    assert files_of("ranks") == expected

    for part in range(2):
        run("output.dir=parts", f"--part={part}/2", command="dump" if seed % 2 == 0 else "fit")
    Running(_command, [1, "merge", "parts", "--output", "parts"]).wait().ok()
    assert files_of("parts") == expected

    Result.load("parts").save("saved", list(FORMATS))
    assert files_of("saved") == expected


def times(folder="out"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.stat().st_mtime_ns, path.stat().st_ino) for path in files}


def test_a_run_rewrites_only_the_files_that_it_changes(clips):
    write_config("speech", data={"num_workers": 0}, output={"formats": ["caiman", "wenet"], "table": True})
    featstats_pl.fit("stats.yaml")
    before, means = times(), Path("out/melmeans.pt").read_bytes()
    featstats_pl.fit("stats.yaml")
    assert times() == before

    Path("out/melmeans.pt").write_bytes(b"edited")
    featstats_pl.fit("stats.yaml", ["output.formats=[caiman,wenet,espnet]"])
    changed = {name for name, now in times().items() if now != before.get(name) and ".featstats" not in name}
    assert changed == {"melmeans.pt", "melmeans.pt.kept-1", "feats_stats.npz", "stats.json"}
    assert Path("out/melmeans.pt").read_bytes() == means


def test_merge_takes_what_was_run_last_though_its_files_kept_their_times(clips):
    write_config("speech", data={"num_workers": 0})
    for _ in range(2):
        cli("fit", "--config", "stats.yaml", "--part=0/1", "frontend.n_mels=8").ok()
        cli("merge", "out", "--output", "joined").ok()
        assert len(stats("joined")["mean"]) == 8
        featstats_pl.fit("stats.yaml", ["frontend.n_mels=8", "data.max_duration=3"])
        assert stats("joined")["utterances"] == 11 > stats()["utterances"]


def test_min_and_max_are_of_all_frames_without_a_report(clips):
    os.mkdir("other")
    os.rename("speech/u03.flac", "other/u03.flac")
    write_config({"path": "speech", "weight": 9}, {"path": "other", "weight": 1}, data={"num_workers": 0})
    frames = np.concatenate([caiman_features(clip) for clip in clips])
    for result in (featstats_pl.fit("stats.yaml"), featstats_pl.fit("stats.yaml"), Result.load("out")):
        assert result.min.dtype == result.max.dtype == np.float64
        np.testing.assert_allclose([result.min, result.max], [frames.min(axis=0), frames.max(axis=0)], atol=0.01)
    assert (stats()["min"], stats()["max"]) == (result.min.tolist(), result.max.tolist())


def test_an_earlier_result_gives_its_range_only_if_it_kept_one():
    shutil.copytree(TESTS / "data/format-2", "old")
    stored, whole = stats("old"), Result.load("old")
    assert whole.min.tolist() == stored["profile"]["histogram"]["low"]
    write("old/stats.json", json.dumps({**stored, "profile": None}))
    whole.tally.merge(Result.load("old").tally)
    for result in (whole, Result.load("old")):
        assert result.record()["min"] is None
        with pytest.raises(FeatstatsError, match="--recompute"):
            _ = result.max


def test_an_earlier_covariance_opens():
    products = base64.b64encode(np.array([8, 2, 12], "<f8").tobytes()).decode()
    covariance = {"count": 4, "centre": [1.0, 2.0], "products": products}
    write("old/stats.json", json.dumps({**stats(TESTS / "data/format-2"), "covariance": covariance}))
    assert Result.load("old").covariance.tolist() == [[2, 0.5], [0.5, 3]]
