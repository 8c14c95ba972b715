"""Seeded damage to the input of every parser we wrote. Each must give a correct result or our own error.

Refusing everything would meet that too. So the intact input must pass, and the damaged ones that pass are counted.
"""

import io
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import test_audio
import test_shards
import test_sources
from reading import decoded, plan_of, read_source
from samples import write

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.config.load import load_config
from featstats_pl.output.formats.tokens import read_vocabulary
from featstats_pl.sources.rows.json_records import records

WORDS = [
    b"-1",
    b"1e999",
    b"NaN",
    b"null",
    b"[]",
    b"{}",
    b'""',
    b"true",
    b"9" * 40,
    b"\xff\xff\xff\x7f",
    b"\0",
    b"\n",
    b"*a",
]


def mutations(data, count=200, within=None):
    """`data` itself, then damaged in its first `within` bytes or, if that is negative, its last."""
    generator = np.random.default_rng(len(data))
    yield data
    for _ in range(count):
        at, size = int(generator.integers(min(len(data), abs(within or len(data))))), int(generator.integers(1, 9))
        at = len(data) - 1 - at if within and within < 0 else at
        word = WORDS[generator.integers(len(WORDS))]
        yield [
            data[:at],
            data[:at] + data[at + size :],
            data[:at] + word + data[at:],
            data[:at] + word + data[at + len(word) :],
            data[:at] + bytes([data[at] ^ 1 << size - 1]) + data[at + 1 :],
        ][generator.integers(5)]


def compared(check, inputs):
    """How many of the damaged inputs `check` got through without a refusal. The first is intact, and must pass."""
    inputs, count = iter(inputs), 0
    check(next(inputs))
    for data in inputs:
        with suppress(FeatstatsError):
            count += check(data) is not False
    return count


@pytest.mark.parametrize("name", ["flac", "flac 24 bits", "ogg flac"])
def test_checksummed_audio_is_right_or_refused(name):
    def check(data):
        # No checksum covers the header, and a length of zero there means unknown.
        np.testing.assert_array_equal(decoded(data), test_audio.CLIP)

    count = sum(compared(check, mutations(test_audio.EXACT[name], 100, within)) for within in (120, None))
    assert count >= (0 if name == "ogg flac" else 10)  # Ogg's checksums cover every byte


@pytest.mark.parametrize("name", ["wav", "WAVEX", "RF64", "wav FLOAT", "sphere"])
def test_a_damaged_pcm_header_gives_libsndfiles_samples_or_is_refused(name):
    import soundfile

    def check(data):
        samples = decoded(data)
        try:
            theirs = soundfile.read(io.BytesIO(data), dtype="float32")[0]
        except soundfile.SoundFileError:
            return False
        np.testing.assert_array_equal(samples[: len(theirs)], theirs[: len(samples)])
        assert len(samples) >= min(len(theirs), len(test_audio.CLIP)) - 16

    assert compared(check, mutations(test_audio.EXACT[name], 400, 200)) > 20


@pytest.mark.parametrize("name", ["mp3", "m4a", "opus"])
def test_lossy_audio_is_whole_or_refused(name):
    def check(data):
        assert len(decoded(data)) > 0.85 * len(test_audio.CLIP)

    # A change to an m4a's index, at its end, can make a valid shorter file.
    inputs = mutations(test_audio.LOSSY[name], 100, len(test_audio.LOSSY[name].partition(b"moov")[0]))
    assert compared(check, inputs) >= (0 if name == "opus" else 8)  # as for Ogg FLAC


def check_archive(data):
    np.testing.assert_array_equal([values for _, values in read_source(write("a.tar", data))], test_shards.CLIPS)


@pytest.mark.parametrize("packing", ["tar", "gnu tar", "gzip", "zip"])
def test_archives_give_all_their_clips_or_are_refused(packing):
    count = compared(check_archive, mutations(test_shards.PACKINGS[packing](test_shards.LAYOUTS["plain"]), 300))
    assert count > 20 or packing in ("gzip", "zip")  # whose checksums cover nearly every byte


