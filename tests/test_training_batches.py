"""Batches by duration, mixtures, bad items, and the index that set-up keeps."""

import json
import os
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from running import fit, stats
from samples import RATE, write
from training_runs import compressed, configure, data_module, names, write_archives, write_manifest

from featstats_pl import FeatstatsError
from featstats_pl.data.training.batching import BatchLayout
from featstats_pl.sources.archives.webdataset import ArchiveShard


@pytest.fixture
def opened_archives(monkeypatch):
    opened, items = Counter(), ArchiveShard.items
    monkeypatch.setattr(ArchiveShard, "items", lambda shard, *rest: opened.update([shard.name]) or items(shard, *rest))
    return opened


@pytest.mark.parametrize("augment", [{}, {"speed": {}}], ids=str)
@pytest.mark.parametrize(("ranks", "cap"), [(1, 100), (8, 300)])
def test_clips_of_1_to_12_seconds_are_planned_into_full_batches_with_little_padding(augment, ranks, cap):
    seconds = np.random.default_rng(0).uniform(1, 12, 3000)
    lines = (json.dumps({"audio_filepath": f"{n}.wav", "duration": one}) for n, one in enumerate(seconds))
    configure(write("unread.jsonl", "\n".join(lines)), batch_duration=cap, augment=augment)
    epochs, layout = data_module().train_dataloader().epochs, BatchLayout(ranks, 1, None, cap)
    for epoch in range(5):
        draws, packed = epochs.plan(epoch, epochs.continued(epoch, (), layout))
        assert {len(of_rank) for of_rank in packed.batches} == {epochs.steps(layout)}
        batches = [batch for of_rank in packed.batches for batch in of_rank]
        assert sorted(draws.item[np.concatenate(batches)]) == list(range(3000))
        lengths = [seconds[draws.item[batch]] * 100 / draws.speed[batch] for batch in batches]
        padded, heard = np.array([len(one) * one.max() for one in lengths]), sum(map(np.sum, lengths))
        assert padded.max() <= cap * 1.00001 and heard / padded.sum() > 0.95 and heard / (cap * len(batches)) > 0.85


@pytest.mark.parametrize("batch_size", [None, 5])
def test_served_batches_stay_under_both_limits_and_each_stream_is_read_once(batch_size, opened_archives):
    sources = write_manifest("a", 30), compressed(write_archives("b", 6, 10))
    configure(*sources, batch_duration=2, batch_size=batch_size, waveforms=True, augment={"speed": {}})
    loader = data_module().train_dataloader()
    for _ in range(3):
        opened_archives.clear()
        batches = list(loader)
        assert len(batches) == len(loader) and len(names(batches)) == len(set(names(batches))) == 90
        assert 1.8 * RATE < max(batch.features.numel() for batch in batches) <= 2 * RATE
        assert (max(len(batch.ids) for batch in batches) == 5) == bool(batch_size)
        assert list(opened_archives.values()) == [1] * 6


def test_an_utterance_over_the_limit_comes_alone_with_a_warning(caplog):
    configure(write_manifest("a", 10), batch_duration=0.3, waveforms=True)
    batches = list(data_module().train_dataloader())
    assert len(names(batches)) == 10 and "can be longer than data.batch_duration" in caplog.text
    assert {len(batch.ids) for batch in batches if batch.features.numel() > 0.3 * RATE} == {1}


def test_a_mixture_is_even_through_the_epoch_and_over_the_utterances():
    sources = {"path": write_manifest("a", 101), "repeat": 0.5}, {"path": write_archives("b", 4, 10), "repeat": 2.5}
    configure(*sources, batch_size=1, waveforms=True)
    loader = data_module().train_dataloader()
    first, second = names(loader), names(loader)
    assert {(name[0], count) for name, count in Counter(first).items()} == {("a", 1), ("b", 2), ("b", 3)}
    assert Counter((name[0], n) for name, n in Counter(first + second).items()) == {("a", 1): 101, ("b", 5): 40}
    for part in np.array_split(np.array([name[0] == "a" for name in first]), 4):
        assert part.mean() == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.parametrize(
    ("first", "second", "data"),
    [({"weight": 1}, {"weight": 3}, {}), ({"repeat": 0.3}, {"repeat": 2.5}, {}), ({}, {}, {"temperature": 0.3})],
    ids=["weight", "repeat", "temperature"],
)
def test_many_epochs_converge_to_the_passs_weighted_result(first, second, data):
    quiet = write_manifest("quiet", 24, gain=0.03, missing=range(0, 24, 4))
    sources = {"path": quiet, **first}, {"path": write_archives("loud", 2, 3), **second}
    configure(*sources, on_error="skip", batch_duration=2, max_duration=0.48, **data)
    fit().ok()

    def error(loader, epochs):
        batches = [batch for _ in range(epochs) for batch in loader]
        frames = np.concatenate([one[:n] for b in batches for one, n in zip(b.features, b.lengths, strict=True)])
        mean, std = frames.mean(0, np.float64), frames.std(0, np.float64)
        return max(np.max(abs(mean - stats()["mean"]) / std), np.max(abs(np.sqrt(stats()["var"]) / std - 1)))

    assert error(data_module().train_dataloader(), 60) < 0.005
    configure(quiet, "loud-*.tar", on_error="skip", max_duration=0.48)
    assert error(data_module().train_dataloader(), 1) > 0.1


