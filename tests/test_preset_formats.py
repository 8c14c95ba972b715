"""The formats that go with a preset."""

import logging
from pathlib import Path

import pytest
from running import cli, visible_files, write_config
from samples import encoded, speech, write, write_clips

import featstats_pl
from featstats_pl.config.presets import PRESETS
from featstats_pl.output.formats.table import BEYOND_MOMENTS, FORMATS

ALWAYS = {"melmeans.pt", "melvars.pt", "meln.pt", "stats.json", "skipped.jsonl"}


def run(preset, *overrides, source="speech"):
    write_clips("speech", [speech(0), speech(1)])
    return featstats_pl.fit(write_config(source, frontend=preset, data={"num_workers": 0}), overrides)


def test_presets_name_only_formats_that_exist():
    assert {name for preset in PRESETS.values() for name in preset.formats} <= {*FORMATS, *BEYOND_MOMENTS}


@pytest.mark.parametrize(
    ("preset", "files"), [("kaldi", {"cmvn.mat"}), ("funasr", {"am.mvn"}), ("caiman", set()), ("whisper", set())]
)
def test_a_preset_writes_its_toolkits_file_unless_formats_are_given(preset, files):
    run(preset)
    assert set(visible_files()) == ALWAYS | files
    run(preset, "output.formats=[caiman]")
    assert set(visible_files()) == ALWAYS


def test_another_tools_file_stops_neither_fit_nor_merge(caplog):
    write("out/cmvn.mat", b"theirs")
    assert run("kaldi").formats == ["caiman"]
    assert "kaldi, is left out" in caplog.text
    run("kaldi", "output.dir=free")
    cli("merge", "free", "--output", "out").ok()
    assert Path("out/cmvn.mat").read_bytes() == b"theirs" and set(visible_files()) >= ALWAYS


def test_a_file_that_cannot_be_written_stops_no_run(caplog):
    write("a.flac", encoded(speech(0)))
    write("b.flac", encoded(speech(1)))
    write("data/wav.scp", b"a a.flac\nb b.flac\n")
    write("data/utt2spk", b"a x y\nb x_y\n")  # one key in a Kaldi table
    run("kaldi", "stats.group_by=speaker", source="data")
    assert "kaldi, is left out" in caplog.text and Path("out/melmeans.pt").exists()


def test_merged_parts_get_the_file_too():
    write_clips("speech", [speech(0), speech(1)])
    cli("fit", "--config", write_config("speech", frontend="espnet"), "--part", "0/1").ok()
    cli("merge", "out", "--output", "out").ok()
    assert Path("out/feats_stats.npz").exists()


def test_a_format_of_another_toolkits_preset_is_named(caplog):
    caplog.set_level(logging.INFO, "featstats_pl")
    run("kaldi")
    run("kaldi", "output.formats=[wenet,fairseq,safetensors]")
    assert "Wrote:" in caplog.text and "Mismatch" not in caplog.text
    run("caiman", "output.formats=[wenet]")
    assert "wenet goes with the preset kaldi" in caplog.text
    assert "funasr goes with the preset funasr" in cli("export", "out", "--formats", "funasr").ok().said
