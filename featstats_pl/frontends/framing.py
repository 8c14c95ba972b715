"""Padding an utterance and cutting it into chunks of whole frames, a block at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from featstats_pl.arrays import Float32
from featstats_pl.frontends.options import LogMelOptions
from featstats_pl.streams import with_last


@dataclass(frozen=True)
class Framing:
    """All sizes in samples."""

    length: int
    hop: int
    zeros: int
    left: int
    right: int
    repeat_edge: bool
    drop_last: bool

    @classmethod
    def of(cls, options: LogMelOptions) -> "Framing":
        window, n_fft, hop = options.win_length, options.n_fft, options.hop_length
        # torch.stft and librosa put a short window in the middle of a frame of n_fft samples.
        length, left, right = {
            "none": (window, 0, 0),
            "center": (n_fft, n_fft // 2, n_fft // 2),
            "overlap": (n_fft, (n_fft - hop) // 2, (n_fft - hop) // 2),
            "mirror": (window, (window - hop) // 2, window - hop - (window - hop) // 2 + hop // 2),
        }[options.edges]
        return cls(length, hop, options.pad_start, left, right, options.edges == "mirror", options.drop_last_frame)

    def frames_in(self, chunk_size: int) -> int:
        return (chunk_size - 1 - self.length) // self.hop + 1

    def cut(self, blocks: Iterable[Float32]) -> Iterator[Float32]:
        """Chunks that overlap so that their frames follow on. Each starts one sample early, for pre-emphasis."""
        held, started = np.zeros(self.zeros, np.float32), False
        reserve = self.length + self.hop + self.right  # what the padding at the end may still need
        for block, last in with_last(blocks):
            parts = [held, block]
            size = len(held) + len(block)
            if not last and size < 2 * reserve + self.length:
                held = np.concatenate(parts)
                continue
            if not started and size <= (0 if self.repeat_edge else self.left):
                return
            if last and self.right:
                tail = np.concatenate([part[-self.right - 1 :] for part in parts])
                parts.append(self._reflection(tail[::-1], self.right))
            if not started:
                head = np.concatenate([part[: self.left + 1] for part in (held, block)])
                padding = self._reflection(head, self.left)[::-1]
                parts = [(padding if self.left else head)[:1], padding, *parts]
                started = True
            samples = np.concatenate(parts)
            frames = self.frames_in(len(samples)) - self.drop_last if last else self.frames_in(len(samples) - reserve)
            if frames > 0:
                yield samples[: 1 + (frames - 1) * self.hop + self.length]
            held = samples[max(frames, 0) * self.hop :]

    def _reflection(self, from_edge: Float32, size: int) -> Float32:
        """`size` samples of padding. They and `from_edge` both run away from the edge."""
        if not self.repeat_edge:
            return from_edge[1 : size + 1]
        if len(from_edge) >= size:
            return from_edge[:size]
        return np.resize(np.concatenate([from_edge, from_edge[::-1]]), size)
