"""Where a pass runs: its ranks, its device, and the loop that steps through the data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from featstats_pl.ranks import Ranks
from featstats_pl.run.progress import Progress

Loop = Callable[[Iterable[Any], Callable[[Any], None]], None]  # (batches, step)


def plain_loop(batches: Iterable[Any], step: Callable[[Any], None]) -> None:
    """For where there is no Trainer of ours: inside the user's, or in their script."""
    for batch in batches:
        step(batch)


@dataclass
class Session:
    ranks: Ranks = field(default_factory=Ranks)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    ranks_on_node: int = 1
    first_on_node: bool = True
    loop: Loop = plain_loop
    progress: Progress = field(default_factory=Progress)
    trainer: Any = None  # for the user's data module, which may ask it for the world size


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """No gradients, autocast or TF32, whatever the training script around us has set."""
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
