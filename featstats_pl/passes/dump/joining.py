"""Copying utterances from pieces into shards, and giving up each piece once its utterances are safe there."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.passes.dump.formats import DumpFormat, Shape, ShardEntry, ShardFile
from featstats_pl.passes.dump.pieces import HELD, NO_PIECE, Held, add_to_index, blocks_of, new_piece, remove_piece

_MOST_EXTRA_BYTES = 256 << 20  # on disk twice, beside a piece
_MOST_EXTRA_SHARE = 1 / 32
_FEWEST_EXTRA_BYTES = 64 << 10  # each step waits for the disk
_SPREAD = 4  # times as many lines as it holds
_ROWS_AT_A_TIME = 4096


class DumpLines(NamedTuple):
    """A job's entries for one output, in manifest order."""

    held: Array  # HELD [lines]
    sources: Int64  # [lines]: which of `pieces` has its frames, or NO_PIECE
    pieces: list[Path]


class Joiner:
    """For the shards that hold `spans` of the lines, which must then be written in order.

    Only the pieces in `folder` are given up.
    """

    def __init__(self, lines: DumpLines, spans: list[range], folder: Path) -> None:
        self._lines = lines
        self._folder = folder
        needed = np.concatenate([np.empty(0, np.int64), *(np.arange(span.start, span.stop) for span in spans)])
        needed = needed[lines.held["frames"][needed] > 0]
        share = _MOST_EXTRA_SHARE * lines.held["size"][needed].sum()
        self._step_bytes = np.clip(share, _FEWEST_EXTRA_BYTES, _MOST_EXTRA_BYTES)
        needed = needed[lines.sources[needed].argsort(kind="stable")]
        numbers, firsts = np.unique(lines.sources[needed], return_index=True)
        self._lines_of = dict(zip(numbers.tolist(), np.split(needed, firsts[1:]), strict=False))
        self._reversed: set[int] = set()
        for number, own in self._lines_of.items():
            if own[-1] - own[0] >= _SPREAD * len(own) and self._is_ours(number):
                self._reverse(number, own)

    def _is_ours(self, number: int) -> bool:
        return self._lines.pieces[number].parent == self._folder

    def _reverse(self, number: int, own: Int64) -> None:
        """A piece whose utterances lie all over the manifest is needed to the end. Reversed, it can be cut back."""
        held, old, new = self._lines.held, self._lines.pieces[number], new_piece(self._folder)
        with open(old, "rb") as source, open(new, "wb") as target:
            for line in own[::-1].tolist():
                one, start = Held(*held[line].item()), target.tell()
                target.writelines(block.tobytes() for block in blocks_of(source, one))
                held[line] = one._replace(stored_as=one.dtype, offset=start, size=target.tell() - start)
            target.flush()
            os.fsync(target.fileno())
        add_to_index(new, held[own])
        remove_piece(old)
        self._lines.pieces[number] = new
        self._reversed.add(number)

    def _give_up(self, done: range) -> None:
        for number in np.unique(self._lines.sources[done.start : done.stop]).tolist():
            if number not in self._lines_of or not self._is_ours(number):
                continue
            own, piece = self._lines_of[number], self._lines.pieces[number]
            if own[-1] < done.stop:
                remove_piece(piece)
            elif number in self._reversed:
                following = self._lines.held[own[own.searchsorted(done.stop)]]
                os.truncate(piece, following["offset"] + following["size"])

    def _entries(self, span: range, labels: Callable[[int], bytes]) -> Iterator[ShardEntry]:
        lines = self._lines
        for start in range(span.start, span.stop, _ROWS_AT_A_TIME):
            stop = min(start + _ROWS_AT_A_TIME, span.stop)
            rows = zip(
                lines.sources[start:stop].tolist(), range(start, stop), lines.held[start:stop].tolist(), strict=True
            )
            for number, run in groupby(rows, lambda row: row[0]):
                if number == NO_PIECE:
                    yield from (ShardEntry(Held(*held), (), b"") for *_, held in run)
                    continue
                with open(lines.pieces[number], "rb") as file:
                    for _, line, held in run:
                        yield ShardEntry(Held(*held), blocks_of(file, Held(*held)), labels(line))

    def write(self, span: range, form: DumpFormat, shape: Shape, labels: Callable[[int], bytes]) -> ShardFile:
        """The shard becomes a piece as it grows, and its lines say where they lie in it."""
        shard = ShardFile(new_piece(self._folder))
        placed: list[Held] = []
        saved_lines = span.start
        saved_bytes = 0

        def save() -> None:
            nonlocal saved_lines, saved_bytes
            done = range(saved_lines, saved_lines + len(placed))
            self._lines.held[done.start : done.stop] = np.array(placed, HELD)
            shard.file.flush()
            os.fsync(shard.file.fileno())
            add_to_index(shard.path, self._lines.held[done.start : done.stop])
            self._give_up(done)
            placed.clear()
            saved_lines, saved_bytes = done.stop, shard.size

        with shard.file, closing(form.write(shard, shape, self._entries(span, labels))) as writing:
            for held in writing:
                placed.append(held if held.frames else held._replace(size=0))
                if shard.size - saved_bytes >= self._step_bytes:
                    save()
            save()
        return shard
