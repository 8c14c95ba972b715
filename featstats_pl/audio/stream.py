"""What a decoder returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from featstats_pl.base.arrays import Array

BLOCK_SAMPLES = 1 << 18


@dataclass(slots=True)
class Audio:
    """Blocks are [samples, channels], as int16 or as float32 in [-1, 1]."""

    sample_rate: int
    length: int | None  # in samples, where the header gives it. The blocks may fall short by `slack.allowed_error`
    blocks: Callable[[], Iterator[Array]]
    blocks_from: Callable[[int], Iterator[Array]] | None = None  # where seeking is exact
    seeks_freely: bool = True  # if not, it is worth it only to get to the first segment
    fresh: bool = False  # nothing else holds the blocks, so they need no copy


def block_rows(channels: int) -> int:
    return max(1024, BLOCK_SAMPLES // channels)


@dataclass(slots=True)
class AudioFacts:
    """What reading found, at the file's own rate. Complete once the blocks have run out."""

    sample_rate: int = 0
    samples: int = 0
    clipped: int = 0  # samples at full scale
    mixed: bool = False
    channels: int = 0

    def __reduce__(self) -> tuple[type["AudioFacts"], tuple[int, int, int, bool, int]]:
        """As `Utterance` does, for speed."""
        return AudioFacts, (self.sample_rate, self.samples, self.clipped, self.mixed, self.channels)
