"""torch.save's files, read without torch.load."""

import io
import os
import pickle

import numpy as np
import pytest
import torch

from featstats_pl.io.torch_files import load_tensors
from featstats_pl.io.torch_saving import torch_saved

GRID = torch.arange(24.0).reshape(4, 6)
TENSORS = {
    "views": [GRID, GRID.T, GRID[1:, ::2], GRID[0, 0], GRID[:1].expand(3, 6)],
    "types": [GRID.to(dtype) for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool)],
    "empty": torch.empty(0, 3),
    "parameter": torch.nn.Parameter(GRID.clone()),
    "state": torch.nn.Linear(2, 3).state_dict(),
}
PLAIN = {"count": 2**70, "name": "é", "rest": (None, 1.5, {1}, b"\xff", b"", torch.Size([2]))}


def saved(value, protocol=2, zipped=True):
    torch.save(value, file := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def as_tensors(value):
    if isinstance(value, dict):
        return {key: as_tensors(one) for key, one in value.items()}
    return list(map(as_tensors, value)) if isinstance(value, list) else torch.from_numpy(value)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_data_comes_back_and_code_does_not_run(protocol, zipped):
    arrays, plain, dtype = load_tensors(saved([TENSORS, PLAIN, torch.float16], protocol, zipped))
    expected = {**TENSORS, "types": [one.float() if one.dtype == torch.bfloat16 else one for one in TENSORS["types"]]}
    torch.testing.assert_close(as_tensors(arrays), expected, rtol=0, atol=0)
    assert (plain, dtype) == (PLAIN, "float16")
    for data in (saved({"a": GRID, "b": MakesAFolder()}, protocol, zipped), pickle.dumps(MakesAFolder(), protocol)):
        with pytest.raises(ValueError, match=r"pickled .*mkdir"):
            load_tensors(data)
    assert not os.path.exists("ran")


@pytest.mark.skipif(not hasattr(torch._utils, "_rebuild_tensor_v3"), reason="this torch cannot save such a type")
def test_a_type_without_a_storage_class_of_its_own():
    assert load_tensors(saved(GRID[:1].to(torch.float8_e4m3fn))).tolist() == GRID[:1].tolist()


@pytest.mark.parametrize("zipped", [True, False])
def test_no_cut_passes_for_whole(zipped):
    data = saved(GRID, zipped=zipped)
    for size in range(len(data)):
        with pytest.raises(ValueError, match="damaged"):
            load_tensors(data[:size])


def test_a_changed_value_fails_its_checksum():
    with pytest.raises(ValueError, match="damaged"):
        load_tensors(saved(GRID).replace(GRID.numpy().tobytes(), (GRID + 1).numpy().tobytes()))


@pytest.mark.parametrize(("offset", "stride"), [(1, 1), (0, 2), (-1, 1), (0, -1), (2**62, 1), (0, 2**60)])
def test_a_tensor_cannot_reach_outside_its_storage(offset, stride):
    class View:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v2, (GRID.untyped_storage(), offset, (96,), (stride,), False, {})

    with pytest.raises(ValueError, match="damaged"):
        load_tensors(saved(View()))


@pytest.mark.parametrize("options", [{"weights_only": True}, {"weights_only": False}, {"mmap": True}])
def test_torch_loads_what_we_save(options):
    mean = np.linspace(-1, 1, 300, dtype=np.float32)
    with open("ours.pt", "wb") as file:
        file.write(torch_saved({"count": 2**40, "mean": mean, "every other": mean[::2], "speakers": {}}))
    loaded = torch.load("ours.pt", **options)
    expected = {"count": 2**40, "mean": torch.tensor(mean), "every other": torch.tensor(mean[::2]), "speakers": {}}
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert loaded["mean"].data_ptr() % 64 == 0
