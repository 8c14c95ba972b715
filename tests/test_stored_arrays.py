"""Stored arrays: their formats, their axes, and the ways to name one."""

import os
from pathlib import Path

import h5py
import lilcom
import numpy as np
import pytest
import torch
from reading import assert_reads, plan_of, read_source
from safetensors import torch as safetensors_torch
from safetensors.numpy import save_file
from samples import tar_bytes, write
from test_sources import FEATURES, Trap

from featstats_pl.base.errors import BadItem
from featstats_pl.config.source import SourceConfig
from featstats_pl.sources.locate import locate

LATENT = np.random.default_rng(0).normal(size=(1, 4, 3, 7)).astype(np.float32)


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


SAVERS = {
    "npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "safetensors": lambda path, arrays: save_file(arrays, path),
    "h5": save_hdf5,
    "pt": lambda path, arrays: torch.save({k: torch.tensor(v) for k, v in arrays.items()}, path, pickle_protocol=5),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_the_key_and_the_axis_choose_the_frames(suffix):
    os.mkdir("one"), os.mkdir("two")
    SAVERS[suffix](f"one/a.{suffix}", {"z": LATENT})
    SAVERS[suffix](f"two/a.{suffix}", {"z": LATENT, "track": LATENT[0, 0, 0]})
    assert_reads("one", [LATENT.reshape(12, 7)], stored=True, feature_axis=-1)
    for axis in (1, -3):
        assert_reads("two", [LATENT[0].reshape(4, 21).T], stored=True, key="z", feature_axis=axis)
    assert_reads("two", [LATENT[0, 0, 0][:, None]], stored=True, key="track", feature_axis="none")
    for options, words in (({}, "one of: (z, track|track, z)"), ({"key": "y"}, "no tensor 'y'")):
        with pytest.raises(BadItem, match=words):
            read_source("two", stored=True, **options)
    with pytest.raises(BadItem, match="no axis 4"):
        read_source("one", stored=True, feature_axis=4)
    os.truncate(f"one/a.{suffix}", os.path.getsize(f"one/a.{suffix}") - 30)
    with pytest.raises(BadItem, match="damaged"):
        read_source("one", stored=True)


@pytest.mark.parametrize("suffix", SAVERS)
def test_one_file_may_hold_every_utterance(suffix):
    SAVERS[suffix](f"all.{suffix}", {"mean": FEATURES[0], **{f"u{n}": values for n, values in enumerate(FEATURES)}})
    assert assert_reads(f"all.{suffix}", FEATURES, stored=True, key="u*")[1].id == f"all.{suffix}:u1"
    assert_reads(write("feats.scp", "".join(f"u{n} all.{suffix}:u{n}\n" for n in range(3))), FEATURES, stored=True)


def test_a_script_file_may_name_any_array():
    np.save("a.npy", FEATURES[0])
    write("a.llc", lilcom.compress(FEATURES[1].copy()))
    save_hdf5("a.h5", {"feats": FEATURES[2]})
    write("a.tar", tar_bytes((f"x/{name}", Path(name).read_bytes()) for name in ("a.npy", "a.llc", "a.h5")))
    expected = [FEATURES[0], lilcom.decompress(Path("a.llc").read_bytes()), FEATURES[2]]
    for prefix in ("", "a.tar:x/"):
        assert_reads(write("feats.scp", f"a {prefix}a.npy\nb {prefix}a.llc\nc {prefix}a.h5\n"), expected, stored=True)


def test_a_torch_file_gives_nested_and_bfloat16_tensors_and_runs_nothing():
    tensor = torch.tensor(FEATURES[0]).bfloat16()
    torch.save({"layers": [None, tensor], "rate": 50}, "a.pt")
    assert_reads("a.pt", [tensor.float().numpy()], stored=True, key="layers/1", feature_axis=-1)
    torch.save({"z": tensor, "other": Trap()}, "a.pt")
    np.savez("a.npz", z=np.array([Trap()]))
    for path in ("a.pt", "a.npz"):
        with pytest.raises(BadItem, match="pickled"):
            read_source(path, stored=True, key="z")
    assert not Path("unpickled").exists()


def test_safetensors_gives_bfloat16_and_archive_members():
    tensor = torch.tensor(FEATURES[0]).bfloat16()
    write("a.tar", tar_bytes([("a.safetensors", safetensors_torch.save({"z": tensor}))]))
    assert_reads(write("feats.scp", "a a.tar:a.safetensors\n"), [tensor.float().numpy()], stored=True, feature_axis=-1)


@pytest.mark.parametrize("suffix", ["len", "lengths"])
def test_a_dump_is_read_without_the_statistics_beside_it(suffix):
    write(f"dump/train.{suffix}", "30\n31\n32\n")
    np.save("dump/train.npy", np.concatenate(FEATURES))
    np.savez("dump/gcmvn.npz", mean=FEATURES[0])
    torch.save(torch.ones(5), "dump/melmeans.pt")
    for path in ("dump", "dump/*"):
        assert_reads(path, FEATURES, stored=True)
    assert plan_of("dump", stored=True)[0].passed_over == {".npz": 1, ".pt": 1}


@pytest.mark.parametrize(
    ("descr", "shape", "size", "words"),
    [
        ("('<f4', (2,))", "(3, 4)", 96, "not real numbers"),
        ("'<f4'", f"(0, {10**30})", 0, "no array can have the shape"),
        ("'<f4'", f"({2**62}, 0, 4)", 0, "no array can have the shape"),
        ("'<f4'", "(5, 0)", 0, "0 wide"),
    ],
)
def test_an_absurd_npy_header_is_named(descr, shape, size, words):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    write("a.npy", b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(size))
    with pytest.raises(BadItem, match=words):
        read_source("a.npy", stored=True)


def test_the_summary_can_name_the_axis():
    np.save("a.npy", LATENT)
    configs = [SourceConfig(path="a.npy", feature_axis=axis) for axis in (-1, "1", "None")]
    words = [source.feature_axis_in_words for source in locate(configs, stored=True)]
    assert words == ["the last axis", "axis 1", "no axis (one value a frame)"]
    assert locate([SourceConfig(path=write("a.csv", "path\na.wav"))], stored=False)[0].feature_axis_in_words is None
