"""The pass end to end: exact on any layout."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from running import cli, exec_cli, fit, skipped, stats, visible_files, write_config
from samples import (
    assert_caiman,
    assert_moments,
    assert_same,
    caiman_features,
    encoded,
    long_speech,
    speech,
    write,
    write_clips,
)

import featstats_pl


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (1, 5), (2, 2), (3, 0), (4, 1)])
@pytest.mark.parametrize("arrangement", ["workers", "device"])
def test_every_layout_counts_each_utterance_once(shards, ranks, workers, arrangement):
    write_config("shard-{0..2}.tar", data={"frontend_on": arrangement})
    fit("data.num_workers=0", "output.dir=alone").ok()
    fit(f"data.num_workers={workers}", ranks=ranks).ok()
    assert_caiman(stats(), shards)
    assert_same(stats(), stats("alone"))


def test_ranks_that_the_command_starts_with_spawned_workers(clips):
    workers = {"num_workers": 1, "start_method": "spawn", "frontend_on": "device"}
    write_config("speech", data=workers, trainer={"devices": 2, "max_epochs": 5})
    said = exec_cli("fit", "--config", "stats.yaml").ok().said
    assert_caiman(stats(), clips)
    # Only our own lines, and only our own files.
    labels = [line.partition(":")[0] for line in said.splitlines() if not line.startswith(("Reading:", "Compiling"))]
    assert labels == ["Counted", "Skipped", "Filtered", "Switched off", "Time", "Wrote"], said
    assert "2 ranks" in said
    assert sorted(os.listdir()) == ["out", "speech", "stats.yaml"]


def test_caiman_files_are_bare_float32_tensors(clips):
    write_config("speech")
    fit().ok()
    mean, var, count = (torch.load(f"out/{name}.pt") for name in ("melmeans", "melvars", "meln"))
    assert {mean.dtype, var.dtype, count.dtype} == {torch.float32} and count.shape == (1,)
    assert_caiman({"frames": int(count), "mean": mean.numpy(), "var": var.numpy()}, clips)


def test_dither_and_augmentation_are_off_and_named(clips):
    augment = {"speed": {}, "trim_silence": {"threshold_db": -10}, "noise": {"path": "speech", "p": 1}}
    write_config("speech", frontend={"preset": "caiman", "dither": 0.1}, data={"augment": augment})
    assert "Switched off: dither, speed, trim_silence, noise" in fit().ok().said
    assert_caiman(stats(), clips)


def test_filters_keep_the_upper_end_and_drop_the_lower(shards):
    seconds = [len(clip) / 16000 for clip in shards]
    low, high = sorted(seconds)[1], sorted(seconds)[-2]
    write_config("shard-*.tar", data={"min_duration": low, "max_duration": high, "max_transcript_len": 90})
    fit(ranks=2).ok()
    kept = [clip for number, clip in enumerate(shards) if low < seconds[number] <= high and number < 9]
    assert_caiman(stats(), kept)
    assert (stats()["filtered"], stats()["skipped"]) == (11 - len(kept), 0)


def test_a_filter_applies_to_audio_whose_length_shows_only_at_its_end(clips):
    write("speech/long.mp3", encoded(long_speech(30), "MP3"))
    write_config("speech", data={"max_duration": 10})
    fit().ok()
    assert_caiman(stats(), clips)


def test_too_short_is_listed_and_never_an_error():
    for size in (0, 159, 160):
        write(f"speech/{size}.wav", encoded(speech(0)[5000 : 5000 + size], "WAV"))
    write("speech/whole.flac", encoded(speech(1)))
    write_config("speech")
    fit().ok()
    assert_caiman(stats(), [speech(0)[5000:5160], speech(1)])
    assert [line["id"] for line in skipped()] == ["speech/0.wav", "speech/159.wav"]


@pytest.mark.parametrize("arrangement", ["workers", "device"])
def test_a_long_recording_goes_through_in_blocks(arrangement):
    clips = write_clips("speech", [long_speech(300), speech(3)])
    write_config("speech", data={"frontend_on": arrangement})
    fit().ok()
    assert_caiman(stats(), clips)


@pytest.mark.parametrize("batch_samples", [1 << 20, 1 << 16], ids=["slots are reused", "chunks fit no slot"])
def test_a_recording_spans_many_of_a_devices_batches(monkeypatch, batch_samples):
    monkeypatch.setattr("featstats_pl.frontends.logmel._BATCH_SAMPLES", batch_samples)
    clips = write_clips("speech", [speech(2), long_speech(300), speech(3)])
    write_config("speech", data={"frontend_on": "device", "num_workers": 1})
    featstats_pl.fit("stats.yaml")
    assert_caiman(stats(), clips)


def test_channels_and_rates_follow_the_preset_and_are_counted():
    import librosa

    left, right = speech(0)[:20000], speech(1)[:20000]
    write("speech/stereo.wav", encoded(np.stack([left, right], 1), "WAV"))
    write("speech/other-rate.wav", encoded(speech(2), "WAV", 22050))
    resampled = librosa.resample(speech(2), orig_sr=22050, target_sr=16000)
    write_config("speech", frontend={"preset": "caiman", "resampler": "soxr"})
    assert "1 resampled, 1 mixed down" in fit().ok().said
    assert_caiman(stats(), [(left + right) / 2, resampled])
    assert "1 resampled, 0 mixed down" in fit("frontend.preset=caiman", "frontend.channel=0").ok().said
    assert_caiman(stats(), [left, resampled])


def test_sources_add_up_and_group(shards):
    more = write_clips("speech", [speech(12), speech(13)])
    write_config({"path": "shard-*.tar", "name": "tars"}, "speech", stats={"group_by": "source"})
    fit(ranks=2).ok()
    assert_caiman(stats(), shards + more)
    assert_caiman(stats()["groups"]["tars"], shards)
    assert_caiman(stats()["groups"]["speech"], more)


def test_a_field_that_no_shard_has_is_refused_and_the_result_kept(shards):
    write_config("shard-*.tar", stats={"group_by": "speakr"})
    assert "speakr" in fit("--dry-run").ok().said
    fit().failed(1, "speakr", "refused")
    assert_caiman(stats("out/refused"), shards)


def test_groups_by_speaker_with_a_kaldi_table(clips):
    import kaldiio

    write("data/wav.scp", "".join(f"u{n:02} speech/u{n:02}.flac\n" for n in range(11)))
    write("data/utt2spk", "".join(f"u{n:02} s{n % 3}\n" for n in range(10)))
    write_config("data", stats={"group_by": "speaker"}, output={"formats": ["kaldi"]})
    assert "1 utterances lack the field" in fit(ranks=3).ok().said
    table = dict(kaldiio.load_ark("out/cmvn.ark"))
    assert list(table) == ["s0", "s1", "s2"]
    for number, (name, matrix) in enumerate(table.items()):
        features, count = [caiman_features(clip) for clip in clips[number:10:3]], matrix[0, -1]
        mean = matrix[0, :-1] / count
        assert_moments({"frames": count, "mean": mean, "var": matrix[1, :-1] / count - mean**2}, features)
        assert_moments(stats()["groups"][name], features)
    fit("stats.group_by=dialect").failed(2, "dialect")


@pytest.mark.parametrize("source", ["speech", "shard-*.tar"])
def test_a_sample_is_of_what_the_filters_keep_and_the_same_on_any_ranks(clips, shards, source):
    longest = float(np.median([len(clip) for clip in clips]) / 16000)
    write_config(source, data={"max_duration": longest}, stats={"max_utterances": 3})
    fit("output.dir=alone").ok()
    fit(ranks=3).ok()
    assert_same(stats(), stats("alone"))
    assert (stats()["utterances"], stats()["filtered"], stats()["sample"]["of"]) == (3, 5, 6)
    fit("data.seed=1").ok()
    assert stats()["frames"] != stats("alone")["frames"]
    fit("stats.max_utterances=6").ok()
    assert_caiman(stats(), [clip for clip in clips if len(clip) / 16000 <= longest])
    assert stats()["sample"] is None


def test_a_success_removes_our_outdated_files_and_nothing_else(clips):
    write_config("speech")
    write("out/cmvn.mat", "the user's own")
    fit("output.formats=caiman,wenet").ok()
    cli("export", "out", "--formats", "espnet").ok()
    fit("output.formats=[fairseq]").ok()
    assert sorted(visible_files()) == ["cmvn.mat", "feats_stats.npz", "gcmvn.npz", "skipped.jsonl", "stats.json"]


def test_a_dry_run_reads_a_few_items_and_writes_nothing(clips, shards):
    write_config("speech", "shard-*.tar")
    said = fit("--dry-run").ok().said
    assert re.search(r"speech: \d+ shards, 11 utterances", said) and "shard-*.tar: 3 shards. Tried 7" in said
    write("speech/u00.flac", b"not audio")
    fit("--dry-run").failed(1, "u00.flac")
    assert not Path("out").exists()


def test_a_terminal_gets_a_bar(clips):
    terminal, end = pty.openpty()
    command = [sys.executable, "-m", "featstats_pl", "fit", "--config", write_config("speech")]
    subprocess.run(command, stderr=end, check=True)
    assert re.search(r"\rReading +\d+%\|", os.read(terminal, 65536).decode())


def test_without_a_terminal_progress_comes_as_plain_lines(clips):
    write("wav.scp", "".join(f"u{n} sleep 0.3; cat speech/u{n:02}.flac |\n" for n in range(11)))
    write_config({"path": "wav.scp", "allow_pipes": True}, data={"num_workers": 1})
    said = fit().ok().said
    assert re.search(r"^Reading: \d+%, .* real time, .* left$", said, re.MULTILINE) and "\r" not in said
