"""Even steps across ranks, a fair shuffle, and positions that were saved before either."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from samples import RATE, encoded, long_speech, write
from stored_positions import CASES
from training_runs import compressed, configure, data_module, names, write_archives, write_talks

from featstats_pl.audio.decode import open_audio
from featstats_pl.base.errors import BadItem
from featstats_pl.data.training.batching import BatchLayout
from featstats_pl.io.blob import Blob


@pytest.mark.parametrize("limits", [(16, None), (None, 100)], ids=["by size", "by duration"])
@pytest.mark.parametrize("each", [1, 100], ids=["files", "segments"])
def test_the_ranks_have_even_work_in_each_step(limits, each):
    seconds = np.random.default_rng(0).uniform(1, 12, 8000)
    rows = [{"audio_filepath": f"{n // each}.mp3", "offset": 12 * n, "duration": one} for n, one in enumerate(seconds)]
    configure(write("unread.jsonl", "\n".join(map(json.dumps, rows))))
    epochs, layout = data_module().train_dataloader().epochs, BatchLayout(4, 1, *limits)
    draws, packed = epochs.plan(0, epochs.continued(0, (), layout))
    lengths = [[seconds[draws.item[batch]] for batch in of_rank] for of_rank in packed.batches]
    work = np.array([[len(one) * one.max() for one in of_rank] for of_rank in lengths])
    assert sum(len(one) for of_rank in lengths for one in of_rank) == 8000
    assert work.max(0).sum() / work.mean(0).sum() < 1.05 and seconds.sum() / work.sum() > 0.95
    assert not limits[1] or seconds.sum() / work.size / limits[1] > 0.85
    longest = [one.max() for one in lengths[0]]
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.3


def different_in_a_batch(loader, group_of):
    return np.mean([len(set(map(group_of, batch.transcripts))) for batch in loader])


def test_segments_are_mixed_like_loose_files_and_hold_their_own_samples():
    configure(write_talks(6, 80), batch_size=6, waveforms=True)
    batches = list(data_module().train_dataloader())
    assert different_in_a_batch(batches, lambda text: text.split("-")[0]) > 3.8  # a fair shuffle gives 4
    talks = [soundfile.read(f"{talk}.flac", dtype="float32")[0] for talk in range(6)]
    assert len(set(names(batches))) == 480
    for batch in batches:
        for samples, length, text in zip(batch.features, batch.lengths, batch.transcripts, strict=True):
            talk, number = map(int, text.split("-"))
            np.testing.assert_array_equal(samples[:length], talks[talk][number * RATE // 5 :][:length])


def test_local_tars_are_mixed_fully_and_streams_as_far_as_asked():
    configure(pattern := write_archives("b", 30, 20), batch_size=2, waveforms=True)

    def archives_at_the_start(*overrides):
        served = names(data_module(*overrides).train_dataloader())
        assert len(set(served)) == len(served) == 600
        return len({int(name[1:]) % 30 for name in served[:48]})

    assert archives_at_the_start() > 20  # a fair shuffle gives 24
    compressed(pattern)
    assert archives_at_the_start() == 4 and archives_at_the_start("data.open_streams=16") == 16


@pytest.mark.parametrize("channels", [1, 2])
def test_a_seek_in_flac_gives_libsndfiles_samples(channels):
    generator = np.random.default_rng(channels)
    sound = np.concatenate([long_speech(20), np.zeros(30 * RATE), generator.uniform(-1, 1, 15 * RATE)])
    soundfile.write("a.flac", np.stack([sound, sound[::-1]][:channels], 1), RATE)
    whole = soundfile.read("a.flac", dtype="float32", always_2d=True)[0]
    audio = open_audio(Blob.from_path("a.flac"))
    for first in [1, len(whole) - 1, *generator.integers(len(whole), size=25).tolist()]:
        np.testing.assert_array_equal(np.concatenate(list(audio.blocks_from(first))), whole[first:])


def test_a_seek_is_not_misled_by_joined_or_cut_files():
    first, second = long_speech(30), long_speech(30)[::-1]
    joined = open_audio(Blob(encoded(first) + encoded(second)))
    whole = soundfile.read(write("a.flac", encoded(first)), dtype="float32")[0]
    for start in (200_000, 300_000, 400_000):
        np.testing.assert_array_equal(next(joined.blocks_from(start))[:99, 0], whole[start:][:99])
    with pytest.raises(BadItem, match="truncated"):
        list(open_audio(Blob(encoded(first)[:-50_000])).blocks_from(470_000))


@pytest.mark.parametrize("case", CASES)
def test_a_position_of_format_2_gives_the_rest_of_its_epoch(case):
    saved = json.loads((Path(__file__).parent / "data/release-2/positions.json").read_text())[case]
    CASES[case]()
    loader = data_module().train_dataloader()
    loader.load_state_dict(saved["state"])
    begun = names([next(iter(loader))])
    again = data_module("data.batch_size=3", "data.num_workers=0").train_dataloader()
    again.load_state_dict(loader.state_dict())
    assert sorted(begun + names(again)) == sorted(saved["rest"])
    assert len(set(names(again))) == len(again.epochs.corpus)
