"""Features, exported and loaded again, against eager mode and the loader's path; and what it says to other input."""

import numpy as np
import pytest
import torch
from test_features import CHANGED, assert_like_the_loader, batch, module

from featstats_pl.config.presets import PRESETS
from featstats_pl.data.batch import Batch

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")

EXAMPLE = (8000, 5000, 3000)
SIZES = [(12345, 100), (2000,), (500, 450), (50,), (4000, 0, 1, 257, 3999)]


def assert_like_eager(features, run, atol=0.0):
    for sizes in SIZES:
        given = batch(*sizes)
        found = run(*given)
        torch.testing.assert_close(tuple(found), features(*given), atol=atol, rtol=0)
        assert_like_the_loader(features.options, *given, found)


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")


@needs_torchscript
@pytest.mark.parametrize("frontend", [*PRESETS, *CHANGED], ids=str)
def test_a_trace_takes_any_batch_and_length(frontend):
    features = module(frontend)
    for example in (EXAMPLE, (50,)):  # the second is too short for a frame, which must not become part of the trace
        torch.jit.trace(features, batch(*example), check_trace=False).save("front.pt")
        with torch.jit.optimized_execution(False):
            assert_like_eager(features, torch.jit.load("front.pt"))


class Model(torch.nn.Module):
    def __init__(self, front):
        super().__init__()
        self.front = front

    def forward(self, waveforms, lengths):
        return self.front(waveforms, lengths)


@needs_torchscript
def test_scripting_says_to_trace_and_takes_the_trace():
    features = module("kaldi")
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.script(Model(features))
    assert_like_eager(features, torch.jit.script(Model(torch.jit.trace(features, batch(*EXAMPLE)))))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch cannot export an FFT of any length to ONNX")
def test_onnxruntime_takes_any_batch_and_length():
    """One front end with an FFT that is no power of two and every kind of step, since an export takes seconds."""
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    features = module({"preset": "whisper", "cepstra": 13, "deltas": 1, "stack_frames": 4, "stack_stride": 3})
    rows = torch.export.Dim("rows")
    samples = torch.export.Dim("samples")
    shapes = ({0: rows, 1: samples}, {0: rows})
    torch.onnx.export(Model(features).eval(), batch(*EXAMPLE), "front.onnx", dynamic_shapes=shapes)
    session = onnxruntime.InferenceSession("front.onnx")

    def run(waveforms, lengths):
        found = session.run(None, {"waveforms": waveforms.numpy(), "lengths": lengths.numpy()})
        return [torch.from_numpy(one) for one in found]

    assert_like_eager(features, run, atol=1e-4)


WAVEFORMS = torch.zeros(2, 4000)
LENGTHS = torch.tensor([4000, 3000])


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        (list(WAVEFORMS), "pad_sequence"),
        (WAVEFORMS.numpy(), "torch.from_numpy"),
        (Batch(WAVEFORMS, LENGTHS, ["", ""], ["a", "b"]), "batch.features and batch.lengths"),
        ("speech.wav", "decoded samples"),
        (torch.zeros(2, 100, 80), "data.waveforms: true"),
        (WAVEFORMS[0], "waveform[None]"),
        (WAVEFORMS[:, None], "one channel"),
        (WAVEFORMS.T, "[samples, channels]"),
        (WAVEFORMS.short(), "32768"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_batch_of_waveforms_is_told_how_to_become_one(given, remedy):
    with pytest.raises((TypeError, ValueError), match=r"floats \[B, samples\]") as raised:
        module("kaldi")(given)
    assert remedy in str(raised.value)


@pytest.mark.parametrize(
    "lengths",
    [
        [4000, 3000],
        np.array([4000, 3000]),
        LENGTHS[0],
        LENGTHS[:1],
        LENGTHS[:, None],
        LENGTHS + 1,
        -LENGTHS,
        LENGTHS > 0,
        torch.tensor([2.5, 1.25]),
        torch.tensor([torch.nan, 1.0]),
    ],
    ids=str,
)
def test_wrong_lengths_are_refused(lengths):
    with pytest.raises((TypeError, ValueError), match=r"tensor \[B\] that counts each waveform's samples"):
        module("kaldi")(WAVEFORMS, lengths)


def test_lengths_may_be_shares_or_of_another_type():
    features = module("kaldi")
    for lengths in (LENGTHS / 4000, LENGTHS.float(), LENGTHS.int()):
        assert features(WAVEFORMS, lengths)[1].tolist() == [23, 17]
