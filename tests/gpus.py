"""Running a test on the machine's GPUs, or on simulated ones if it has none, and making them fail."""

import functools
import importlib
import inspect
import logging
import os

import pytest
import torch
from running import Running, rank_environments, together
from torch.overrides import TorchFunctionMode

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or a library that looks for a GPU would spoil the fork server
REAL = torch.cuda.device_count()


def _in_process(module, name, gpus, arguments):
    if not REAL:
        importlib.import_module("simulated_gpu").install(gpus)
    torch.set_num_threads(1)
    logging.basicConfig(filename=f"rank{os.environ.get('RANK', 0)}.log", level=logging.WARNING)
    inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)


def run_on_gpus(function, gpus=1, ranks=1, **arguments):
    """In a new process for each rank, since neither CUDA nor its simulation can be undone."""
    if 0 < REAL < gpus:
        pytest.skip(f"it needs {gpus} GPUs")
    if not REAL and torch.__version__ < "2.14":
        pytest.skip("there is no GPU, and the simulated one needs torch 2.14")
    work = function.__module__, function.__name__, gpus, arguments
    return together([Running(_in_process, work, env) for env in rank_environments(ranks)])


def on_gpus(gpus=1, ranks=1):
    """For a test whose whole body runs there."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run_on_gpus(body, gpus, ranks, **arguments).ok()

        return test

    return decorate


def logged():
    """The first rank's warnings."""
    with open("rank0.log") as file:
        return file.read()


class Faulty(TorchFunctionMode):
    """While it is entered, each FFT on a GPU goes through `fault(spectrum)`."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return self.fault(result) if function in (torch.fft.rfft, torch.stft) and result.is_cuda else result


class NothingPageLocked(TorchFunctionMode):
    """While it is entered, torch finds no memory to page-lock."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if kwargs.get("pin_memory") or (name == "to" and "cpu" in args[1:2] and kwargs.get("non_blocking")):
            raise RuntimeError("CUDA error: out of memory")
        return function(*args, **kwargs)
