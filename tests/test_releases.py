"""What d945bea (1) and 53736bb (2) stored opens, is still taken for current, and is reused. See stored_release.py."""

import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from running import TESTS, Running, cli, stats
from samples import assert_same, write
from stored_release import LISTED, train, write_corpus

from featstats_pl import AudioDataModule, FeatstatsError

pytestmark = pytest.mark.parametrize("release", [1, 2])


@pytest.fixture(autouse=True)
def stored(in_scratch_folder, release):
    """As the release left it, after the corpus was written."""
    write_corpus()
    shutil.copytree(TESTS / f"data/release-{release}", ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
    time.sleep(0.05)
    return TESTS / f"data/release-{release}"


def only_in_2(release):
    if release == 1:
        pytest.skip("release 1 had none")


def run(name, *more, command="fit"):
    return cli(command, "--config", f"{name}.yaml", *more).ok().said


def reused(said):
    found = re.search(r"Reused saved progress for (\d+) of (\d+) shards", said)
    return (int(found[1]), int(found[2])) if found else (0, None)


def assert_all_reused(said):
    assert reused(said)[0] == reused(said)[1], said


@pytest.mark.parametrize("name", ["mixed", "grouped", "module", "arrays"])
def test_a_result_still_fits_and_its_progress_is_reused(name, stored):
    cli("check", name, "--config", f"{name}.yaml").ok()
    cli("report", name).ok()
    assert_all_reused(run(name))
    assert_same(stats(name), stats(stored / name), 1e-12)
    assert stats(name)["groups"].keys() == stats(stored / name)["groups"].keys()
    assert stats(name)["profile"]["histogram"] == stats(stored / name)["profile"]["histogram"]


def test_audio_that_was_replaced_since_is_not_trusted(stored):
    before = os.stat("corpus/clips/r1.flac")
    shutil.copyfile("corpus/clips/r2.flac", "corpus/clips/r1.flac")
    os.utime("corpus/clips/r1.flac", ns=(before.st_atime_ns, before.st_mtime_ns))
    cli("check", "grouped", "--config", "grouped.yaml").failed(1, "inputs were changed")
    run("grouped")
    run("grouped", "output.dir=fresh")
    assert_same(stats("grouped"), stats("fresh"), 1e-12)
    assert stats("grouped")["mean"] != stats(stored / "grouped")["mean"]


def test_token_counts_are_reused(stored):
    assert_all_reused(run("tokens"))
    assert Path("tokens/token_counts.tsv").read_text() == (stored / "tokens/token_counts.tsv").read_text()


def test_resampled_progress_is_reused_for_the_resampler_that_made_it(release, stored):
    assert_all_reused(run("resampled", *["frontend.resampler=soxr"] * (release == 1)))
    assert_same(stats("resampled"), stats(stored / "resampled"), 1e-12)


def test_training_does_not_go_on_with_another_resampler(release):
    if release == 1:
        with pytest.raises(FeatstatsError, match=r"set frontend\.resampler: soxr"):
            AudioDataModule("resampled.yaml").setup("fit")
    data = AudioDataModule("resampled.yaml", ["frontend.resampler=soxr"] * (release == 1))
    assert sum(len(batch.ids) for batch in data.train_dataloader()) == 6


def test_parts_merge_with_each_other_and_with_new_ones():
    run("parts", "output.dir=whole")
    cli("merge", "parts", "--output", "old").ok()
    assert_same(stats("old"), stats("whole"))
    cli("check", "old", "--config", "parts.yaml").ok()
    run("parts", "--part", "1/2", "--recompute")
    assert "Warning" not in cli("merge", "parts", "--output", "both").ok().said
    assert_same(stats("both"), stats("whole"))
    cli("check", "both", "--config", "parts.yaml").ok()
    cli("merge", "old", "whole", "--output", "twice").failed(1, "overlap")


def test_a_dump_reads_back_and_is_written_again_alike(stored):
    run("arrays", "data.sources=dump", "output.dir=back")
    np.testing.assert_allclose(stats("back")["var"], stats("dump")["var"], rtol=1e-12)
    run("dump", command="dump")
    for name in ("0_2", "1_2"):
        assert Path(f"dump/{name}.len").read_text() == (stored / f"dump/{name}.len").read_text()
        np.testing.assert_allclose(np.load(f"dump/{name}.npy"), np.load(stored / f"dump/{name}.npy"), atol=1e-3)


@pytest.mark.parametrize(("name", "command"), [("stopped", "fit"), ("stopped-dump", "dump")])
def test_a_stopped_run_continues(release, name, command):
    only_in_2(release)
    done, total = reused(run(name, "output.table=true", command=command))
    assert done == total - 1
    run(name, "output.table=true", "output.dir=fresh", command=command)
    assert_same(stats(name), stats("fresh"))
    assert len(Path(name, "utterances.jsonl").read_text().splitlines()) == len(LISTED)
    if command == "dump":
        np.testing.assert_allclose(np.load(f"{name}/0_1.npy"), np.load("fresh/0_1.npy"), atol=1e-3)


def test_a_mixture_with_an_exclude_list_still_fits(release, stored):
    only_in_2(release)
    cli("check", "weighted", "--config", "weighted.yaml").ok()
    done, total = reused(run("weighted"))
    assert done == total - 1  # but for the shard with the excluded id
    assert_same(stats("weighted"), stats(stored / "weighted"))


def test_the_training_index_is_reused_while_its_files_are_unchanged(release, monkeypatch):
    only_in_2(release)
    opened = []
    monkeypatch.setattr(
        os, "open", lambda path, *more, real=os.open, **named: opened.append(path) or real(path, *more, **named)
    )
    AudioDataModule("listed.yaml").setup("fit")
    assert not [path for path in opened if str(path).endswith(".flac")]
    write("corpus/late.flac", Path("corpus/clips/r0.flac").read_bytes())
    AudioDataModule("listed.yaml").setup("fit")
    assert LISTED[-1] in opened


def resume():
    trainer = train(epochs=2, checkpoint="model.ckpt")
    assert trainer.global_step == 4
    torch.testing.assert_close(trainer.lightning_module.normalize.mean, torch.load("mixed/melmeans.pt"))


def test_training_resumes_from_a_checkpoint():
    Running(resume, []).wait().ok()


def resume_inside_the_epoch():
    assert train(epochs=1, checkpoint="inside-epoch.ckpt", name="listed", overrides=()).global_step == 16


def test_training_resumes_inside_an_epoch(release):
    only_in_2(release)
    assert "starts again" not in Running(resume_inside_the_epoch, []).wait().ok().said
