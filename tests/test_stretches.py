"""One large file, read in stretches, and a file that shrinks under its reader."""

import os
import pickle
import tarfile

import numpy as np
import psutil
import pyarrow
import pytest
from reading import plan_of, samples_of
from running import fit, stats, write_config
from samples import assert_caiman, encoded, long_speech, speech, tar_bytes, write
from test_row_files import CONTAINERS, table_bytes
from test_shards import PACKINGS, shard_of

from featstats_pl.audio.decode import open_audio
from featstats_pl.base.errors import BadItem, Unreadable
from featstats_pl.io import stretches
from featstats_pl.io.blob import Blob
from featstats_pl.sources.shard import NeededLabels

CLIPS = [speech(number)[number : 8000 + number] for number in range(40)]
AUDIO = [(f"u{number}.wav", encoded(clip, "WAV")) for number, clip in enumerate(CLIPS)]
TEXTS = [(f"u{number}.txt", b"%d" % number) for number in reversed(range(40))]
ROWS = [{"audio": data, "text": str(number)} for number, (_, data) in enumerate(AUDIO)]
LARGE = {
    **{name: lambda name=name: PACKINGS[name](AUDIO + TEXTS) for name in ("tar", "joined tars", "zip")},
    **{name: lambda name=name: table_bytes(name, ROWS, group_rows=3) for name in CONTAINERS},
}


@pytest.fixture(autouse=True)
def small_stretches(monkeypatch):
    monkeypatch.setattr(stretches, "STRETCH_BYTES", 80_000)


def large_shard(kind):
    return shard_of(write("a.arrow" if kind in CONTAINERS else "a.tar", LARGE[kind]()))


@pytest.mark.parametrize("kind", LARGE)
def test_stretches_cover_the_file_and_each_reads_only_itself(kind):
    shard = large_shard(kind)
    found = shard.stretches()
    assert len(found) >= 5 and [position for positions, _ in found for position in positions] == list(range(40))
    assert all(30_000 < size < 130_000 for _, size in found) and shard_of(shard.place).stretches() == found
    in_worker = pickle.loads(pickle.dumps(shard))
    for positions, size in found:
        read, before = [], psutil.Process().io_counters().read_chars
        for item in in_worker.items(NeededLabels(text=True), positions):
            np.testing.assert_array_equal(samples_of(item.open()), CLIPS[item.position])
            read.append((item.position, item.text))
        assert read == [(position, str(position)) for position in positions] and item.progress == 1
        assert not positions.start or psutil.Process().io_counters().read_chars - before < size + 150_000


@pytest.mark.parametrize("kind", ["tar", "zip", "parquet", "stream"])
def test_a_file_that_changes_between_stretches_is_not_read_by_its_old_index(kind):
    shard = large_shard(kind)
    positions, _ = shard.stretches()[1]
    os.utime(shard.place, (1, 1))
    with pytest.raises(Unreadable, match="changed"):
        list(shard.items(NeededLabels(), positions))


def test_links_reach_into_other_stretches():
    links = [("x.wav", (tarfile.LNKTYPE, "u1.wav")), ("x.txt", (tarfile.SYMTYPE, "u2.txt"))]
    shard = shard_of(write("a.tar", tar_bytes([*TEXTS, *AUDIO, *links, ("y.wav", (tarfile.SYMTYPE, "gone.wav"))])))
    assert shard.stretches()[-1][0].stop == 42
    items = shard.items(NeededLabels(text=True), [40, 41])
    item = next(items)
    assert item.text == "2"
    np.testing.assert_array_equal(samples_of(item.open()), CLIPS[1])
    with pytest.raises(BadItem, match="not in the shard"):
        next(items).open()


def test_damage_inside_a_zip_costs_one_item():
    data = bytearray(LARGE["zip"]())
    data[data.index(b"u20.wav") + 500] ^= 1
    items = shard_of(write("a.zip", bytes(data))).items(NeededLabels(), [20, 21])
    with pytest.raises(BadItem, match="damaged"):
        next(items).open()
    assert next(items).open().length == 8000


@pytest.mark.parametrize("kind", LARGE)
def test_a_cut_file_has_none(kind):
    shard = large_shard(kind)
    os.truncate(shard.place, os.path.getsize(shard.place) * 3 // 4)
    assert shard.stretches() == []
    with pytest.raises(BadItem):
        list(shard.items(NeededLabels()))


def test_nor_has_a_small_file_or_a_stream():
    with_dictionary = pyarrow.Table.from_pylist(ROWS).append_column(
        "speaker", pyarrow.array("ab" * 20).dictionary_encode()
    )
    for path in (
        write("small.tar", tar_bytes(AUDIO[:8])),
        write("a.tgz", PACKINGS["gzip"](AUDIO)),
        write("one-group.parquet", table_bytes("parquet", ROWS, group_rows=40)),
        write("a.arrow", table_bytes("stream", with_dictionary)),
    ):
        assert shard_of(path).stretches() == []
        assert [item.position for item in shard_of(path).items(NeededLabels(), [7])] == [7]
    assert shard_of(f"pipe:cat {write('a.tar', LARGE['tar']())}", allow_pipes=True).stretches() == []


def test_the_pass_over_a_file_of_full_size_counts_each_utterance_once():
    padding = bytes(2 << 20)  # a tag after the sound, to make the file large cheaply
    tag = b"LIST" + len(padding).to_bytes(4, "little") + padding
    write_config(write("a.tar", tar_bytes([(name, data + tag) for name, data in AUDIO])))
    fit(ranks=2).ok()
    assert_caiman(stats(), CLIPS)


def test_a_dump_shard_is_split_by_its_listing():
    np.save("0_1.npy", np.zeros((6000, 2), np.float32))
    write("0_1.len", "2\n" * 3000)
    counts = [shard.count for shard in plan_of("0_1.npy", stored=True)[0].shards]
    assert sum(counts) == 3000 and len(counts) > 5


@pytest.mark.parametrize("format", ["WAV", "FLAC", "AIFF"])
def test_a_mapped_file_that_shrinks_is_a_bad_item(format, monkeypatch):
    monkeypatch.setattr("featstats_pl.io.blob.READ_WHOLE_BYTES", 1000)
    blocks = open_audio(Blob.from_path(write("long", encoded(long_speech(40), format)))).blocks()
    next(blocks)
    os.truncate("long", 5000)
    with pytest.raises(BadItem, match="shrank"):
        list(blocks)
