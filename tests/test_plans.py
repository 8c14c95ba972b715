"""What a plan holds, what identifies it, and what it never runs."""

import gzip
import os
import pickle
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import test_sources
from reading import assert_reads, plan_of, read_source
from running import Running
from samples import encoded, ffmpeg_encoded, write
from test_sources import CLIPS, FEATURES, audio_files, json_lines

from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem, FeatstatsError
from featstats_pl.io import text
from featstats_pl.sources import plan
from featstats_pl.sources.shard import NeededLabels


def outlines(path, **options):
    return [shard.outline for shard in plan_of(path, **options)[0].shards]


def kaldi_segments(order=range(4)):
    write("data/wav.scp", "talk talk.wav\n")
    write("data/segments", "".join(f"s{n} talk {n} {n + 1}\n" for n in order))
    for name in ("text", "utt2spk", "utt2lang"):
        write(f"data/{name}", "".join(f"s{n} {name}{n}\n" for n in range(4)))
    return "data"


def test_labels_change_the_outline_only_where_the_run_goes_by_them():
    path = kaldi_segments()
    plain, grouped = outlines(path, wanted=NeededLabels()), outlines(path, wanted=NeededLabels(field="speaker"))
    filtered = outlines(path, wanted=NeededLabels(text_length=True))
    write("data/utt2spk", "".join(f"s{n} other\n" for n in range(4)))
    write("data/text", "s0 a much longer transcript\n")
    assert outlines(path, wanted=NeededLabels(text=True, fields=("lang",))) == plain
    assert outlines(path, wanted=NeededLabels(field="speaker")) != grouped
    assert outlines(path, wanted=NeededLabels(text_length=True)) != filtered


def test_fields_reach_the_items_and_no_key():
    write("a.json", json_lines({"audio_filepath": "a.wav", "offset": n, "lang": f"utt2lang{n}"} for n in range(4)))
    for path in (kaldi_segments(), "a.json"):
        made, wanted = plan_of(path, wanted=NeededLabels(fields=("lang", "absent")))
        assert [item.fields for item in made.shards[0].items(wanted)] == [{"lang": f"utt2lang{n}"} for n in range(4)]
        assert made.shards[0].key == plan_of(path, wanted=NeededLabels())[0].shards[0].key


def test_sorting_a_manifest_changes_its_order_alone():
    before, after = plan_of(kaldi_segments([2, 0, 3, 1]))[0], plan_of(kaldi_segments())[0]
    assert before.shards[0].outline == after.shards[0].outline and before.order != after.order


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (test_sources.parquet, {"column": "other"}),
        (test_sources.webdataset, {"column": "clean.flac"}),
        (test_sources.safetensors, {"key": "other"}),
        (test_sources.npy, {"feature_axis": 0}),
    ],
)
def test_an_option_that_changes_what_is_read_makes_other_inputs(make, options):
    path, stored = make(), make in (test_sources.safetensors, test_sources.npy)
    plans = [plan_of(path, stored=stored, **given)[0] for given in ({}, options)]
    assert plans[0].order != plans[1].order
    assert plans[0].shards[0].key != plans[1].shards[0].key


def test_one_folder_under_two_names_is_the_same_data():
    audio_files(), os.mkdir("b")
    assert outlines("audio") == outlines("b/../audio")
    lists = write("1.txt", "audio/a.flac"), write("2.txt", "b/../audio/a.flac")
    assert plan_of(lists[0])[0].sketch == plan_of(lists[1])[0].sketch
    assert_reads(["audio", "b/../audio"], CLIPS)


def test_the_output_folder_is_left_out_unless_it_is_the_source():
    test_sources.npy()
    write("arrays/out/stats.json", "{}"), write("arrays/out/stats.safetensors", "")
    np.save("arrays/out/0_1.npy", FEATURES[0])
    for path in ("arrays", "arrays/**/*.npy", "arrays/*"):
        assert_reads(path, FEATURES, stored=True, ignore="arrays/out", type="npy" if "*" in path else None)
    for path in ("arrays/out", "arrays/out/*.npy"):
        assert_reads(path, FEATURES[:1], stored=True, ignore="./arrays/out/", type="npy", feature_axis=-1)


