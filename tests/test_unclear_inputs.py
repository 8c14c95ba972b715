"""Inputs that could be read in two ways, or that have a part missing, are refused until the config settles it."""

import os

import kaldiio
import numpy as np
import pytest
from reading import assert_reads, plan_of, read_source
from running import cli, fit, stats, write_config
from samples import encoded, speech, tar_bytes, write
from test_stored_arrays import SAVERS

from featstats_pl import AudioDataModule, FeatstatsError
from featstats_pl.base.documents import as_document
from featstats_pl.config.load import load_config

CLIP = speech(0)[:8000]


def arrays(shapes, dtype="f4"):
    generator = np.random.default_rng(0)
    return [generator.uniform(0, 9, shape).astype(dtype) for shape in shapes]


def stored(kind, values):
    """The path of a source of that kind."""
    os.mkdir("z")
    if kind == "ark":
        kaldiio.save_ark("z/a.ark", {f"u{n}": one for n, one in enumerate(values)}, scp="feats.scp")
        return "feats.scp"
    for number, one in enumerate(values):
        if kind in SAVERS:
            SAVERS[kind](f"z/{number:03}.{kind}", {"z": one})
        else:
            np.save(f"z/{number:03}.npy", one)
    rows = "".join(f"u{n},z/{n:03}.npy\n" for n in range(len(values)))
    return write("a.csv", "id,feats\n" + rows) if kind == "table" else "z"


@pytest.mark.parametrize("kind", [*SAVERS, "npy", "table", "ark"])
def test_equal_shapes_need_the_axis(kind):
    values = [one + 10 * np.arange(4, dtype="f4")[:, None] for one in arrays([(4, 25)] * 3)]
    path = stored(kind, values)
    for unset in ({}, {"feature_axis": None}):
        with pytest.raises(FeatstatsError, match=r"data\.sources\.0\.feature_axis: .*\[4, 25\]"):
            plan_of(path, stored=True, **unset)
    assert_reads(path, [one.T for one in values], stored=True, feature_axis=0)
    assert_reads(path, values, stored=True, feature_axis=-1)


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(64, 20)] * 2, "f4"),
        ([(3, 4, 25), (2, 4, 25)], "f4"),
        ([(4, 25), (4, 26)], "i8"),
        ([(1, 4, 25), (1, 4, 26)], "i2"),
        ([(1, 25)] * 2, "i8"),
    ],
)
def test_other_shapes_whose_last_axis_may_be_time(shapes, dtype):
    with pytest.raises(FeatstatsError, match="feature_axis"):
        plan_of(stored("npy", arrays(shapes, dtype)), stored=True)


@pytest.mark.parametrize(
    "shapes",
    [[(25, 4)] * 40 + [(9, 4)], [(1, 5, 64), (1, 6, 64)], [(8,)] * 3, [(1, 8)] * 3, [(25, 1)] * 3, [(9000, 2)]],
)
def test_shapes_that_leave_no_doubt(shapes):
    values = arrays(shapes)
    assert_reads(stored("npy", values), [one.reshape(-1, one.shape[-1]) for one in values], stored=True)


def test_kaldis_matrices_of_equal_lengths_are_frames_in_rows():
    values = [one + np.arange(4, dtype="f4") for one in arrays([(25, 4)] * 3)]
    assert_reads(stored("ark", values), values, stored=True)


def test_a_dump_of_equal_lengths_leaves_no_doubt():
    values = arrays([(5, 8)] * 2)
    np.save("0_1.npy", np.concatenate(values))
    write("0_1.len", "5\n5\n")
    assert_reads("0_1.npy", values, stored=True)


def test_the_last_axis_once_given_stays_given():
    config = load_config({"data": {"sources": [{"path": "a", "feature_axis": -1}, "b"]}})
    for again in (load_config(as_document(config)), load_config(config, ["data.seed=1"])):
        assert [source.gives_axis for source in again.data.sources] == [True, False]


def test_codes_of_another_width_are_found_anywhere_unless_the_axis_is_given():
    codes = arrays([(20 + n, 4) for n in range(12)] + [(4, 30)], "i8")
    write_config(stored("npy", codes), frontend=None, stats={"tokens": {"column": 0}})
    fit().failed(1, "Codes differ in width", "feature_axis")
    fit("data.sources=[{path: z, feature_axis: -1}]").ok()
    assert sum(stats()["tokens"].values()) == sum(map(len, codes))


def test_dump_and_training_refuse_pooled_members_even_when_skipping():
    write("a.tar", tar_bytes([(f"a.{role}.flac", encoded(CLIP)) for role in ("noisy", "clean")]))
    write_config("a.tar", data={"on_error": "skip"})
    cli("dump", "--config", "stats.yaml").failed(2, "column: noisy.flac")
    with pytest.raises(FeatstatsError, match="several audio members"):
        list(AudioDataModule("stats.yaml").train_dataloader())


@pytest.mark.parametrize("text", ["café".encode("latin-1"), "да да".encode("utf-16-le")], ids=["latin-1", "no mark"])
@pytest.mark.parametrize("path", ["c", "c/a.flac", "c.tar"])
def test_a_transcript_that_cannot_be_decoded_makes_a_bad_item(path, text):
    members = [("c/a.flac", encoded(CLIP)), ("c/a.txt", text)]
    write("c.tar", tar_bytes(members))
    for name, content in members:
        write(name, content)
    with pytest.raises(FeatstatsError, match=r"a\.txt.* UTF-8 or UTF-16 text"):
        read_source(path)


@pytest.mark.parametrize("path", ["c", "c/*", "c/*/a.flac", "c/**/*.flac"])
def test_a_dead_link_that_may_be_a_folder_stops_the_run(path):
    write("c/dev/a.flac", encoded(CLIP))
    os.symlink("absent", "c/train.clean")
    with pytest.raises(FeatstatsError, match=r"c/train\.clean is a link to nothing"):
        plan_of(path)


@pytest.mark.parametrize("manifest", ["tarred_audio_manifest.json", "sharded_manifests/manifest_0.json"])
def test_the_shards_of_a_nemo_tarred_set_are_not_taken_for_plain_ones(manifest):
    write("set/audio_0.tar", tar_bytes([("a.flac", encoded(CLIP))]))
    write(f"set/{manifest}", '{"audio_filepath": "a.flac", "duration": 0.25, "shard_id": 0}\n')
    with pytest.raises(FeatstatsError, match="Give the folder set"):
        plan_of("set/audio_*.tar")
    assert_reads("set", [CLIP[:4000]])
    assert_reads("set/audio_*.tar", [CLIP], type="webdataset")
