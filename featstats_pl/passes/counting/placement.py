"""Where a rank runs the front end. A GPU gets it only after giving the CPU's features on a probe.

The reader's own front end never leaves the CPU, and a GPU gets a copy. So workers hold nothing of CUDA's, and the
CPU can always judge an item on which the GPU has failed.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from featstats_pl.base.arrays import Array
from featstats_pl.cluster.failure import first_line
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.frontends import probe
from featstats_pl.frontends.base import Chunk, FeatureBatch, FrontEnd

log = logging.getLogger(__name__)

_FLATTEST_BIN = 0.01  # of the size of all values: a bin that varies less may hold little but rounding
_FLIPPED_TOKENS = 0.02  # the share that rounding may tip into a neighbouring code


@contextmanager
def rank_device(asked: torch.device) -> Iterator[torch.device]:
    """The rank's device. A GPU is made the current one, or page-locking memory would open GPU 0."""
    if asked.type != "cuda":
        yield torch.device("cpu")  # MPS has no float64
        return
    with torch.cuda.device(asked):
        yield torch.device("cuda", torch.cuda.current_device())


def place_frontend(frontend: FrontEnd | None, wish: str, device: torch.device, ranks: Ranks) -> FrontEnd | None:
    """The front end that the rank runs, on its `.device`, or None if the workers run it. Every rank must call this.

    `wish` is `data.frontend_on`.
    """
    if frontend is None or wish == "workers":
        return None
    on_gpu = None
    doubt = None
    if device.type == "cuda":
        expected = _probe_on_cpu(frontend.at_full_precision())
        try:
            on_gpu = frontend.copy_on(device)
            doubt = _difference(on_gpu.at_full_precision(), expected)
        except Exception as error:
            doubt = f"it raised {type(error).__name__}: {first_line(error)}"
    doubts = [f"On rank {rank}'s GPU, {said}" for rank, said in enumerate(ranks.all_gather(doubt)) if said]
    if not doubts:
        return on_gpu or (frontend if wish == "device" or frontend.large else None)
    if ranks.is_first:
        where = "on the CPU" if frontend.large else "in the workers"
        log.warning("The front end runs %s, which is slower, since it failed a trial. %s.", where, doubts[0])
    return frontend if frontend.large else None


def _features(frontend: FrontEnd, chunks: list[Chunk]) -> FeatureBatch:
    samples = torch.from_numpy(np.concatenate([chunk.samples for chunk in chunks])).to(frontend.device)
    sizes = [len(chunk.samples) for chunk in chunks]
    return frontend.features_of_batch(samples, sizes, [chunk.context for chunk in chunks])


def _probe_on_cpu(frontend: FrontEnd) -> list[tuple[Chunk, FeatureBatch]]:
    found = []
    for signal in probe.signals(frontend.options.sample_rate, frontend.options.channel_count):
        for chunk in frontend.chunks([signal]):
            with suppress(Exception):  # a user's module need not cope with all our signals
                found.append((chunk, _features(frontend, [chunk])))
    return found


def _difference(on_gpu: FrontEnd, expected: list[tuple[Chunk, FeatureBatch]]) -> str | None:
    """In words, if it is more than rounding. The GPU takes the chunks in one batch, as it will in the pass."""
    if not expected:
        return "it cannot be tried, as it takes none of our signals"
    for name, found in _features(on_gpu, [chunk for chunk, _ in expected]).items():
        parts = [features[name] for _, features in expected]
        lengths = [part.lengths[0] for part in parts]
        if found.lengths != lengths:
            return f"it gave {found.lengths} frames where the CPU gave {lengths}"
        if not sum(lengths):
            continue
        right = np.concatenate([part.values.numpy() for part in parts if part.lengths[0]])
        values = found.values.cpu().numpy()
        if right.dtype.kind != "f":
            flipped = _flipped_codes(values, right) if on_gpu.codebook_sizes else np.mean(values != right)
            if flipped > _FLIPPED_TOKENS:
                return f"{flipped:.0%} of its values differ from the CPU's"
        elif (error := _error_in_deviations(values, right)) > on_gpu.rounding:
            return f"its features differ from the CPU's by {error:.2g} deviations"
    return None


def _flipped_codes(codes: Array, right: Array) -> float:
    """Of [frames, codebooks]. Each codebook takes what those before it left, so only a frame's first flip is one."""
    wrong = codes != right
    comparable = wrong.cumsum(axis=1) == wrong
    return float(wrong[comparable].mean())


def _error_in_deviations(values: Array, right: Array) -> float:
    """The mean error in the worst bin of [frames, D]."""
    finite = np.isfinite(right)
    if not np.array_equal(np.isfinite(values), finite):
        return np.inf
    values = np.where(finite, values, 0).astype(np.float64)
    right = np.where(finite, right, 0).astype(np.float64)
    size = np.sqrt(np.square(right).mean()) or 1.0
    deviations = np.maximum(right.std(axis=0), _FLATTEST_BIN * size)
    return float((abs(values - right).mean(axis=0) / deviations).max())
