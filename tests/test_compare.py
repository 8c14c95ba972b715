"""`compare`, against distances that are taken from the frames themselves."""

import json
from pathlib import Path

import numpy as np
import pytest
from running import cli, start_python
from samples import speech, write_clips

import featstats_pl
from featstats_pl import FeatstatsError
from featstats_pl.output.comparison.pairs import Comparison
from featstats_pl.output.formats.table import FORMATS
from featstats_pl.output.reference import load_statistics
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.tally import Tally

RANDOM = np.random.default_rng(0)
OLD = RANDOM.normal(size=(400, 5)) @ RANDOM.normal(size=(5, 5)) + 3
NEW = RANDOM.normal(size=(300, 5)) @ RANDOM.normal(size=(5, 5)) + 4


def fitted(name, source, *overrides, **sections):
    config = {"data": {"sources": [source], "num_workers": 0}, "output": {"dir": name, "report": False}, **sections}
    return featstats_pl.fit(config, ["trainer.accelerator=cpu", *overrides])


def of_frames(name, frames, *overrides):
    np.save(f"{name}.npy", frames)
    return fitted(name, {"type": "npy", "path": f"{name}.npy", "feature_axis": 1}, *overrides)


def held(frames):
    return StoredResult.of_moments(Moments(len(frames), frames.mean(0), frames.var(0) * len(frames)))


def named(**outputs):
    return StoredResult(Tally(outputs={name: held(frames).tally for name, frames in outputs.items()}))


def compared(*sides):
    results = (load_statistics(one) if isinstance(one, str) else one for one in sides)
    return Comparison.of(*results, ("A", "B")).record()


def test_the_distances_and_the_gates():
    of_frames("new", NEW, "stats.covariance=true")
    of_frames("old", OLD, "stats.covariance=true")
    found = compared("new", "old")
    means, spreads = (abs(of(NEW, 0) - of(OLD, 0)) / OLD.std(0) for of in (np.mean, np.std))
    for name, sizes in {"shift": means, "spread_shift": spreads}.items():
        ours = [found[f"max_{name}"], found[f"max_{name}_bin"], found[f"median_{name}"]]
        assert ours == pytest.approx([sizes.max(), sizes.argmax(), np.median(sizes)], rel=1e-9)
    first, second = (np.cov(frames.T, bias=True) for frames in (NEW, OLD))
    shared = np.sqrt(np.linalg.eigvals(first @ second).real).sum()
    expected = np.square(NEW.mean(0) - OLD.mean(0)).sum() + np.trace(first + second) - 2 * shared
    assert found["frechet_distance"] == pytest.approx(expected, rel=1e-9)
    assert compared("old", "old")["frechet_distance"] < 1e-10

    assert "Fréchet" in cli("compare", "new", "old", "--max-shift", means.max() * 1.001).ok().said
    cli("compare", "new", "old", "--max-shift", means.max() * 0.999).failed(1, "A mean shifts", "only in new")
    cli("compare", "new", "old", "--max-spread-shift", spreads.max() * 0.999).failed(1, "A spread shifts")
    cli("compare", "new", "old", "--max-shift", "nan").failed(2, "not a number")


@pytest.mark.parametrize("name", [name for name, row in FORMATS.items() if row.per_bin])
def test_either_side_may_be_any_toolkits_file(name):
    frames = OLD.copy()
    if name in ("safetensors", "fairseq", "kaldi", "wenet", "espnet"):  # which take a constant bin
        frames[:, 2] = np.float32(-23.1)
    for file, content in FORMATS[name](held(frames).moments, {}).items():
        Path(file).write_bytes(content)
    for found in (compared(held(frames), FORMATS[name].file), compared(FORMATS[name].file, held(frames))):
        assert max(found["max_shift"], found["max_spread_shift"]) < 1e-6 and found["differences"] is None


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_neither_a_constant_bin_nor_tiny_values_hide_a_shift(scale):
    old = np.c_[OLD, np.zeros(len(OLD))] * scale
    assert compared(held(old), held(old))["max_shift"] == 0
    assert compared(held(old + np.r_[old.std(0)[0], [0] * 5]), held(old))["max_shift"] == pytest.approx(1)
    found = compared(held(old + np.r_[[0] * 5, 10 * scale]), held(old))
    assert found["max_shift"] > 1 and found["constant_bins"] == [found["max_shift_bin"]] == [5]


