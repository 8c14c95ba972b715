"""What front ends share that give a module one whole utterance at a time, so that nothing depends on the batch."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from featstats_pl.base.arrays import Float32
from featstats_pl.base.errors import BadItem, ConfigError, FeatstatsError
from featstats_pl.base.streams import joined
from featstats_pl.cluster.failure import first_line
from featstats_pl.config.frontend import WaveformOptions
from featstats_pl.frontends.base import Chunk, FrontEnd, weights_digest

# A module that raises on less audio than this is taken to say that it is too short for a frame.
SHORT_SECONDS = 0.25
ERRORS_OF_A_MODULE = (RuntimeError, ValueError, AssertionError, IndexError)
# Even on the CPU an error may be the machine's: memory runs out, or the module goes to a GPU of its own accord.
_OF_THE_MACHINE = re.compile("out of memory|allocate memory|CUDA|cuDNN|cuFFT")


def private_copy(module: torch.nn.Module, name: str) -> torch.nn.Module:
    """On the CPU. The caller's own keeps its mode, its gradients and its device."""
    # deepcopy refuses tensors that autograd made, such as the weight that weight_norm keeps.
    derived = (value for part in module.modules() for value in (*vars(part).values(), *part.buffers(recurse=False)))
    copies = {id(value): value.detach().clone() for value in derived if isinstance(value, Tensor) and not value.is_leaf}
    try:
        return copy.deepcopy(module, copies).cpu()
    except Exception as error:
        raise ConfigError(f"frontend: {name} cannot be copied ({error}). Give its class_path instead.") from None


class WholeUtterances(FrontEnd):
    def __init__(self, options: WaveformOptions, name: str, module: torch.nn.Module) -> None:
        self.options = options
        self.name = name
        self.module = module
        self._weights = weights_digest(module)

    def chunks(self, blocks: Iterable[Float32]) -> Iterator[Chunk]:
        whole = joined(blocks)
        if len(whole):
            yield Chunk(whole.reshape(-1))

    def waveform(self, samples: Tensor) -> Tensor:
        """A chunk's samples as [channels, samples]."""
        return samples.reshape(-1, self.options.channel_count).T.contiguous()

    def raise_unless_too_short(self, error: Exception, waveform: Tensor) -> None:
        """`error` is what the module raised on `waveform`."""
        if not waveform.is_cpu:
            raise error  # only the CPU judges an utterance
        seconds = waveform.shape[1] / self.options.sample_rate
        if _OF_THE_MACHINE.search(str(error)):
            raise FeatstatsError(
                f"{self.name} failed: {first_line(error)}. It takes each utterance whole, and this one has "
                f"{seconds:,.0f} s. If that is too long, list segments in a manifest, or set data.max_duration."
            ) from None
        if seconds >= SHORT_SECONDS:
            raise BadItem(f"{self.name} raised {type(error).__name__}: {error}") from None

    def to(self, device: torch.device) -> None:
        super().to(device)
        self.module.to(device)

    def copy_on(self, device: torch.device) -> FrontEnd:
        other = copy.copy(self)
        other.module = private_copy(self.module, self.name)
        other.to(device)
        return other

    def without_weights(self) -> FrontEnd:
        other = copy.copy(self)
        del other.module
        return other

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "weights": self._weights}
