"""Ordinary situations in which the default settings must give the right result, or stop and name the remedy."""

import json
import logging
import os
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import soxr
from running import cli, fit, stats, write_config
from samples import assert_caiman, assert_same, encoded, speech, tar_bytes, write, write_clips, write_tar
from test_sources import json_lines
from test_train_hooks import QUIET, Model, train
from user_code import Speech

import featstats_pl
from featstats_pl import AudioDataModule, FeatstatsError
from train_hooks import StatsCallback

SHORT = [speech(number)[:4000] for number in range(36)]
ALONE = {"num_workers": 0}


def epoch():
    return list(AudioDataModule("stats.yaml").train_dataloader())


def both_refuse(words):
    for start in (lambda: featstats_pl.fit("stats.yaml"), epoch):
        with pytest.raises(FeatstatsError, match=words):
            start()


def manifest(name, paths, duration=0.25):
    return write(name, json_lines({"audio_filepath": path, "duration": duration} for path in paths))


@pytest.mark.parametrize(("gone", "refused"), [(20, False), (21, True)])
def test_skipping_stops_at_over_a_tenth_of_a_source_and_twenty_items(gone, refused):
    write_clips("speech", SHORT)
    good = [f"speech/u{n % 36:02}.flac" for n in range(400)]
    large, small = manifest("large.json", good), manifest("small.json", [f"mount/{n}.flac" for n in range(gone)])
    write_config(large, small, data={"on_error": "skip", **ALONE})
    if refused:
        both_refuse(r"of the source small\.json is bad.*data\.max_bad_share")
    assert featstats_pl.fit("stats.yaml", ["data.max_bad_share=0.1"] * refused).utterances == 400


def test_lost_shards_count_for_what_the_others_hold():
    write_tar("0.tar", {f"u{n}": (clip, "") for n, clip in enumerate(SHORT)})
    write("1.tar", b"damaged")
    write_config("*.tar", data={"on_error": "skip", **ALONE})
    both_refuse("50.0% of the source")


def cut_short(clip):
    """Its header is whole, so the damage shows only in decoding."""
    return encoded(clip)[:-500]


@pytest.mark.parametrize("fault", ["durations", "damage"])
def test_the_pass_weighs_a_mixture_as_training_draws_it(fault):
    for number, clip in enumerate(SHORT):
        write(f"a/{number}.flac", encoded(clip))
        write(f"b/{number}.flac", (cut_short if fault == "damage" and number % 2 else encoded)(clip / 20))
    first = manifest("a.json", [f"a/{n}.flac" for n in range(36)])
    if fault == "durations":
        second = manifest("b.json", [f"b/{n}.flac" for n in range(36)], duration=1.0)
        write_config(first, second, data={"temperature": 0.3, **ALONE})
    else:
        write_config({"path": first, "weight": 1}, {"path": "b", "weight": 1}, data={"on_error": "skip", **ALONE})
    result, loader = featstats_pl.fit("stats.yaml"), AudioDataModule("stats.yaml").train_dataloader()
    seen = [row[:length] for _ in range(12) for batch in loader for row, length in zip(*batch[:2], strict=True)]
    assert np.max(abs(np.concatenate(seen).mean(axis=0) - result.mean) / result.std) < 0.02


def test_links_and_subfolders_of_one_source_count_once(clips):
    os.symlink("u00.flac", "speech/link.flac"), os.link("speech/u01.flac", "speech/hard.flac")
    os.mkdir("speech/more"), os.rename("speech/u02.flac", "speech/more/u02.flac")
    write_config({"path": ["speech", "speech/more"]}, data=ALONE)
    featstats_pl.fit("stats.yaml")
    assert_caiman(stats(), clips)
    assert sum(len(batch.ids) for batch in epoch()) == 11


@pytest.mark.parametrize("other", ["speech/more", "link", "copy", "part.json", "shard-1.tar"])
def test_sources_that_overlap_are_refused_unless_that_is_asked_for(clips, shards, other):
    write_clips("speech/more", SHORT[:2]), os.symlink("speech", "link"), manifest("part.json", ["link/u03.flac"])
    shutil.copytree("speech", "copy", copy_function=os.link)
    write_config("speech", "shard-*.tar", other, data=ALONE)
    both_refuse("overlap.*repeat: 1")
    write_config("speech", "shard-*.tar", {"path": other, "repeat": 1}, data=ALONE)
    assert featstats_pl.fit("stats.yaml").utterances > 24


def loud(clip):
    return np.clip(clip / abs(clip).max() * 40, -1, 1)


def shards_with_the_same_keys():
    for shard in range(3):
        clips = [loud(clip) if (shard, n) == (1, 2) else clip / 4 for n, clip in enumerate(SHORT[:4])]
        write_tar(f"shards/{shard}.tar", {f"{n:03}": (clip, "") for n, clip in enumerate(clips)})
    return "shards"


def rows_with_the_same_path():
    import pyarrow.parquet

    clips = [loud(clip) if n == 6 else clip / 4 for n, clip in enumerate(SHORT[:12])]
    rows = [{"audio": {"bytes": encoded(clip), "path": "audio.flac"}} for clip in clips]
    os.mkdir("shards"), pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "shards/0.parquet")
    return "shards"


