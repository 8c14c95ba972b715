"""A manifest means what its toolkit's loader takes it to mean. Lhotse is its own oracle."""

import gzip
import json
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from reading import assert_reads, plan_of, read_source
from samples import encoded, ffmpeg_encoded, tar_bytes, write
from test_sources import CLIPS, FEATURES, TALK, json_lines, lhotse_features

from featstats_pl.base.errors import BadItem, FeatstatsError
from featstats_pl.sources.shard import NeededLabels

STEREO = np.stack(CLIPS[:2], 1)


def wav(path, samples, **options):
    return write(path, encoded(samples, "WAV", **options))


def test_nemo_skips_reads_to_the_end_and_finds_text_and_home(monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    wav("home/a.wav", CLIPS[0]), wav("left.wav", CLIPS[0]), wav("right.wav", CLIPS[1])
    write("piped.wav", ffmpeg_encoded(CLIPS[2], "wav", "pcm_s16le", piped=True))
    write("piped.flac", ffmpeg_encoded(CLIPS[2], "flac", "flac", piped=True))
    write("a.txt", "one \ntwo\n")
    records = [
        {"audio_filepath": "absent.wav", "_skipme": "low SNR"},
        {"audio_filepath": "~/a.wav", "duration": 9, "_skipme": 0, "text_filepath": "a.txt", "normalized_text": "no"},
        {"audio_filepath": "left.wav", "offset": 0.25, "duration": 9, "text": "a", "text_filepath": "absent.txt"},
        {"audio_filepath": ["left.wav", "right.wav"], "offset": 0.125, "duration": 0.25},
        {"audio_filepath": "piped.flac", "duration": 9},
        {"audio_filepath": "piped.flac", "duration": 0.25},
    ]
    expected = [CLIPS[0], CLIPS[0][4000:], STEREO[2000:6000], CLIPS[2], CLIPS[2][:4000]]
    items = assert_reads(write("a.json", json_lines(records)), expected)
    assert [item.text for item in items[:3]] == ["one two", "a", None]
    with pytest.raises(BadItem, match="its recording ends"):
        read_source(write("a.json", json_lines([{"audio_filepath": "left.wav", "offset": 5, "duration": 1}])))


def tarred_set(pack=lambda data: data):
    members = [[("a.wav", TALK), ("unlisted.wav", CLIPS[0]), ("b.wav", CLIPS[1])], [("c.wav", CLIPS[2])]]
    records = [
        {"audio_filepath": "b.wav", "duration": 0.5, "shard_id": 0},  # not in the tar's order
        {"audio_filepath": "a.wav", "offset": 3.0, "duration": 1.0, "shard_id": 0},
        {"audio_filepath": "a-sub1.wav", "offset": 1.0, "duration": 0.5, "shard_id": 0},
        {"audio_filepath": "c.wav", "duration": 0.5, "shard_id": 1},
    ]
    for shard, held in enumerate(members):
        write(f"set/audio_{shard}.tar", pack(tar_bytes((name, encoded(clip, "WAV")) for name, clip in held)))
        write(f"set/sharded_manifests/manifest_{shard}.json", json_lines(r for r in records if r["shard_id"] == shard))
    write("set/tarred_audio_manifest.json", json_lines(records))
    return [CLIPS[1], TALK[48000:64000], TALK[16000:24000], CLIPS[2]]


@pytest.mark.parametrize("pack", [lambda data: data, gzip.compress], ids=["plain", "gzip"])
def test_in_a_nemo_tarred_set_the_manifest_decides(pack):
    expected = tarred_set(pack)
    for path in ("set", "set/tarred_audio_manifest.json", "set/sharded_manifests/manifest__OP_0..1_CL_.json"):
        assert_reads(path, expected)
    os.rename("set/tarred_audio_manifest.json", "moved.json")
    assert_reads("moved.json", expected, root="set")
    os.rename("moved.json", "set/tarred_audio_manifest.json")


def verdicts(path, **options):
    """For each item: its text or None, or why it is bad."""
    plan, wanted = plan_of(path, **options)
    found = []
    for item in (item for shard in plan.shards for item in shard.items(wanted)):
        try:
            signal = item.open()
            list(signal.blocks() if hasattr(signal, "blocks") else signal)
            found.append(item.text)
        except BadItem as error:
            found.append(f"bad: {error}")
    return found


def test_a_cut_tar_or_a_missing_member_costs_only_its_own_items():
    write(
        "a.tar",
        tar_bytes([*((f"{n}.wav", encoded(CLIPS[n], "WAV")) for n in range(3)), ("l", (tarfile.LNKTYPE, "0.wav"))]),
    )
    write("list.txt", "".join(f"a.tar:{name}\n" for name in ("0.wav", "x.wav", "2.wav", "l", "1.wav")))
    assert verdicts("list.txt") == [None, "bad: the archive has no such member", None, None, None]
    os.truncate("a.tar", 40000)
    assert [bool(one) for one in verdicts("list.txt")] == [False, True, True, True, False]


def test_fairseq_names_spans_of_a_zip_that_hold_audio_or_features():
    for name, contents in (("flac", [encoded(clip) for clip in CLIPS]), ("fbank", map(npy_bytes, FEATURES))):
        with zipfile.ZipFile(f"{name}.zip", "w") as archive:
            for number, content in enumerate(contents):
                archive.writestr(f"u{number}", content)
            spans = [(one.header_offset + 30 + len(one.filename), one.file_size) for one in archive.infolist()]
        rows = "".join(f'u{a}\t{name}.zip:{a}:{b}\t50\t"Quote\ts\n' for a, b in spans)
        write(f"{name}.tsv", "id\taudio\tn_frames\ttgt_text\tspeaker\n" + rows)
        write(f"{name}-wav2vec.tsv", ".\n" + "".join(f"{name}.zip:{a}:{b}\t8000\n" for a, b in spans))
    for kind in (None, "fairseq"):
        assert assert_reads("flac.tsv", CLIPS, type=kind)[0].text == '"Quote'
        assert_reads("fbank.tsv", FEATURES, type=kind, stored=True)
    assert_reads("flac-wav2vec.tsv", CLIPS)
    with pytest.raises(FeatstatsError, match="--preset"):
        read_source("flac.tsv", stored=True)
    os.truncate("flac.zip", 2000)
    with pytest.raises(BadItem, match="truncated"):
        read_source("flac.tsv")


def npy_bytes(values):
    np.save("scratch.npy", values)
    return Path("scratch.npy").read_bytes()


def test_espnet_gives_each_channel_a_file():
    wav("l.wav", CLIPS[0]), write("r.flac", encoded(CLIPS[1])), wav("a.wav b.wav", CLIPS[2]), wav("short.wav", TALK[:9])
    assert_reads(write("wav.scp", "u1 l.wav r.flac\nu2 a.wav b.wav\n"), [STEREO, CLIPS[2]])
    write("segments", "s u1 0.25 0.5 1\n")
    assert_reads("wav.scp", [CLIPS[1][4000:]])
    with pytest.raises(BadItem, match="differ in length"):
        read_source(write("other/wav.scp", "u1 l.wav short.wav\n"))


@pytest.mark.parametrize("wanted", [NeededLabels(), NeededLabels(text_length=True), NeededLabels(text=True)])
def test_a_transcript_that_is_not_utf_8_makes_its_item_bad_for_every_run(wanted):
    good, bad = "café".encode(), "café".encode("latin-1")
    for number, text in enumerate((good, bad)):
        write(f"c/LibriSpeech/train-x/7/1/7-1-{number}.flac", encoded(CLIPS[number]))
        wav(f"folder/{number}.wav", CLIPS[number]), write(f"folder/{number}.txt", text + b"\r\n")
    write("c/LibriSpeech/train-x/7/1/7-1.trans.txt", b"7-1-0 %s\n7-1-1 %s\n" % (good, bad))
    write("kaldi/wav.scp", "a folder/0.wav\nb folder/1.wav\n"), write("kaldi/text", b"a %s\nb %s\n" % (good, bad))
    write(
        "nemo.json",
        json_lines({"audio_filepath": f"folder/{n}.wav", "text_filepath": f"folder/{n}.txt"} for n in (0, 1)),
    )
    wav("m/en-de/data/train/wav/t.wav", TALK), write("m/en-de/data/train/txt/train.en", good + b"\n" + bad)
    write("m/en-de/data/train/txt/train.yaml", "".join(f"- {{duration: 1, offset: {n}, wav: t.wav}}\n" for n in (0, 1)))
    for path in ("kaldi", "nemo.json", "c", "m"):
        first, second = verdicts(path, wanted=wanted)
        assert first == ("café" if wanted.text else None) and "its transcript" in second and "UTF-8" in second


def recordings():
    from lhotse import Recording, SupervisionSegment

    talk, noise = (Recording.from_file(path).to_cut() for path in (wav("t.wav", TALK[:48000]), wav("n.wav", CLIPS[1])))
    talk.supervisions = [SupervisionSegment("s", "t", 0.6, 0.2, text="words", speaker="ann")]
    return talk.truncate(offset=0.50003, duration=1.0, preserve_id=True), noise


def in_lhotses_words(cuts, name="cuts.jsonl"):
    from lhotse import CutSet

    CutSet.from_cuts(cut.with_id(f"c{number}") for number, cut in enumerate(cuts)).to_file(name)
    return name


def samples_by_lhotse(cuts):
    return [np.squeeze(cut.load_audio().T) for cut in cuts]


def test_lhotse_makes_the_cuts_that_we_cannot():
    from lhotse import AudioSource, MonoCut, MultiCut, Recording

    cut, noise = recordings()
    sources = [AudioSource("file", [n], wav(f"{n}.wav", CLIPS[n])) for n in range(2)]
    cuts = [
        cut,
        cut.resample(8000),
        cut.perturb_speed(1.1),
        cut.perturb_volume(0.5),
        cut.mix(noise, offset_other_by=0.75, snr=10),
        cut.pad(2.0),
        cut.reverb_rir(noise.recording),
        MultiCut("m", 0.1, 0.2, [0, 1], recording=Recording("r", sources, 16000, 8000, 0.5)),
        MonoCut("c", 0.10003, 0.20004, 1, recording=Recording.from_file(wav("two.wav", STEREO))),
    ]
    items = assert_reads(in_lhotses_words(cuts), samples_by_lhotse(cuts), field="speaker")
    assert [(item.text, item.group) for item in items[:7]] == [("words", "ann")] * 7
    assert [item.duration for item in items] == [one.duration for one in cuts]
    assert verdicts(in_lhotses_words([cut.mix(noise)], "mixed.jsonl")) == ["words"]
    os.truncate("n.wav", 9000)
    assert "truncated" in verdicts("mixed.jsonl")[0]
    assert len(cut.load_audio()[0]) == 16000  # Lhotse has its own back end again


def test_a_command_inside_a_mixed_cut_needs_permission():
    cut, noise = recordings()
    mixed = cut.mix(noise)
    expected = samples_by_lhotse([mixed])
    text = Path(in_lhotses_words([mixed])).read_text()
    path = write(
        "cuts.jsonl",
        text.replace('"file", "channels": [0], "source": "n.wav"', '"command", "channels": [0], "source": "cat n.wav"'),
    )
    with pytest.raises(FeatstatsError, match="allow_pipes"):
        plan_of(path)
    assert_reads(path, expected, allow_pipes=True)


@pytest.mark.parametrize("declared", [7000, 9014])
def test_lhotse_fits_a_recording_to_its_declared_length(declared):
    from lhotse import AudioSource, Recording, RecordingSet

    recording = Recording("r", [AudioSource("file", [0], wav("a.wav", CLIPS[0]))], 16000, declared, declared / 16000)
    cuts = [recording.to_cut(), recording.to_cut().truncate(offset=0.25)]
    assert_reads(in_lhotses_words(cuts), samples_by_lhotse(cuts))
    RecordingSet.from_recordings([recording]).to_file("recordings.jsonl")
    assert_reads("recordings.jsonl", samples_by_lhotse([recording]))


def cuts_with_everything():
    from lhotse import Fbank, NumpyFilesWriter

    cut, _ = recordings()
    with NumpyFilesWriter("store") as store:
        whole = cut.recording.to_cut().compute_and_store_features(Fbank(), store)
        track = np.arange(150, dtype=np.float32)
        whole.pitch = store.store_array("pitch", track, frame_shift=0.02, temporal_dim=0)
        whole.embedding = store.store_array("embedding", track[:7])
    whole.target = whole.recording.perturb_volume(0.5)
    return [whole.with_id("a"), whole.truncate(offset=0.51, duration=1.25).with_id("b.1")]


def test_lhotses_custom_fields_feature_sets_and_padded_features():
    from lhotse import FeatureSet

    cuts = cuts_with_everything()
    path = in_lhotses_words(cuts)
    assert_reads(path, [cut.load_pitch()[:, None] for cut in cuts], stored=True, key="pitch")
    assert_reads(path, [cut.load_embedding()[None] for cut in cuts], stored=True, key="embedding")
    assert_reads(path, [cut.load_target()[0] for cut in cuts], key="target")
    for stored in (True, False):
        with pytest.raises(FeatstatsError, match=r"custom field '?pich"):
            plan_of(path, stored=stored, key="pich")
    FeatureSet.from_features([cuts[0].features]).to_file("features.jsonl")
    assert_reads("features.jsonl", [cuts[0].load_features()], stored=True)
    composed = [cuts[1].pad(2.0), cuts[0].mix(cuts[1], snr=5)]
    assert_reads(in_lhotses_words(composed), [cut.load_features() for cut in composed], stored=True)


def test_a_custom_array_whose_time_is_its_last_axis():
    cut = json.loads(Path(lhotse_features(matrices=FEATURES[:1])).read_text())
    array = {**cut["features"], "shape": [30, 5]}
    cut |= {"start": 0.02, "duration": 0.04, "custom": {"z": {"array": array, "temporal_dim": 1, "frame_shift": 0.02}}}
    assert_reads(write("cuts.jsonl", json_lines([cut])), [FEATURES[0][:, 1:3].T], stored=True, key="z")


@pytest.mark.parametrize("arrays", ["numpy", "lilcom"])
def test_shar(arrays):
    from lhotse import CutSet

    os.mkdir("shar")
    fields = {"recording": "flac", "features": arrays, "pitch": arrays}
    CutSet.from_cuts(cuts_with_everything()).to_shar("shar", fields, shard_size=1, warn_unused_fields=False)
    write("shar/accent.000001.jsonl.gz", gzip.compress(b'{"cut_id": "b.1", "accent": "x"}\n'))
    write("shar/accent.000000.jsonl.gz", gzip.compress(b'{"cut_id": "a"}\n'))
    cuts = list(CutSet.from_shar(in_dir="shar"))
    os.unlink("t.wav")
    assert [item.group for item in assert_reads("shar", samples_by_lhotse(cuts), field="accent")] == [None, "x"]
    assert_reads("shar/cuts.*.jsonl.gz", [cut.load_features() for cut in cuts], stored=True)
    assert_reads("shar", [cut.load_pitch()[:, None] for cut in cuts], stored=True, key="pitch")
    os.unlink("shar/recording.000001.tar")
    with pytest.raises(FeatstatsError, match="beside its tar files"):
        plan_of("shar")
