"""What the pipeline needs from a front end."""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from featstats_pl.base.arrays import Array, Float32
from featstats_pl.config.frontend import WaveformOptions

UNNAMED = ""  # the output of a front end that has only one

Features = dict[str, Array]  # by output: the frames that count, [frames, D]


class Chunk(NamedTuple):
    """A stretch of one utterance whose features depend on nothing else."""

    samples: Float32  # [samples], with several channels interleaved
    context: Any = None  # what else the front end needs to know of it. Small, since it travels between processes


class PackedFrames(NamedTuple):
    values: torch.Tensor  # [sum of lengths, D], on any device
    lengths: list[int]  # the frames that count, for each chunk; may be 0


FeatureBatch = dict[str, PackedFrames]  # by output


class FrontEnd(ABC):
    """Works in two steps, so that the second can run in a worker or on a device: chunks, then their features."""

    options: WaveformOptions
    # A large model runs once for each rank, on all its threads; anything else runs in every worker.
    large = False
    batch_samples = 1 << 22  # that a device takes in one step
    device = torch.device("cpu")
    rounding = 1e-3  # the most, in deviations, by which a sound GPU may move a bin's values on average
    # For the report: each bin's frequency in `hz`, and the `decibels` in one unit of a feature.
    axis: dict[str, Any] | None = None

    outputs: tuple[str, ...] = (UNNAMED,)
    selects_frames = False  # with lengths or a mask
    codebook_sizes: tuple[int, ...] = ()  # of one whose frames are int64 codes, [frames, codebooks]

    @abstractmethod
    def chunks(self, blocks: Iterable[Float32]) -> Iterator[Chunk]:
        """One utterance's samples, cut up. None if it is too short. Blocks are as `waveform_blocks` gives them."""

    @abstractmethod
    def features_of_batch(self, samples: torch.Tensor, sizes: list[int], contexts: list[Any]) -> FeatureBatch:
        """Of one or more chunks laid end to end in float32 `samples`: on its device, and without changing it."""

    def features(self, chunk: Chunk) -> Features:
        """On the CPU. Raises `BadItem` if the chunk is at fault."""
        batch = self.features_of_batch(torch.from_numpy(chunk.samples), [len(chunk.samples)], [chunk.context])
        return {name: frames.values.numpy() for name, frames in batch.items()}

    def for_training(self) -> "FrontEnd":
        """The same, but keeping frames that only the statistics leave out."""
        return self

    def to(self, device: torch.device) -> None:
        """Move weights and tables to where `features_of_batch` will run."""
        self.device = device

    def copy_on(self, device: torch.device) -> "FrontEnd":
        """This one stays on the CPU."""
        other = copy.deepcopy(self)
        other.to(device)
        return other

    def at_full_precision(self) -> "FrontEnd":
        """The same weights without any deliberate rounding, for comparing devices."""
        return self

    def without_weights(self) -> "FrontEnd":
        """Enough for `chunks`. A spawned worker would be sent the weights through /dev/shm."""
        return self

    @abstractmethod
    def width(self, output: str = UNNAMED) -> int:
        """D, the values in a frame of that output."""

    def describe(self) -> dict[str, Any]:
        """Everything that decides the pass's values, for stats.json."""
        return self.options.recorded()

    def probe(self) -> dict[str, list[float]] | None:
        """What the user's code gives on fixed signals, for `probe.same_values`. None if `describe` says it all."""
        return None


def packed(parts: list[torch.Tensor]) -> PackedFrames:
    """Of each chunk's features, [frames, D]."""
    filled = [part for part in parts if len(part)] or parts[:1]
    return PackedFrames(torch.cat(filled) if len(filled) > 1 else filled[0], [len(part) for part in parts])


def weights_digest(module: torch.nn.Module) -> str:
    checksum = 0
    for tensor in module.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            checksum = zlib.crc32(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