@pytest.mark.parametrize("listed", [True, False], ids=["with durations", "without"])
def test_missing_files_thin_all_batches_alike_and_are_counted(listed, caplog):
    manifest = write_manifest("a", 200, missing=range(180, 200))
    if not listed:
        manifest = write("a.txt", "\n".join(f"a{number:03}.wav" for number in range(200)))
    configure(manifest, batch_size=10, on_error="skip", max_bad_share=0.1, waveforms=True)
    batches = list(loader := data_module().train_dataloader())
    served = [name for batch in batches for name in batch.ids]
    assert len(served) == len(set(served)) == 180 and len(batches) == len(loader)
    assert min(len(batch.ids) for batch in batches) >= 6
    assert len(caplog.records) == 2 and "Skipped 20 of the 200 utterances of epoch 0" in caplog.text


def test_max_bad_share_stops_training_early():
    configure(write_manifest("a", 200, missing=range(198)), batch_size=2, on_error="skip", max_bad_share=0.05)
    with pytest.raises(FeatstatsError, match=r"max_bad_share \(0.05\): 11 of 200 utterances.*a\d+\.wav"):
        list(data_module().train_dataloader())
    configure(write("a.txt", "\n".join(f"a{n:03}.wav" for n in range(200))), on_error="skip", max_bad_share=0.05)
    with pytest.raises(FeatstatsError, match=r"99\.0% of the data is bad"):
        data_module().setup("fit")


def test_an_archive_that_is_lost_after_set_up_costs_only_its_own_utterances(caplog):
    configure(write_archives("b", 3, 4), batch_size=3, on_error="skip")
    loader = data_module().train_dataloader()
    os.remove("b-1.tar")
    assert sorted(names(loader)) == [f"b{n:03}" for n in range(12) if n % 3 != 1]
    assert "Skipped 4 of the 12" in caplog.text


def test_a_second_start_reads_only_shards_that_changed(opened_archives):
    configure(write_archives("b", 3, 4), batch_duration=1, max_duration=0.45)
    time.sleep(0.05)  # a file that has only just changed is not trusted to stay so
    first = names(data_module().train_dataloader())
    opened_archives.clear()
    loader = data_module().train_dataloader()
    assert not opened_archives and names(loader) == first
    opened_archives.clear()
    os.utime("b-1.tar", (1, 1))
    data_module().setup()
    assert list(opened_archives) == ["b-1.tar"]
    assert len(names(data_module("data.max_duration=1").train_dataloader())) == 12 > len(first)


def test_a_damaged_or_unwritable_index_only_costs_time(caplog):
    configure(write_archives("b", 2, 4), batch_duration=1)
    time.sleep(0.05)
    expected = names(data_module().train_dataloader())
    (path,) = Path("out/.featstats/index").iterdir()
    whole = path.read_bytes()
    for content in (b"", whole[: len(whole) // 2], whole[:300] + b"?" * 50 + whole[350:]):
        path.write_bytes(content)
        caplog.clear()
        assert names(data_module().train_dataloader()) == expected and "is made again" in caplog.text
    write("a-file", "")
    assert names(data_module("output.dir=a-file/out").train_dataloader()) == expected
    assert "Cannot keep the index" in caplog.text


def test_a_file_that_was_missing_is_looked_for_again():
    configure({"path": write_manifest("a", 4, missing=range(4)), "weight": 1}, on_error="skip")
    with pytest.raises(FeatstatsError, match="No data is left"):
        data_module().setup()
    write_manifest("a", 4)
    assert len(names(data_module().train_dataloader())) == 4


def test_excluded_ids_stay_out_and_unknown_ones_are_named(caplog):
    configure(write_archives("b", 2, 3), exclude=write("out.txt", "b001\nb004\nb9\n"))
    for _ in ("surveyed", "from the index"):
        caplog.clear()
        assert sorted(names(data_module().train_dataloader())) == ["b000", "b002", "b003", "b005"]
        assert "1 id matched nothing: b9" in caplog.text
