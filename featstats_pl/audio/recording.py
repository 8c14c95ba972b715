"""Segments of one recording, from one decode."""

from collections import deque
from collections.abc import Iterator

from featstats_pl.audio.stream import BLOCK_SAMPLES, Audio
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.base.streams import reblocked

# Segment times are rounded, and some run a little past the end. Kaldi's extract-segments allows as much.
OVERSHOOT_SECONDS = 0.5


class Recording:
    """Ask for segments in the order of their starts. Only what a later one overlaps stays in memory."""

    def __init__(self, audio: Audio) -> None:
        self.audio = audio
        self._restart(0)

    def _restart(self, start: int) -> None:
        seek = self.audio.blocks_from if start or self.audio.seeks_freely else None
        self._blocks = seek(start) if seek else self.audio.blocks()
        self._held: deque[Array] = deque()
        self._held_from = self._decoded = start if seek else 0
        self._failure: BadItem | None = None

    def segment(self, start: int, stop: int | None, next_start: int | None) -> Audio:
        """Samples [start, stop), where None is the end. `next_start` is where the following segment starts."""
        length = self.audio.length
        if length is not None:
            self._check_inside(start, stop, length)
            length = max(0, (length if stop is None else min(stop, length)) - start)
        # Cut from the segment's own start, or its sums' last bits would depend on where decoding began.
        return Audio(
            self.audio.sample_rate,
            length,
            lambda: reblocked(self._segment_blocks(start, stop, next_start), BLOCK_SAMPLES),
        )

    def _check_inside(self, start: int, stop: int | None, length: int) -> None:
        rate, end = self.audio.sample_rate, start if stop is None else stop
        if end > length + OVERSHOOT_SECONDS * rate:
            raise BadItem(f"the segment reaches {end / rate:.2f} s, but its recording ends at {length / rate:.2f} s")

    def _segment_blocks(self, start: int, stop: int | None, next_start: int | None) -> Iterator[Array]:
        may_seek = self.audio.blocks_from and (self.audio.seeks_freely or not (self._decoded or self._failure))
        if start < self._held_from or (may_seek and start > self._decoded):
            self._restart(start)
        position, index = self._held_from, 0
        while stop is None or position < stop:
            if index == len(self._held) and not self._decode_block():
                self._check_inside(start, stop, self._decoded if self.audio.length is None else self.audio.length)
                return
            block = self._held[index]
            wanted = block[max(0, start - position) : None if stop is None else stop - position]
            position += len(block)
            if index == 0 and (next_start is None or position <= next_start):
                self._held.popleft()
                self._held_from = position
            else:
                index += 1
            if len(wanted):
                yield wanted
        if next_start is None and self._decoded == self.audio.length:
            self._decode_block()  # lets the decoder make its checks at the end

    def _decode_block(self) -> bool:
        if self._failure is not None:
            raise self._failure
        try:
            block = next(self._blocks, None)
        except BadItem as failure:
            self._failure = failure
            raise
        if block is not None:
            self._held.append(block)
            self._decoded += len(block)
        return block is not None
