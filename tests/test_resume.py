"""Never redoing work, and never reusing the wrong work."""

import os
import re
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from running import Running, cli, fit, start_cli, start_ranks, stats, visible_files, wait_for, write_config
from samples import assert_caiman, assert_same, encoded, speech, write, write_clips, write_tar

SLOW_FRONT_END = """import time, torch
class Slow(torch.nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes

    def forward(self, x):
        if x.shape[-1] in self.sizes:
            print(x.shape[-1], file=open("reads", "a"), flush=True)
            time.sleep(0.003)
        return x.unfold(-1, 80, 160)
"""


def reused(finished):
    """(shards reused, shards in all)."""
    found = re.search(r"Reused saved progress for (\d+) of (\d+) shards", finished.ok().said)
    return (int(found[1]), int(found[2])) if found else None


def reads():
    return Path("reads").read_text().split() if Path("reads").exists() else []


@pytest.fixture
def slow(clips):
    """300 recordings, each of which takes a moment and notes that its features were computed."""
    write("front.py", SLOW_FRONT_END)
    write("data/wav.scp", "".join(f"u{n} speech/u{n % 11:02}.flac\n" for n in range(300)))
    write("data/utt2spk", "".join(f"u{n} s{n % 7}\n" for n in range(300)))
    frontend = {"class_path": "front.Slow", "init_args": {"sizes": list(map(len, clips))}}
    write_config("data", frontend=frontend, data={"num_workers": 1}, stats={"group_by": "speaker"}, dump={"shards": 2})


@pytest.mark.parametrize(("seed", "command"), [(0, "fit"), (1, "fit"), (2, "dump")])
def test_runs_killed_at_random_moments_resume_on_other_ranks(slow, seed, command):
    fit("output.dir=whole", command=command).ok()
    os.unlink("reads")
    generator, layouts = np.random.default_rng(seed), (2, 1, 3)
    for ranks in layouts:
        goal = len(reads()) + generator.integers(20, 70)
        running = start_ranks(ranks, command, "--config", "stats.yaml")
        wait_for(lambda: len(reads()) >= goal)  # noqa: B023
        time.sleep(generator.uniform(0, 0.01))
        for rank in running:
            os.killpg(rank.pid, signal.SIGTERM if (seed, ranks) == (1, 1) else signal.SIGKILL)
        assert all(rank.wait().status for rank in running) and not visible_files()
    assert reused(fit(command=command, ranks=2))
    assert_same(stats(), stats("whole"))
    for name, group in stats("whole")["groups"].items():
        np.testing.assert_allclose(stats()["groups"][name]["var"], group["var"], rtol=1e-6)
    assert len(reads()) <= 300 + sum(layouts) * 16  # a shard here has at most 16 entries
    if command == "dump":
        assert all(visible_files()[name] == visible_files("whole")[name] for name in ("0_2.npy", "1_2.npy", "1_2.len"))


def fit_on_a_full_disk(command, room):
    from featstats_pl.cli import main

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    return main([command, "--config", "stats.yaml"])


@pytest.mark.parametrize(("command", "room"), [("fit", 60_000), ("dump", 5_000_000)])
def test_a_full_disk_is_named_and_the_run_continues_afterwards(slow, command, room):
    Running(fit_on_a_full_disk, [command, room]).wait().failed(1, "Cannot write to out")
    assert not visible_files()
    assert reused(fit(command=command))
    fit("output.dir=whole").ok()
    assert_same(stats(), stats("whole"))


def test_only_added_or_changed_shards_are_read(shards):
    write_config("shard-{0..1}.tar")
    assert reused(fit()) is None
    assert reused(fit("data.sources=shard-{0..2}.tar", ranks=2)) == (2, 3)
    assert_caiman(stats(), shards)
    more = write_clips("speech", [speech(12)])
    write_config("speech", "shard-*.tar")
    assert reused(fit()) == (3, 4)
    assert reused(fit()) == (4, 4)
    assert reused(fit("--recompute")) is None
    write_tar("shard-1.tar", {"new": (speech(13), "")})
    os.unlink("shard-2.tar")
    assert reused(fit()) == (2, 3)
    assert_caiman(stats(), [*more, *shards[:7], speech(13)])


def test_among_many_shards_a_change_costs_only_its_own():
    clips = [speech(n)[n * 10 :][:4000] for n in range(200)]
    for number, clip in enumerate(clips):
        write_tar(f"shards/{number:03}.tar", {"u": (clip, "")})
    write_config("shards")
    fit().ok()
    os.unlink("shards/100.tar")
    write_tar("shards/000.tar", {"u": (clips[100], "")})
    assert reused(fit()) == (198, 199)
    assert_caiman(stats(), clips[1:])
    (file,) = Path("out/.featstats/progress").rglob("*.tasks")
    assert file.stat().st_size < 200 * 6500  # for 80 bins: exact sums, min, max and the report