def test_what_is_no_number_is_an_error():
    np.savez("nan.npz", mean=[np.nan], std=[1.0])
    np.savez("huge.npz", mean=[1e308], std=[1.0])
    np.savez("narrow.npz", mean=[0.0], std=[1e-3])
    for first, words in {"nan.npz": "not a valid number", "huge.npz": "no finite number"}.items():
        with pytest.raises(FeatstatsError, match=words):
            compared(first, "narrow.npz")


def test_named_outputs_are_paired_by_name():
    new, old = named(a=OLD, b=NEW), named(b=OLD, a=OLD)
    found, alone = compared(new, old), compared(held(NEW), held(OLD))["max_shift"]
    assert (found["max_shift"], found["outputs"]["b"]["max_shift"]) == (alone, alone)
    assert found["outputs"]["a"]["max_shift"] == 0
    assert compared(new.outputs["b"], old)["max_shift"] == compared(new, old.outputs["b"])["max_shift"] == alone
    assert compared(new.outputs["a"], old.outputs["b"])["differences"] == ["the output is a in A but b in B"]
    for sides in ((new, named(a=OLD, c=OLD)), (new, named(a=OLD)), (new, held(OLD)), (held(OLD), new)):
        with pytest.raises(FeatstatsError, match="named outputs do not match"):
            compared(*sides)


def test_tokens_have_a_distance_but_pass_no_gate():
    for name, codes in {"new": [1, 1, 2, 7], "old": [1, 2, 2, 2, 3, 4, 4, 4]}.items():
        of_frames(name, np.array(codes)[:, None], "stats.tokens={column: 0}")
    found = compared("new", "old")
    assert (found["token_distance"], found["new_tokens"], found["missing_tokens"]) == (3 / 8 + 1 / 4, 1, 2)
    cli("compare", "new", "old", "--max-shift", "100").failed(2, "token_distance")
    with pytest.raises(FeatstatsError, match="token counts in A with 5 bins in B"):
        compared("new", held(OLD))


def test_what_differs_between_the_runs_is_named():
    def differences(*overrides):
        fitted("new", "speech", *overrides, frontend="kaldi")
        return compared("new", "old")["differences"]

    write_clips("speech", [speech(0), speech(1)])
    fitted("old", "speech", frontend="kaldi")
    assert differences() == []
    assert "frontend.preset is caiman in A but kaldi in B" in differences("frontend.preset=caiman")
    assert differences("data.max_duration=99") == ["data.max_duration is 99.0 in A but unset in B"]
    with pytest.raises(FeatstatsError, match=r"40 bins in A with 80 bins in B.*frontend\.n_mels is 40"):
        differences("frontend.n_mels=40")
    write_clips("speech", [speech(0), speech(1) / 2])
    assert differences() == ["sources whose content differs: speech"]


QUICK = """
import json, sys
from featstats_pl.cli import main
for words in json.loads(sys.argv[1]):
    main(words.split())
sys.exit(", ".join({"torch", "numba", "matplotlib"} & set(sys.modules)) or 0)
"""


def test_the_quick_commands_import_nothing_heavy():
    np.savez("old.npz", count=len(OLD), sum=OLD.sum(0), sum_square=np.square(OLD).sum(0))
    commands = [
        "export old.npz --formats caiman,lhotse,speechbrain,safetensors --output out",
        "compare out/melmeans.pt out/global_mvn.pt --max-shift 1e-6",
        "compare out/normalizer.ckpt out/stats.safetensors --max-shift 1e-6",
        "fit a.tar b.tar --preset kaldi --print-config",
    ]
    start_python("-c", QUICK, json.dumps(commands)).wait().ok()
