"""Manifests and folders, clean and as people really have them."""

import gzip
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from reading import assert_reads, plan_of, read_source
from samples import encoded, long_speech, speech, tar_bytes, write, write_clips

from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem, ConfigError, FeatstatsError
from featstats_pl.sources.kinds import SOURCES

CLIPS = [speech(number)[:8000] for number in range(3)]
NAMES = ["a.flac", "b café.flac", "deep/c.FLAC"]
FEATURES = [np.random.default_rng(n).normal(size=(30 + n, 5)).astype(np.float32) for n in range(3)]
TALK = long_speech(12)
SPANS = [(5.0, 7.5), (0.5, 2.0), (1.5, 6.25), (10.0, 12.0)]  # out of order, and overlapping
SEGMENTS = [TALK[round(start * 16000) : round(end * 16000)] for start, end in SPANS]


def audio_files():
    return [write(f"audio/{name}", encoded(clip)) for name, clip in zip(NAMES, CLIPS, strict=True)]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def files():
    return write("list.txt", "\n".join(audio_files()))


def caiman():
    records = [
        {"transcript": "é", "original_duration": "0.5", "files": [{"fname": "other.wav"}, {"fname": path}]}
        for path in audio_files()
    ]
    return write("train.json", json.dumps(records, indent=1, ensure_ascii=False))


def nemo():
    return write("train.jsonl", json_lines({"audio_filepath": path, "duration": 0.5} for path in audio_files()))


def fairseq():
    audio_files()
    return write("train.tsv", "audio\n" + "".join(f"{name}\t8000\n" for name in NAMES))


def kaldi():
    return write("data/wav.scp", "".join(f"u{n}{' ' if n else chr(9)}{path}\n" for n, path in enumerate(audio_files())))


def table():
    return write("train.csv", "ID,wav,wrd\n" + "".join(f'u{n},{path},"é, a"\n' for n, path in enumerate(audio_files())))


def lhotse():
    from lhotse import CutSet, Recording

    CutSet.from_cuts(Recording.from_file(path).to_cut() for path in audio_files()).to_file("cuts.jsonl")
    return "cuts.jsonl"


def webdataset():
    return write("a.tar", tar_bytes((name, encoded(clip)) for name, clip in zip(NAMES, CLIPS, strict=True)))


def parquet():
    import pyarrow
    import pyarrow.parquet

    rows = [{"audio": {"bytes": encoded(clip), "path": f"{n}.flac"}, "sentence": "é"} for n, clip in enumerate(CLIPS)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "train.parquet", row_group_size=2)
    return "train.parquet"


def librispeech():
    for number, clip in enumerate(CLIPS):
        write(f"c/LibriSpeech/train-clean-100/7/1/7-1-{number}.flac", encoded(clip))
    write("c/LibriSpeech/train-clean-100/7/1/7-1.trans.txt", "7-1-0 ONE WORD\n7-1-1 TWO\n7-1-2 THREE\n")
    write("c/LibriSpeech/dev-clean/8/1/8-1-0.flac", encoded(CLIPS[0]))
    return "c"


def tedlium():
    write("c/TEDLIUM_release-3/data/sph/T.sph", encoded(np.concatenate(CLIPS), "NIST"))
    write(
        "c/TEDLIUM_release-3/data/stm/T.stm", "".join(f"T 1 s {n / 2} {n / 2 + 0.50004} <NA> a b\n" for n in range(3))
    )
    return "c"


def mustc():
    write("c/en-fr/data/train/wav/t.wav", encoded(np.concatenate(CLIPS), "WAV"))
    entries = (f"- {{duration: 0.50004, offset: {n / 2 + 0.00004}, speaker_id: spk.1, wav: t.wav}}\n" for n in range(3))
    write("c/en-fr/data/train/txt/train.yaml", "".join(entries))
    write("c/en-fr/data/train/txt/train.en", "One.\n\nThree.\n")
    return "c"


def npy():
    os.mkdir("arrays")
    for number, values in enumerate(FEATURES):
        np.save(f"arrays/{number}.npy", [values, np.asfortranarray(values), values[None].astype(">f8")][number])
    return "arrays"


def safetensors():
    from safetensors.numpy import save

    for number, values in enumerate(FEATURES):
        write(f"latents/{number}.safetensors", save({"audio_z": values[None], "other": values[:1]}))
    return "latents"


def torch():
    from torch import from_numpy, save

    os.mkdir("tensors")
    for number, values in enumerate(FEATURES):
        save(from_numpy(values), f"tensors/{number}.pt")
    return "tensors"


def hdf5():
    import h5py

    os.mkdir("dump")
    for number, values in enumerate(FEATURES):
        with h5py.File(f"dump/{number}.h5", "w") as file:
            file["feats"] = values
    return "dump"