def test_a_line_inserted_in_a_manifest_costs_only_its_shard(slow):
    fit().ok()
    lines = Path("data/wav.scp").read_text().splitlines(keepends=True)
    write("data/wav.scp", "".join([*lines[:5], "extra speech/u00.flac\n", *lines[5:]]))
    done, total = reused(fit())
    assert total - done <= 4 and stats()["utterances"] == 301


@pytest.mark.parametrize("change", ["frontend.window=hamming", "data.max_duration=2.5", "stats.max_utterances=4"])
def test_progress_is_not_reused_for_other_settings(clips, change):
    write_config("speech", frontend={"preset": "caiman"})
    fit().ok()
    assert reused(fit(change)) is None
    fit(change, "output.dir=fresh").ok()
    assert_same(stats(), stats("fresh"))


def test_progress_is_not_reused_after_the_users_module_or_a_file_changes(clips):
    code = (
        "import torch\nclass Front(torch.nn.Module):\n    def forward(self, x):\n        return x.reshape(-1, 1) * {}\n"
    )
    write_config("speech", frontend={"class_path": "front.Front"})
    write("front.py", code.format(1))
    fit().ok()
    before = stats()["var"][0]
    write("front.py", code.format(10))
    assert reused(fit()) is None and stats()["var"][0] == pytest.approx(100 * before)
    write("speech/u03.flac", encoded(clips[3] / 2))
    fit().ok()
    assert stats()["var"][0] < 99 * before


def test_damaged_progress_is_read_again(clips):
    write_config("speech")
    for seed in range(4):
        fit().ok()
        assert_caiman(stats(), clips)
        file = max(Path("out/.featstats/progress").rglob("*.tasks"), key=os.path.getsize)
        data, at = file.read_bytes(), np.random.default_rng(seed).integers(file.stat().st_size)
        file.write_bytes(data[:at] + b"\xff" * (seed % 2) + data[at + 1 :] * (seed % 2))


def test_parts_run_together_and_merge_to_the_whole(shards):
    write_config("shard-*.tar", output={"formats": ["wenet"]})
    for part in [start_cli("fit", "--config", "stats.yaml", "--part", f"{k}/4") for k in range(4)]:
        part.wait().ok()
    assert stats("out/parts/3_4")["utterances"] == 0
    cli("export", "out/parts/0_4", "--formats", "wenet").failed(1, "only part 0 of 4")
    cli("merge", "out", "--output", "out").ok()
    assert_caiman(stats(), shards)
    assert "global_cmvn" in visible_files()
    cli("check", "out", "--config", "stats.yaml").ok()

    merge = ("merge", "out", "--output", "merged")
    cli("merge", "out", "out/parts/1_4", "--output", "merged").failed(1, "overlap", "1_4")
    fit("--part", "2/4", "frontend.preset=kaldi").ok()
    cli(*merge).failed(1, "frontend.preset is caiman", "2_4")
    os.unlink("out/parts/2_4/stats.json")
    cli(*merge).failed(1, "missing", "2_4")
    fit("--part", "0/2").ok()
    cli(*merge).failed(1, "overlap", "0_2")
    assert not Path("merged").exists()


def test_corpora_merge_unless_they_overlap_or_differ(shards):
    more = write_clips("speech", [speech(n) for n in range(12, 16)])
    write_config("shard-*.tar")
    for folder, *overrides in (
        ("tars",),
        ("clips", "data.sources=speech"),
        ("one-tar", "data.sources=shard-1.tar"),
        ("one-clip", f"data.sources={write('list.txt', 'speech/u02.flac')}"),
        ("kaldi", "data.sources=speech", "frontend.preset=kaldi"),
        ("sample", "data.sources=speech", "stats.max_utterances=2"),
    ):
        fit(f"output.dir={folder}", *overrides).ok()
    cli("merge", "tars", "clips", "--output", "out", "--formats", "kaldi").ok()
    assert_caiman(stats(), shards + more)
    for other, words in (
        ("one-tar", "shard-1.tar"),
        ("one-clip", "overlap"),
        ("kaldi", "frontend"),
        ("sample", "sample"),
    ):
        cli("merge", "out", other, "--output", "bad").failed(1, other, words)


def test_a_trial_run_does_not_cost_the_saved_work(shards):
    write_config("shard-*.tar")
    for trial in ("data.seed=0", "stats.max_utterances=2", "frontend.preset=kaldi"):
        fit(trial).ok()
    assert reused(fit()) == (3, 3)
    fit("data.sources=shard-1.tar").ok()
    assert reused(fit()) == (3, 3)


def test_a_lost_shard_is_listed_once_and_weighed_against_all_shards(shards):
    write("shard-3.tar", b"damaged")
    write_config("shard-*.tar", data={"on_error": "skip", "max_bad_share": 0.3})
    for command, *overrides in (("fit",), ("dump",), ("fit", "stats.max_utterances=1")):
        for part in range(2):
            fit("--part", f"{part}/2", *overrides, command=command).ok()
        cli("merge", "out", "--output", "out").ok()
        assert stats()["skipped"] == 1
