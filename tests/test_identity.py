"""What is taken for the same data and the same front end, by saved progress, merge, check and StatsCallback."""

import logging
from contextlib import nullcontext
from pathlib import Path

import lightning
import numpy as np
import pytest
from running import Running, cli, fit, stats, write_config
from samples import assert_caiman, encoded, speech, write, write_tar
from test_resume import reused
from test_train_hooks import QUIET, Model, train
from user_code import Speech

from featstats_pl import AudioDataModule, FeatstatsError
from train_hooks import Features, StatsCallback

MERGE = ("merge", "out", "--output", "merged")
FRONT = """import torch, helper
class Front(torch.nn.Module):  # {}
    def forward(self, x):
        return x[..., : x.shape[-1] // 80 * 80].reshape(-1, 80) * helper.GAIN + {}
"""


def write_segments(order):
    write("data/wav.scp", "a speech/u00.flac\nb speech/u01.flac\n")
    lines = ["a1 a 0 0.3", "b1 b 0 0.5", "a2 a 0.3 1.0", "b2 b 0.5 1.4"]
    write("data/segments", "".join(f"{line}\n" for line in order(lines)))


def test_a_dump_follows_its_manifest_into_another_order(clips):
    write_config("data")
    write_segments(list)
    fit(command="dump").ok()
    fit("--part", "0/2", "output.dir=split", command="dump").ok()
    assert Path("out/0_1.len").read_text().split() == ["30", "50", "70", "90"]
    write_segments(sorted)
    fit(command="dump").ok()
    assert Path("out/0_1.len").read_text().split() == ["30", "70", "50", "90"]
    fit("--part", "1/2", "output.dir=split", command="dump").ok()
    cli("merge", "split", "--output", "split").failed(1, "another order")


def train_expecting(words):
    if not words:
        return train(StatsCallback(), epochs=1) and None
    with pytest.raises(FeatstatsError, match=words):
        train(StatsCallback(), epochs=1)


def test_a_module_is_judged_by_its_values(shards, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    write_config("shard-*.tar", frontend={"class_path": "front.Front"}, data={"num_workers": 0})
    write("helper.py", "GAIN = 1")
    write("front.py", FRONT.format("a comment", 0))
    fit().ok()
    fit("--part", "0/2").ok()
    write("front.py", FRONT.format("another comment", 0))
    assert reused(fit()) == (3, 3)
    fit("--part", "1/2").ok()
    cli(*MERGE).ok()
    Running(train_expecting, [None]).wait().ok()
    write("helper.py", "GAIN = 1.0001 ")
    cli("check", "out", "--config", "stats.yaml").failed(1, "gives other values")
    assert reused(fit()) is None
    write("front.py", FRONT.format("", 19))
    Running(train_expecting, ["gives other values"]).wait().ok()
    fit("--part", "1/2").ok()
    cli(*MERGE).failed(1, "gives other values", "1_2")


def test_parts_of_other_parquet_columns_or_of_another_corpus_are_refused():
    import pyarrow
    import pyarrow.parquet

    for number in range(2):
        columns = {"clean": [encoded(speech(number))], "noisy": [encoded(speech(number + 2))]}
        pyarrow.parquet.write_table(pyarrow.table(columns), f"{number}.parquet")
    write_config({"path": "*.parquet", "column": "clean"})
    fit("--part", "0/2").ok()
    fit("--part", "1/2", "data.sources.0.column=noisy").ok()
    cli(*MERGE).failed(1, "different inputs", "0_2, against 1_2")
    fit("--part", "1/2").ok()
    write_tar("new.tar", {"u": (speech(5), "")})
    fit("--part", "0/1", "data.sources=new.tar").ok()
    cli(*MERGE).failed(1, "0_1, against 0_2, 1_2")


def test_the_grouping_is_no_part_of_the_data(clips):
    write("data/wav.scp", "".join(f"u{n} speech/u{n:02}.flac\n" for n in range(11)))
    write("data/utt2spk", "".join(f"u{n} s{n % 3}\n" for n in range(11)))
    write_config("data")
    fit("stats.group_by=speaker").ok()
    cli("check", "out", "--config", "stats.yaml").ok()
    write("data/utt2spk", "".join(f"u{n} s{n % 2}\n" for n in range(11)))
    cli("check", "out").failed(1, "inputs were changed: data")


@pytest.mark.parametrize("content", [b"not audio", encoded(speech(0)[:10])], ids=["damaged", "empty"])
def test_a_skipped_file_is_read_once_it_is_mended(clips, content):
    write("list.txt", "\n".join(f"speech/u{n:02}.flac" for n in range(11)))
    write_config("list.txt", data={"on_error": "skip"})
    write("speech/u04.flac", content)
    fit().ok()
    done, total = reused(fit())
    assert done == total and stats()["skipped"] == 1
    write("speech/u04.flac", encoded(clips[4]))
    assert reused(fit()) == (total - 1, total)
    assert_caiman(stats(), clips)


def test_stale_statistics_are_named_refused_or_recomputed(shards, caplog):
    write_config("shard-*.tar", data={"num_workers": 0})
    fit("data.sources=shard-0.tar").ok()
    with caplog.at_level(logging.WARNING):
        train(StatsCallback(stale="warn"), epochs=1)
    assert "inputs were added: shard-1.tar, shard-2.tar" in caplog.text and stats()["utterances"] == 7
    with pytest.raises(FeatstatsError, match="stale"):
        train(StatsCallback(), epochs=1)
    model, _ = train(StatsCallback(stale="recompute"), epochs=1)
    assert_caiman(stats(), shards)
    np.testing.assert_allclose(model.normalize.mean, stats()["mean"], rtol=1e-6)
    train(StatsCallback(stale="refuse"), epochs=1)


def test_the_callback_takes_the_trainers_own_data_module(clips):
    batch = {"values": "audio", "lengths": "lens", "layout": "BT"}
    config = {"data": {"batch": batch, "stats_args": {"noise": 0.0}}, "frontend": "caiman", "output": {"dir": "out"}}
    data = Speech(noise=0.1)
    train(StatsCallback(config), data=data, epochs=1)
    assert_caiman(stats(), clips)
    assert data.noise == 0.1
    train(StatsCallback(config, stale="refuse"), data=data, epochs=1)


def test_a_features_module_gets_only_statistics_of_its_own_front_end(clips):
    write_config("speech", data={"num_workers": 0})
    for preset, outcome in (
        ("caiman", nullcontext()),
        ("whisper", pytest.raises(FeatstatsError, match="model's Features")),
    ):
        model = Model()
        model.features = Features(preset)
        with outcome:
            lightning.Trainer(max_steps=1, callbacks=[StatsCallback()], **QUIET).fit(
                model, AudioDataModule("stats.yaml")
            )
        assert len(model.features.normalize.mean) == 80 * (preset == "caiman")


def test_the_statistics_of_a_trial_are_stale(shards):
    write_config("shard-*.tar", data={"num_workers": 0})
    fit("stats.max_utterances=3").ok()
    with pytest.raises(FeatstatsError, match="a trial on 3 utterances"):
        train(StatsCallback(stale="refuse"), epochs=1)
