"""Normalize on other axes, outputs and groups, and what it needs to load."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from running import fit, start_python, write_config
from samples import write
from test_foreign_statistics import write_formats
from test_formats import FRAMES, result_of

from featstats_pl import FeatstatsError
from featstats_pl.stats.mean_and_variance import Groups
from train_hooks import Normalize

MEAN, VAR, LENGTHS = np.array([1.0, -2.0, 3.0]), np.array([4.0, 0.25, 9.0]), torch.tensor([5, 3, 2])


@pytest.mark.parametrize("ratio", [1.0, 0.25])
@pytest.mark.parametrize(("shape", "axis"), [((3, 3, 5), 1), ((3, 3, 5), -2), ((3, 3, 3, 5), 1), ((3, 5), None)])
def test_the_bins_may_be_on_any_axis(shape, axis, ratio):
    features, bins = torch.randn(shape, generator=torch.Generator().manual_seed(0)), 1 if axis is None else 3
    expected = np.zeros(shape, np.float32)
    for row, length in enumerate(LENGTHS):
        own = features[row, ..., :length].double().numpy()
        flat = own.reshape(bins, -1).T
        blend = ratio * (flat - MEAN[:bins]) / VAR[:bins] ** 0.5 + (1 - ratio) * (flat - flat.mean(0)) / flat.std(0)
        expected[row, ..., :length] = blend.T.reshape(own.shape)
    normalize = Normalize(MEAN[:bins], VAR[:bins], axis=axis)
    normalize.set_ratio(ratio)
    torch.testing.assert_close(normalize(features, LENGTHS), torch.from_numpy(expected))
    restored = normalize.inverse(normalize.eval()(features, LENGTHS), LENGTHS)
    torch.testing.assert_close(restored, features * torch.from_numpy(expected != 0))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_it_can_be_scripted_and_compiled_on_another_axis():
    normalize, features = Normalize(MEAN, VAR, axis=1), torch.arange(45.0).reshape(3, 3, 5)
    normalize.set_ratio(0.5)
    expected = normalize(features, LENGTHS)
    torch.testing.assert_close(torch.compile(normalize, backend="eager", fullgraph=True)(features, LENGTHS), expected)
    if torch.__version__ >= "2.4" and hasattr(torch.jit, "script"):  # older TorchScript cannot read `Tensor | None`
        torch.testing.assert_close(torch.jit.script(normalize)(features, LENGTHS), expected)


def test_the_wrong_axis_is_named():
    with pytest.raises(ValueError, match="axis=-1"):
        Normalize(MEAN, VAR)(torch.zeros(2, 3, 5))


def test_a_group_is_chosen_by_name():
    result = result_of(FRAMES)
    result.tally.statistics[Groups] = Groups(
        {"19": result_of(FRAMES[:50]).moments, "26": result_of(FRAMES[50:]).moments}
    )
    result.save("out", [])
    normalize = Normalize.from_dir("out", group=19, axis=1)
    found = torch.stack([normalize.mean, normalize.std])
    np.testing.assert_allclose(found, [FRAMES[:50].mean(0), FRAMES[:50].std(0)], rtol=1e-6)
    assert (normalize.axis, normalize.output, normalize.group) == (1, None, "19")
    with pytest.raises(FeatstatsError, match=r"no group '20'.*19, 26"):
        Normalize.from_dir("out", group="20")
    with pytest.raises(FeatstatsError, match="no output 'pitch'"):
        Normalize.from_dir("out", output="pitch")


class MelAndLevel(torch.nn.Module):
    def forward(self, waveform):
        frames = waveform.reshape(-1).unfold(0, 4, 160)
        return {"mel": frames[None], "level": frames.abs().amax(dim=1, keepdim=True)[None]}


def test_an_output_is_chosen_by_name(clips):
    write_config("speech", frontend={"class_path": "test_normalize.MelAndLevel"})
    fit().ok()
    levels = np.concatenate([abs(np.lib.stride_tricks.sliding_window_view(clip, 4)[::160]).max(1) for clip in clips])
    for folder in ("out", "out/level"):
        normalize = Normalize.from_dir(folder, output="level", axis=None)
        np.testing.assert_allclose(torch.cat([normalize.mean, normalize.std]), [levels.mean(), levels.std()], rtol=1e-5)
    for output in (None, "pitch"):
        with pytest.raises(FeatstatsError, match=r"one of: (mel, level|level, mel)"):
            Normalize.from_dir("out", output=output)


def test_it_loads_our_result_with_only_torch_and_numpy():
    result_of(FRAMES).save("out", [])
    script = """import sys, numpy, torch
before = {name.partition(".")[0] for name in sys.modules}
from train_hooks import Normalize
assert len(Normalize.from_dir("out").mean) == 3
new = {name.partition(".")[0] for name in sys.modules} - before - sys.stdlib_module_names
print(sorted(name for name in new - {"typing_extensions"} if not name.startswith("_sysconfig")))
"""
    assert "['featstats_pl', 'train_hooks']" in start_python(write("load.py", script)).wait().ok().said


def test_it_takes_another_toolkits_file():
    write_formats(".", "wenet")
    normalized = Normalize.from_dir("global_cmvn")(torch.from_numpy(FRAMES))
    np.testing.assert_allclose(torch.stack(torch.std_mean(normalized, 0, correction=0)), [[1] * 3, [0] * 3], atol=1e-5)


def test_a_module_that_the_first_release_pickled_still_runs():
    normalize = pickle.loads((Path(__file__).parent / "data/normalize-release-1.pickle").read_bytes())
    np.testing.assert_allclose(normalize(torch.zeros(1, 2, 3))[0, 0], -MEAN / np.sqrt(VAR))
    assert repr(normalize) == "Normalize(3 bins)"
