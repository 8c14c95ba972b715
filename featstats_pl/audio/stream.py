"""What a decoder returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from featstats_pl.arrays import Array

BLOCK_SAMPLES = 1 << 18
# A writer that cannot go back to its header leaves one of these in place of the size.
UNKNOWN_SIZES = frozenset({0, 0x7FFF0000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFE, 0xFFFFFFFF})


@dataclass(slots=True)
class Audio:
    """Blocks are [samples, channels], as int16 or as float32 in [-1, 1]."""

    sample_rate: int
    length: int | None  # in samples, where the header gives it exactly
    blocks: Callable[[], Iterator[Array]]
    blocks_from: Callable[[int], Iterator[Array]] | None = None  # where seeking is exact and free
    # Set where damage shows only at the end of `blocks`: a slower decoder, which stops at it.
    careful_blocks: Callable[[], Iterator[Array]] | None = None


def block_rows(channels: int) -> int:
    return max(1024, BLOCK_SAMPLES // channels)