@pytest.mark.parametrize(("packing", "within"), [("gzip", 10), ("zip", -400)])
def test_so_do_archives_that_are_damaged_where_no_checksum_reaches(packing, within):
    data = test_shards.PACKINGS[packing](test_shards.LAYOUTS["plain"])
    assert compared(check_archive, mutations(data, 300, within)) > 5


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_gives_the_standard_librarys_records_or_is_refused(indent):
    def check(data):
        found = [record for _, record in records(write("a.json", data))]
        try:
            assert json.dumps(found) == json.dumps(json.loads(data))
        except ValueError:  # we pass over a missing or doubled comma between records, which loses none
            assert len(found) == 5 or not data.strip()
            return False

    text = json.dumps([{"a": [n, {"b": "]é,"}], "c": n / 3} for n in range(5)], indent=indent)
    assert compared(check, mutations(text.encode(), 500)) > 30


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("files", "list.txt"),
        ("table", "train.csv"),
        ("caiman", "train.json"),
        ("nemo", "train.jsonl"),
        ("fairseq", "train.tsv"),
        ("kaldi", "data/wav.scp"),
        ("lhotse", "cuts.jsonl"),
        ("tedlium", "c/TEDLIUM_release-3/data/stm/T.stm"),
        ("mustc", "c/en-fr/data/train/txt/train.yaml"),
        ("parquet", "train.parquet"),
        ("npy", "arrays/0.npy"),
        ("safetensors", "latents/0.safetensors"),
        ("torch", "tensors/0.pt"),
        ("hdf5", "dump/0.h5"),
        ("kaldi_features", "feats.scp"),
        ("kaldi_features", "feats.ark"),
        ("lhotse_features", "cuts.jsonl"),
    ],
)
def test_a_source_gives_only_its_own_data_or_is_refused(name, file):
    path, stored = getattr(test_sources, name)(), test_sources.SOURCES[name].stored
    whole = np.concatenate(test_sources.FEATURES if stored else test_sources.CLIPS).tobytes()
    holds_values = file.endswith((".npy", ".safetensors", ".ark", ".pt", ".h5"))

    def check(data):
        write(file, data)
        found = [values for _, values in read_source(path, type=name, stored=stored)]
        intact = [values.astype(np.float32).tobytes() in whole for values in found]
        assert all(intact[holds_values:])
        assert len(found) >= (3 if holds_values else 1)

    data = Path(file).read_bytes()
    count = compared(check, mutations(data, within=128 if holds_values else None))
    if name == "parquet":  # which is nearly all checksummed audio, but for its footer
        count += compared(check, mutations(data, 100, -1500))
    assert count >= (1 if name in ("files", "npy", "safetensors") else 6)  # in those, nearly every byte matters


def test_kaldi_segments_give_only_stretches_of_their_recording_or_are_refused():
    def check(data):
        write("data/segments", data)
        plan, _ = plan_of("data")
        assert sum(shard.count for shard in plan.shards) == sum(bool(line.strip()) for line in data.splitlines())
        assert all(values.tobytes() in test_sources.TALK.tobytes() for _, values in read_source("data"))

    test_sources.segment_manifests(write("talk.wav", test_audio.encoded(test_sources.TALK, "WAV")))
    assert compared(check, mutations(Path("data/segments").read_bytes())) > 15


def test_a_config_loads_to_a_fixed_point_or_is_refused():
    def check(data):
        config = load_config(write("a.yaml", data))
        assert load_config(config.model_dump()) == config

    assert compared(check, mutations((Path(__file__).parents[1] / "configs/stats.yaml").read_bytes(), 600)) > 100


def test_a_vocabulary_keeps_whole_lines_or_is_refused():
    def check(data):
        lines = read_vocabulary(write("vocab.txt", data)).values()
        assert list(lines) == [line for line in Path("vocab.txt").read_text().split("\n") if line.strip()]

    assert compared(check, mutations("0 a\n1  \n2 é b\n10 c\n".encode())) > 40