def test_a_folder_gives_transcripts_and_counts_what_it_passes_over():
    write("c/a.flac", encoded(CLIPS[0])), write("c/a.txt", "one\n"), write("c/notes.txt", ""), write("c/README", "")
    for name in "ab":
        write(f"c/{name}.mkv", ffmpeg_encoded(CLIPS[1], "matroska", "flac"))
    assert [item.text for item in assert_reads("c", CLIPS[:2])] == ["one", None]
    assert plan_of("c")[0].passed_over == {".txt": 1, ".mkv": 1, "": 1}
    write("c/c.pcm", (CLIPS[2] * 32768).astype("<i2").tobytes())
    with pytest.raises(FeatstatsError, match=r"1 headerless file.*set the source's sample_rate"):
        plan_of("c")
    assert_reads("c", CLIPS, sample_rate=16000)
    with pytest.raises(BadItem, match="sample_rate"):
        read_source(write("wav.scp", "u c/c.pcm"))
    assert_reads("wav.scp", CLIPS[2:], sample_rate=16000)


def test_a_folder_may_be_very_deep():
    folders = ["d" + "/d" * depth for depth in range(1100)]
    for folder in folders:
        os.mkdir(folder)
    try:
        write(f"{folders[-1]}/a.flac", encoded(CLIPS[0]))
        assert_reads("d", CLIPS[:1])
    finally:
        os.unlink(f"{folders[-1]}/a.flac")
        for folder in reversed(folders):  # pytest's own removal recurses
            os.rmdir(folder)


def test_a_name_is_never_run():
    test_sources.mustc()
    write("c/en-fr/data/train/txt/train.yaml", "- {duration: 1, offset: 0, wav: 'x; touch ran |'}\n" * 3)
    source = {"type": "file", "channels": [0], "source": "touch ran |"}
    write("recordings.jsonl", json_lines([{"id": "r", "duration": 1, "sources": [source]}]))
    for path, options in (("c", {}), ("recordings.jsonl", {"allow_pipes": True})):
        with pytest.raises(BadItem, match="No such file"):
            read_source(path, **options)
    write("pipe:touch ran; cat a.tar", Path(test_sources.webdataset()).read_bytes())
    assert_reads("p*.tar", CLIPS, allow_pipes=True)
    assert not Path("ran").exists()
    made, wanted = plan_of("pipe:cat a.tar", allow_pipes=True)
    assert len(list(pickle.loads(pickle.dumps(made.shards[0])).items(wanted))) == 3


def test_control_characters_stay_out_of_messages():
    assert text.printable("é\x1b[2J\n\x9b\u202e\udce9 ok") == r"é\x1b[2J\n\x9b\u202e\udce9 ok"
    write("wav.scp", "a a.wav\n"), write("segments", "s \x1b[2J 0 1\n")
    with pytest.raises(FeatstatsError, match=r"the recording \\x1b\[2J is not"):
        plan_of("wav.scp")


def read_with_no_room():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with pytest.raises(FeatstatsError, match="Set TMPDIR") as raised:
        read_source(write("wav.scp", "u head -c 20000000 /dev/zero |"), allow_pipes=True)
    assert not isinstance(raised.value, BadItem)


def test_a_full_temporary_folder_is_not_blamed_on_the_item():
    Running(read_with_no_room, []).wait().ok()


def test_a_record_without_end_is_refused_before_its_file_is_read():
    endless = gzip.compress(b'[{"files": "' + b"x" * (limits.LINE_CHARACTERS + (1 << 20)), 1)[:-8]
    with pytest.raises(FeatstatsError, match=r"a.json.gz:1: the record is over 16,777,216 characters"):
        plan_of(write("a.json.gz", endless))


LONG = {
    "a.json": lambda rows: json_lines({"audio_filepath": p, "offset": n, "speaker": n % 7} for n, p in rows),
    "a.tsv": lambda rows: "path\toffset\tspeaker\n" + "".join(f"{p}\t{n}\t{n % 7}\n" for n, p in rows),
    "a.csv": lambda rows: "path,offset,speaker\n" + "".join(f"{p},{n},{n % 7}\n" for n, p in rows),
}


@pytest.mark.parametrize("name", LONG)
def test_several_processes_list_what_one_does(name, monkeypatch):
    def listed(processes):
        monkeypatch.setattr(plan, "processes_for", lambda _: processes)
        made, wanted = plan_of(name, field="speaker", root=".")
        return (
            made.order,
            made.sketch,
            [(shard.key, [item.place for item in shard.items(wanted)]) for shard in made.shards],
        )

    monkeypatch.setattr(text, "FIRST_BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 1000)
    content = LONG[name]([(n, f"{n % 50}.wav") for n in range(1500)])
    write(name, content)
    assert listed(3) == listed(1)
    write(name, content.replace("1400", "-1400"))
    with pytest.raises(FeatstatsError, match=rf"{name}:140[12]: offset must be a number"):
        listed(3)
