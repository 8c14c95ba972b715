"""Bad data and failures: one message, and earlier outputs as they were."""

import os
from pathlib import Path

import numpy as np
import pytest
from running import cli, fit, skipped, stats, visible_files, write_config
from samples import assert_caiman, encoded, long_speech, speech, write, write_clips

from featstats_pl import Result
from featstats_pl.io import staging


def with_value(samples, value):
    samples[-100] = value
    return encoded(samples, "WAV", subtype="FLOAT")


BAD = {
    "cut.flac": lambda: encoded(long_speech(60))[:-20000],  # fails after whole blocks were summed
    "half.wav": lambda: encoded(speech(0), "WAV")[:20000],
    "nan.wav": lambda: with_value(long_speech(40), np.nan),
    "overflow.wav": lambda: with_value(speech(0), 1e30),
    "text.wav": lambda: b"this is not audio",
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_item_stops_every_rank_and_leaves_the_old_output(clips, name):
    write_config("speech")
    fit().ok()
    before = visible_files()
    write(f"speech/{name}", BAD[name]())
    fit("--recompute", ranks=2).failed(1, name, "on_error: skip")
    assert visible_files() == before


@pytest.mark.parametrize("arrangement", ["workers", "device"])
def test_skipped_items_are_listed_and_none_of_them_counts(clips, arrangement):
    for name, content in BAD.items():
        write(f"speech/{name}", content())
    write_config("speech", data={"on_error": "skip", "frontend_on": arrangement})
    fit(ranks=2).ok()
    assert_caiman(stats(), clips)
    assert [line["id"] for line in skipped()] == [f"speech/{name}" for name in BAD]
    assert all(line["reason"] and line["place"].endswith(line["id"]) for line in skipped())
    fit("data.on_error=fail").failed(1, "speech/")  # saved progress does not hide them


def test_a_truncated_shard_never_passes_for_whole(shards):
    import tarfile

    with tarfile.open("shard-0.tar") as tar:
        os.truncate("shard-0.tar", tar.getmember("u4.flac").offset)
    write_config("shard-*.tar")
    fit().failed(1, "shard-0.tar", "truncated")
    fit("data.on_error=skip").ok()
    assert_caiman(stats(), shards[7:])
    assert [line["id"] for line in skipped()] == ["shard-0.tar"]
    fit("data.on_error=skip", "data.max_bad_share=0.3").failed(1, "33.3%", "1 whole shard")


def test_a_vanished_mount_breaks_the_error_budget_and_is_read_once_it_is_back(clips):
    more = write_clips("mount", [speech(12), speech(13)])
    write("list.txt", "\n".join(str(path) for folder in ("speech", "mount") for path in sorted(Path(folder).iterdir())))
    write_config("list.txt", data={"on_error": "skip", "max_bad_share": 0.1})
    os.rename("mount", "gone")
    fit().failed(1, "max_bad_share", "2 of 13", "list.txt:12")
    assert not visible_files()
    fit("data.max_bad_share=0.2").ok()
    os.rename("gone", "mount")
    fit().ok()
    assert_caiman(stats(), clips + more)


def test_no_data_left_says_what_removed_it(clips):
    write("speech/text.wav", b"not audio")
    write_config("speech", data={"max_duration": 0.5, "on_error": "skip"})
    fit(ranks=2).failed(1, "No data is left", "max_duration filtered out 11", "1 were skipped", "text.wav")


def test_inputs_and_the_output_folder_are_checked_first(shards):
    write_config("shard-{0..4}.tar")
    fit().failed(1, "shard-3.tar, shard-4.tar")
    assert not Path("out").exists()
    write_config("shard-0.tar", output={"dir": "shard-1.tar/out"})
    fit().failed(1, "Cannot write to shard-1.tar/out")


def test_zero_variance_refuses_caiman_but_keeps_the_result(clips):
    write_config("speech")
    fit().ok()
    before = visible_files()
    fit("frontend.preset=caiman", "frontend.n_mels=256").failed(1, "zero variance", "bins 0,", "out/refused")
    assert {name: data for name, data in visible_files().items() if not name.startswith("refused/")} == before
    cli("export", "out/refused", "--formats", "safetensors").ok()
    assert stats("out/refused")["utterances"] == 11
    fit().ok()
    assert visible_files().keys() == {*before, "refused/stats.safetensors"}


def test_a_file_that_cannot_be_written_changes_none_of_the_others(clips):
    write_config("speech")
    fit().ok()
    before = visible_files()
    Path("out/global_cmvn").mkdir()
    fit("frontend.preset=kaldi", "output.formats=caiman,wenet").failed(1, "global_cmvn")
    assert visible_files() == before


def test_a_kill_between_two_renames_is_finished_by_the_next_reader(clips):
    write_config("speech")
    fit("output.dir=new", "frontend.preset=kaldi").ok()
    fit().ok()
    if not (child := os.fork()):
        replace = os.replace

        def replace_then_die(source, target):
            replace(source, target)
            if Path(target).name == "melmeans.pt":
                os._exit(9)

        staging.os.replace = replace_then_die
        Result.load("new").save("out")
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert visible_files()["melvars.pt"] != visible_files("new")["melvars.pt"]
    assert Result.load("out").frontend["preset"] == "kaldi"
    assert visible_files()["melvars.pt"] == visible_files("new")["melvars.pt"]