def kaldi_features(**options):
    import kaldiio

    kaldiio.save_ark("feats.ark", {f"u{n}": values for n, values in enumerate(FEATURES)}, "feats.scp", **options)
    return "feats.scp"


def lhotse_features(writer="numpy_files", matrices=None, spans=None, store="store"):
    from lhotse import CutSet, Features, MonoCut
    from lhotse.features.io import get_writer

    cuts = []
    with get_writer(writer)(store) as storage:
        for number, values in enumerate(FEATURES if matrices is None else matrices):
            key, seconds = storage.write(f"cut-{number}", values), len(values) / 100
            features = Features(
                "fbank", *values.shape, 0.01, 16000, 1.0, seconds, writer, str(storage.storage_path), key
            )
            for start, duration in spans or [(0, seconds)]:
                cuts.append(MonoCut(f"cut-{number}-{start}", 1.0 + start, duration, 0, features=features))
    CutSet.from_cuts(cuts).to_file("cuts.jsonl")
    return "cuts.jsonl"


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_is_detected_and_gives_its_data_in_order(name):
    path, stored = globals()[name](), SOURCES[name].stored
    items = assert_reads(path, FEATURES if stored else CLIPS, stored=stored)
    assert len({item.id for item in items}) == 3
    plan, wanted = plan_of(path, stored=stored, type=name)
    assert plan.order == plan_of(path, stored=stored)[0].order
    copy = pickle.loads(pickle.dumps(plan.shards[0]))
    assert [item.position for item in copy.items(wanted, [0])] == [0]


SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("make", [files, table, caiman, nemo, fairseq, kaldi, lhotse])
def test_a_manifest_saved_another_way_gives_the_same(make, form):
    path = make()
    write(path, SAVED_AS[form](Path(path).read_text()))
    assert_reads(path, CLIPS)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '{"audio_filepath": "a.wav"}\n\n{"audio_filepath": "b.wav", "dur', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"audio_filepath": "a.wav", "duration": "1,5"}', "a.jsonl:1: duration must be a number"),
        ("a.json", '[\n{"files": [{"fname": "a.wav"}]},\n{"files": []}]', "a.json:3: a CAIMAN entry"),
        ("a.json", '[\n{"files": [{"fname": "a.wav"}]},\n', "cut off"),
        ("a.tsv", "root\na.wav\t100\nb.wav\n", "a.tsv:3: expected a path"),
        ("a.tsv", "a.wav\t100\nb.wav\t100\n", "a.tsv:1: .* root folder"),
        ("a.txt", "a.wav\ncaf\xe9.wav\n".encode("latin-1"), "a.txt:2: .* UTF-8"),
        ("a.txt", gzip.compress(b"a.wav\n" * 100, mtime=0)[:-8], "gzip data is truncated"),
        ("a.txt", "a.wav\n" + "x" * (limits.LINE_CHARACTERS + 1), "a.txt:2: the line is over"),
        ("wav.scp", "u1 a.wav\nu2\n", "wav.scp:2: expected an id"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named(name, content, words):
    with pytest.raises(FeatstatsError, match=words):
        plan_of(write(name, content))


def test_a_long_json_array_is_read_in_pieces():
    records = [{"files": [{"fname": f"{n}.wav"}], "transcript": "é]}," * 40} for n in range(12000)]
    plan, wanted = plan_of(write("a.json", json.dumps(records)))
    assert [item.id for shard in plan.shards for item in shard.items(wanted)] == [f"{n}.wav" for n in range(12000)]


def test_a_folder_leaves_out_companions_and_follows_links_once(caplog):
    audio_files()
    write("audio/._a.flac", b"resource fork")
    write("audio/notes.txt", "not a list")
    for pattern in ("audio/*", "audio/**", "audio/{a.flac,b*,deep}"):
        assert_reads(pattern, CLIPS, type="files")
    os.symlink("..", "audio/deep/loop")
    assert_reads("audio", CLIPS)
    for name in ("train.clean", "more", "Corpus-1.1"):
        os.symlink("/absent/mount", f"audio/{name}")
        with pytest.raises(FeatstatsError, match=f"audio/{name} is a link to nothing"):
            plan_of("audio", type="files")


def test_each_glob_is_judged_alone():
    write("lists/1.txt", "\n".join(audio_files()[:2]))
    assert_reads(["lists/*.txt", "audio/deep/c.FLAC"], CLIPS, type="files")
    write("shards/deep/a.tar", Path(webdataset()).read_bytes())
    write("shards/deep/sizes.json", "{}")
    for pattern in ("shards/**", "shards/deep/*"):
        assert_reads(pattern, CLIPS, type="webdataset")


def test_relative_paths_come_from_whichever_folder_holds_the_data():
    write("beside/list.txt", "a.flac")
    write("beside/a.flac", encoded(CLIPS[0]))
    assert_reads("beside/list.txt", CLIPS[:1])
    write("a.flac", encoded(CLIPS[0]))
    assert_reads("beside/list.txt", CLIPS[:1])
    write("a.flac", encoded(CLIPS[1]))
    with pytest.raises(FeatstatsError, match="root"):
        plan_of("beside/list.txt")
    assert_reads("beside/list.txt", CLIPS[1:2], root=".")


def test_repeated_ids_get_a_warning(caplog):
    assert_reads(write("list.txt", "\n".join(audio_files() + audio_files()[1:2])), CLIPS + CLIPS[1:2])
    assert "1 lines of list.txt are repeated, such as audio/b café.flac" in caplog.text


def test_patterns_are_bounded_and_options_checked():
    for pattern in ("{0..99999999999}.tar", "{0..9999}{0..9999}.tar", "{a,b}" * 40):
        with pytest.raises(ConfigError, match="expands to over"):
            plan_of(pattern)
    with pytest.raises(ConfigError, match="no such option"):
        plan_of(files(), subsets=["train"])
    with pytest.raises(ConfigError, match="Did you mean 'webdataset'"):
        plan_of(files(), type="webdatset")
    with pytest.raises(ConfigError, match=r"Add a frontend: give --preset NAME.*caiman, .*whisper"):
        plan_of(files(), stored=True)


def segment_manifests(place):
    from lhotse import AudioSource, CutSet, MonoCut, Recording

    write("data/wav.scp", f"talk {place}\n")
    write("data/segments", "".join(f"s{n} talk {a} {b if b < 12 else -1}\n" for n, (a, b) in enumerate(SPANS)))
    write("nemo.json", json_lines({"audio_filepath": place, "offset": a, "duration": b - a} for a, b in SPANS))
    source = AudioSource("command" if "|" in place else "file", [0], place.removesuffix(" |"))
    recording = Recording("talk", [source], 16000, len(TALK), 12.0)
    CutSet.from_cuts(MonoCut(str(a), a, b - a, 0, recording=recording) for a, b in SPANS).to_file("cuts.jsonl.gz")
    return ["data", "nemo.json", "cuts.jsonl.gz"]


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_segments(format):
    place = write("talk.audio", encoded(TALK, format))
    write("wenet/wav.scp", "".join(f"s{n} {place},{a},{b}\n" for n, (a, b) in enumerate(SPANS)))
    for path in [*segment_manifests(place), "wenet"]:
        assert_reads(path, SEGMENTS)


def test_a_pipe_needs_permission_and_runs_once_for_all_its_segments():
    write("talk.mp3", encoded(TALK, "MP3"))
    paths = segment_manifests("echo >> runs; cat talk.mp3 |")
    for path in paths:
        with pytest.raises(ConfigError, match="allow_pipes"):
            plan_of(path)
    assert not Path("runs").exists()
    for path in paths:
        assert [len(values) for _, values in read_source(path, allow_pipes=True)] == list(map(len, SEGMENTS))
    assert Path("runs").read_text() == "\n" * len(paths)


@pytest.mark.parametrize("command", ["cat a.wav; exit 3", "(cat a.wav; exit 3) | cat"])
def test_a_pipe_that_fails_is_a_bad_item(command):
    write("a.wav", encoded(CLIPS[0], "WAV"))
    with pytest.raises(BadItem, match="status 3"):
        read_source(write("wav.scp", f"u1 {command} |"), allow_pipes=True)


def test_scattered_segments_of_a_recording_share_a_shard():
    records = ({"audio_filepath": f"{n % 40}.mp3", "offset": -n % 977, "duration": 1} for n in range(4000))
    plan, wanted = plan_of(write("a.jsonl", json_lines(records)))
    recordings = [{item.id.partition("@")[0] for item in shard.items(wanted)} for shard in plan.shards]
    assert len(recordings) > 1 and sum(map(len, recordings)) == 40


def test_a_rounded_nemo_duration_does_not_cut_the_clip():
    write_clips("audio", CLIPS[:1])
    records = ({"audio_filepath": "audio/u00.flac", "duration": seconds} for seconds in (0.49, 0.51, 0.25))
    assert_reads(write("a.jsonl", json_lines(records)), [CLIPS[0], CLIPS[0], CLIPS[0][:4000]])


def test_kaldi_side_files_in_any_order_and_wave_archives():
    import kaldiio

    kaldiio.save_ark(
        "wav.ark", {f"u{n}": (16000, (clip * 32768).astype("i2")) for n, clip in enumerate(CLIPS)}, "wav.scp"
    )
    write("text", "u2 two words\nu0\n")
    write("utt2spk", "u1 b\nu2 c\nu0 a\n")
    as_flac = {f"u{n}": (16000, (clip * 32768).astype("i2")) for n, clip in enumerate(CLIPS)}
    kaldiio.save_ark("flac.ark", as_flac, "flac.scp", write_function="soundfile", write_kwargs={"format": "flac"})
    assert_reads("flac.scp", CLIPS, type="kaldi")
    items = assert_reads("wav.scp", CLIPS, field="speaker")
    assert [(item.text, item.group) for item in items] == [("", "a"), (None, "b"), ("two words", "c")]


def test_corpora_give_transcripts_and_speakers_and_list_their_subsets():
    for make, texts, speaker in ((librispeech, "ONE WORD", "7"), (tedlium, "a b", "s"), (mustc, "One.", "spk.1")):
        item, _ = read_source(make(), type=make.__name__, field="speaker")[0]
        assert (item.text, item.group) == (texts, speaker)
        with pytest.raises(FeatstatsError, match=r"no subset test\. Present: .*train"):
            plan_of("c", type=make.__name__, subsets=["test"])
    assert_reads("c/LibriSpeech", CLIPS[:1], subsets=["dev-clean"])
    assert_reads("c/LibriSpeech/dev-clean", CLIPS[:1], type="librispeech")
    assert_reads("c/en-fr", CLIPS)
    os.unlink("c/LibriSpeech/train-clean-100/7/1/7-1-1.flac")
    with pytest.raises(BadItem, match="No such file"):
        read_source("c", type="librispeech")


@pytest.mark.parametrize("options", [*({"compression_method": method} for method in (2, 3, 5)), {"text": True}])
def test_kaldi_matrices_equal_kaldiios(options):
    import kaldiio

    path = kaldi_features(**options)
    write(path, Path(path).read_text().replace("\n", "[2:9,1:3]\n", 1))
    for (_, ours), theirs in zip(read_source(path, stored=True), kaldiio.load_scp(path).values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    "writer", ["numpy_files", "numpy_hdf5", "lilcom_files", "lilcom_chunky", "lilcom_hdf5", "chunked_lilcom_hdf5"]
)
def test_lhotse_stores_give_each_cuts_span_also_after_a_move(writer):
    from lhotse import CutSet, close_cached_file_handles

    matrix = np.random.default_rng(0).normal(size=(1234, 4)).astype(np.float32)
    os.mkdir("old")
    path = lhotse_features(writer, [matrix], [(0, 12.34), (4.995, 5.026), (12.0, 0.346)], "old/store")
    expected = [cut.load_features() for cut in CutSet.from_file(path)]
    close_cached_file_handles()
    assert_reads(path, expected, stored=True)
    os.rename("old", "new")
    assert_reads(path, expected, stored=True, root="new")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_no_pickle_is_loaded():
    import kaldiio

    np.save("a.npy", np.array([Trap()]))
    kaldiio.save_ark("feats.ark", {"u": Trap()}, "feats.scp", write_function="pickle")
    for path in ("a.npy", "feats.scp"):
        with pytest.raises(BadItem, match="never loaded"):
            read_source(path, stored=True)
    assert not Path("unpickled").exists()


def test_a_dump_whose_lengths_do_not_add_up_is_refused():
    np.save("0_1.npy", np.concatenate(FEATURES))
    write("0_1.len", "30\n31\n32\n")
    assert_reads("0_1.npy", FEATURES, stored=True)
    write("0_1.len", "30\n31\n")
    with pytest.raises(FeatstatsError, match="adds up to 61 frames"):
        plan_of("0_1.npy", stored=True)


def test_feature_width_is_limited():
    np.save("wide.npy", np.zeros((1, limits.FEATURE_WIDTH + 1), np.float16))
    with pytest.raises(BadItem, match="wide"):
        read_source("wide.npy", stored=True)


def test_a_glob_does_not_count_a_video_beside_its_sound():
    write("d/x.wav", encoded(CLIPS[0], "WAV"))
    write("d/x.mkv", b"never opened")
    assert_reads("d/*", CLIPS[:1])


def test_a_list_may_name_arrays_inside_files():
    np.savez("z.npz", first=FEATURES[0], second=FEATURES[1])
    assert_reads(write("a.txt", "z.npz:second\nz.npz:first\n"), [FEATURES[1], FEATURES[0]], stored=True)


def test_shards_left_by_an_earlier_save_are_refused():
    for name in ("00000-of-00001", "00000-of-00002", "00001-of-00002"):
        write(f"d/data-{name}.arrow", b"")
    with pytest.raises(FeatstatsError, match="two copies"):
        plan_of("d")