def folder():
    write_clips("shards", [loud(clip) if n == 6 else clip / 4 for n, clip in enumerate(SHORT[:12])])
    return "shards"


@pytest.mark.parametrize("make", [shards_with_the_same_keys, rows_with_the_same_path, folder])
def test_a_findings_list_leaves_out_just_its_own_however_the_folder_is_spelled(make, monkeypatch):
    write_config(make(), output={"report": True, "table": True}, data=ALONE)
    featstats_pl.fit("stats.yaml")
    ids = [json.loads(line)["id"] for line in Path("out/utterances.jsonl").read_text().splitlines()]
    assert len(set(ids)) == 12 and Path("out/findings/clipping.txt").read_text() == f"{ids[6]}\n"
    os.symlink("shards", "link"), os.mkdir("elsewhere")
    for where, spelled in (
        (".", "shards"),
        (".", "./shards/"),
        (".", "link"),
        ("elsewhere", os.path.abspath("shards")),
    ):
        exclude = os.path.abspath("out/findings/clipping.txt")
        monkeypatch.chdir(where)
        write_config(spelled, output={"dir": "again"}, data={"exclude": exclude, **ALONE})
        assert featstats_pl.fit("stats.yaml").utterances == sum(len(batch.ids) for batch in epoch()) == 11
        assert "clipped" not in stats("again")["marks"]


@pytest.mark.parametrize(
    ("line", "words"),
    [("002", r"names several.*shards/0\.tar:002, shards/1\.tar:002"), ("typo", "no line of list.txt")],
)
def test_an_exclude_list_that_names_too_much_or_nothing_is_refused(line, words):
    write_config(shards_with_the_same_keys(), data={"exclude": write("list.txt", line), **ALONE})
    both_refuse(words)


def test_the_caiman_preset_resamples_shards_with_resampy_and_files_as_dali_does():
    narrow = [encoded(soxr.resample(clip, 16000, 8000), rate=8000) for clip in SHORT[:4]]
    write("a.tar", tar_bytes([(f"{n}.flac", data) for n, data in enumerate(narrow)])), write("b/0.flac", narrow[0])
    write_config("a.tar", "b", data=ALONE)
    featstats_pl.fit("stats.yaml")
    for source, resampler in (("a.tar", "resampy"), ("b", "dali")):
        alone = featstats_pl.fit(
            "stats.yaml", [f"data.sources={source}", f"frontend.resampler={resampler}", "output.dir=x"]
        )
        np.testing.assert_allclose(stats()["sources"][source]["mean"], alone.mean, rtol=1e-12)
    frames = np.concatenate([row[:length] for batch in epoch() for row, length in zip(*batch[:2], strict=True)])
    np.testing.assert_allclose(frames.mean(axis=0), stats()["mean"], atol=1e-3)
    cli("check", "x", "--config", "stats.yaml", "data.sources=b").ok()
    cli("check", "out", "frontend.resampler=dali").failed(1, "frontend.resampler")


def test_the_callback_tests_another_toolkits_file_on_a_sample(clips):
    write_config("speech", data=ALONE)
    for preset in ("caiman", "kaldi"):
        fit("output.dir=theirs", f"frontend.preset={preset}").ok()
        for name in ("melmeans.pt", "melvars.pt"):
            write(f"out/{name}", Path("theirs", name).read_bytes())
        if preset == "caiman":
            assert_same(
                {**stats("theirs"), "mean": train(StatsCallback(), epochs=1)[0].normalize.mean.numpy()}, stats("theirs")
            )
    with pytest.raises(FeatstatsError, match="does not normalise"):
        train(StatsCallback(), epochs=1)


def test_the_callback_prints_the_findings(caplog):
    write_config(folder(), output={"report": True}, data=ALONE)
    with caplog.at_level(logging.WARNING):
        train(StatsCallback(), epochs=1)
    assert "Clipping. 1 of 12" in caplog.text


@pytest.mark.parametrize("guard", ["data module", "callback"])
def test_a_checkpoint_does_not_go_on_under_another_front_end(clips, guard):
    def trained(preset, steps, checkpoint=None):
        config = {"frontend": preset, "output": {"dir": preset, "report": False}}
        if guard == "callback":
            batch = {"values": "audio", "lengths": "lens", "layout": "BT", "sample_rate": 16000}
            model, data, callbacks = OnWaveforms(), Speech(), [StatsCallback({**config, "data": {"batch": batch}})]
        else:
            model, data, callbacks = OnWaveforms(), AudioDataModule({**config, "data": {"sources": "speech"}}), []
        trainer = lightning.Trainer(max_steps=steps, callbacks=callbacks, **QUIET)
        trainer.fit(model, data, ckpt_path=checkpoint)
        return trainer

    trained("kaldi", 1).save_checkpoint("first.ckpt")
    assert trained("kaldi", 2, "first.ckpt").global_step == 2
    with pytest.raises(FeatstatsError, match="The checkpoint was trained on another front end"):
        trained("lhotse", 2, "first.ckpt")


class OnWaveforms(Model):
    def training_step(self, batch, batch_idx):
        return sum(parameter.sum() for parameter in self.parameters())
