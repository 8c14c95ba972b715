"""Resampling in blocks, with the result that each library gives for the whole signal."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import soxr

from featstats_pl.arrays import Float32
from featstats_pl.errors import BadItem
from featstats_pl.imports import torchaudio
from featstats_pl.streams import with_last

_LARGEST_SINC_KERNEL = 20_000_000


def _with_soxr(blocks: Iterable[Float32], rate: int, new_rate: int) -> Iterator[Float32]:
    stream = soxr.ResampleStream(rate, new_rate, 1, dtype="float32", quality="HQ")
    taken = given = 0
    for block, last in with_last(blocks):
        resampled = stream.resample_chunk(block, last=last)
        taken, given = taken + len(block), given + len(resampled)
        if last:  # librosa pads to this length
            resampled = np.pad(resampled, (0, max(0, math.ceil(taken * (new_rate / rate)) - given)))
        yield resampled


@lru_cache(maxsize=8)
def _sinc_resampler(rate: int, new_rate: int) -> Any:
    return torchaudio().transforms.Resample(rate, new_rate)


def _with_torchaudio(blocks: Iterable[Float32], rate: int, new_rate: int) -> Iterator[Float32]:
    import torch  # so that listing and decoding do without it

    # The filter repeats every `period` input samples, so a stretch that starts on a multiple gives the same values.
    period, new_period = (value // math.gcd(rate, new_rate) for value in (rate, new_rate))
    if period * new_period > _LARGEST_SINC_KERNEL:
        raise BadItem(f"torchaudio's filter from {rate} to {new_rate} Hz would not fit; set frontend.resampler: soxr")
    resampler = _sinc_resampler(rate, new_rate)
    context = -(-resampler.width // period) + 1  # in periods, as is `done`
    held, done = np.empty(0, np.float32), 0
    for block, last in with_last(blocks):
        held = np.concatenate([held, block])
        ready = len(held) // period - context
        if len(held) and (last or ready > max(done, context)):
            yield resampler(torch.from_numpy(held)).numpy()[done * new_period : None if last else ready * new_period]
            held, done = held[(ready - context) * period :], context


RESAMPLERS: dict[str, Callable[[Iterable[Float32], int, int], Iterator[Float32]]] = {
    "soxr": _with_soxr,
    "torchaudio": _with_torchaudio,
}
