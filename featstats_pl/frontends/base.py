"""What the pipeline needs from a front end."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from featstats_pl.arrays import Array, Float32
from featstats_pl.frontends.options import WaveformOptions


class FrontEnd(ABC):
    """Works in two steps, so that the second can run in a worker or on a device: cut, then compute."""

    options: WaveformOptions
    # A large model runs once for each rank, on all its threads; anything else runs in every worker.
    large = False
    device = torch.device("cpu")
    # For the report: each bin's frequency in `hz`, and the `decibels` in one unit of a feature.
    axis: dict[str, Any] | None = None

    @abstractmethod
    def cut(self, blocks: Iterable[Float32]) -> Iterator[Float32]:
        """One utterance's samples to chunks whose features depend on nothing else. None if it is too short."""

    @abstractmethod
    def compute_batch(self, chunks: list[torch.Tensor]) -> list[torch.Tensor]:
        """Features [frames, D] of each chunk, on the chunks' device and without waiting for it."""

    def to(self, device: torch.device) -> None:
        """Move weights and tables to where `compute_batch` will run."""
        self.device = device

    def compute(self, chunk: Float32) -> Array:
        """Features [frames, D] of one chunk, on the CPU."""
        return self.compute_batch([torch.from_numpy(chunk)])[0].numpy()

    def width(self) -> int:
        """D, found by computing a second of silence."""
        chunk = next(self.cut([np.zeros(self.options.sample_rate, np.float32)]))
        return int(self.compute_batch([torch.from_numpy(chunk).to(self.device)])[0].shape[1])

    def describe(self) -> dict[str, Any]:
        """Everything that decides the pass's values, for stats.json."""
        return self.options.model_dump(exclude={"dither"})

    def code_stamp(self) -> str | None:
        """Changes when the user's code may have, so that saved progress is not reused."""
        return None


def weights_digest(module: torch.nn.Module) -> str:
    checksum = 0
    for tensor in module.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            checksum = zlib.crc32(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
