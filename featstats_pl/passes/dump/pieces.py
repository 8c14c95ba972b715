"""A piece is a file that holds some of a dump's utterances, with an index that appears once they are on disk.

Tasks write pieces, and a shard is one too, whether finished or half written. So whatever has been computed can be found
in some piece at any moment. Frames are found by their digest, so those that are computed again are not stored again.
"""

import json
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.io.framed_log import frame, read_frame
from featstats_pl.io.staging import writing_to
from featstats_pl.output.result import FORMAT_VERSION
from featstats_pl.stats.tally import check_widths
from featstats_pl.stats.utterance import Utterance

DATA, INDEX = ".rows", ".index"
KNOWN = "known"  # a file beside the pieces: the sorted digests of the frames that need no storing
NO_PIECE = -1
TEXT = b"txt"  # in place of a type: decimal numbers, with spaces between
ALL_POSITIONS = -1  # of a task that was lost, and so gives no frame
PIECE_BYTES = 64 << 20  # a task starts another piece after this many, so that each can go once it is in a shard
_BLOCK_BYTES = 8 << 20


class Held(NamedTuple):
    """One utterance in a piece. One that was skipped or filtered is there too, without frames."""

    task: int  # its `task_tag`
    position: int
    frames: int
    width: int
    dtype: bytes  # as NumPy spells it
    values: bytes  # their digest
    seconds: float
    stored_as: bytes  # a shard may have a wider type
    offset: int
    size: int  # 0 if its frames are in another piece


_DIGEST = "S16"
_TYPES = "<u8", "<i8", "<i8", "<i4", "S3", _DIGEST, "<f8", "S3", "<i8", "<i8"
HELD = np.dtype(list(zip(Held._fields, _TYPES, strict=True)))
WHERE = ("stored_as", "offset", "size")


def task_tag(key: str, content: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{key} {content}".encode())


def new_piece(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{uuid.uuid4().hex}{DATA}"


def index_record(held: Array, **notes: Any) -> bytes:
    """An index is one or more of these."""
    return frame(json.dumps({"format_version": FORMAT_VERSION, **notes}).encode(), zlib.compress(held.tobytes(), 1))


def add_to_index(piece: Path, held: Array) -> None:
    with open(piece.with_suffix(INDEX), "ab") as file:
        file.write(index_record(held))
        file.flush()
        os.fsync(file.fileno())


def read_index(path: Path) -> tuple[Array, dict[str, Any]]:
    """(HELD [utterances], its notes), up to the first record that is cut off or damaged."""
    parts, notes = [np.empty(0, HELD)], dict[str, Any]()
    with suppress(OSError, ValueError, zlib.error), open(path, "rb") as file:
        while found := read_frame(file):
            head = json.loads(found[0])
            if head.get("format_version") == FORMAT_VERSION:
                parts.append(np.frombuffer(zlib.decompress(found[1]), HELD))
                notes = head
    return np.concatenate(parts), notes


def remove_piece(piece: Path) -> None:
    piece.with_suffix(INDEX).unlink(missing_ok=True)
    piece.unlink(missing_ok=True)


def blocks_of(file: IO[bytes], held: Held) -> Iterator[Array]:
    """Its frames, each block [frames, D] in its own type."""
    file.seek(held.offset)
    if held.stored_as == TEXT:
        yield np.array(file.read(held.size).split()).astype(held.dtype.decode()).reshape(-1, 1)
        return
    frame_bytes = held.size // held.frames
    step = max(1, _BLOCK_BYTES // frame_bytes) * frame_bytes
    for done in range(0, held.size, step):
        data = file.read(wanted := min(step, held.size - done))
        if len(data) < wanted:
            raise FeatstatsError(f"{file.name} was cut off during the run. Run it again.")
        block = np.frombuffer(data, held.stored_as.decode()).reshape(-1, held.width)
        yield block.astype(held.dtype.decode(), copy=False)


class PieceWriter:
    """For one output of one task."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[Path, list[Held]] = {}
        self._first: tuple[int, str] | None = None  # the width and place of an utterance
        self._known: Array = np.empty(0, _DIGEST)
        with suppress(OSError, ValueError):  # it is absent or empty
            self._known = np.memmap(folder / KNOWN, _DIGEST, "r")
        self._start_piece()
        self._start_utterance()

    def _start_piece(self) -> None:
        with writing_to(self._folder):
            self._piece = new_piece(self._folder)
            self._file = open(self._piece, "wb")  # noqa: SIM115
        self._held[self._piece] = []
        self._kept_bytes = 0

    def _end_piece(self) -> None:
        with writing_to(self._folder), self._file:
            self._file.truncate(self._kept_bytes)
            os.fsync(self._file.fileno())

    def _start_utterance(self) -> None:
        self._frames = self._width = 0
        self._dtype = b""
        self._hasher = xxhash.xxh3_128()

    def write(self, frames: Array) -> None:
        """[frames, D], in the same type for all of an utterance."""
        data = frames.tobytes()
        with writing_to(self._folder):
            self._file.write(data)
        self._hasher.update(data)
        self._frames += len(frames)
        self._width = frames.shape[1]
        self._dtype = frames.dtype.str.encode()

    def _described(self, utterance: Utterance) -> Held:
        self._first = self._first or (self._width, utterance.place)
        check_widths(self._first, (self._width, utterance.place))
        self._hasher.update(b"%b %d" % (self._dtype, self._width))
        values = self._frames, self._width, self._dtype, self._hasher.digest(), utterance.seconds
        return Held(0, utterance.position, *values, stored_as=b"", offset=0, size=0)

    def end_utterance(self, utterance: Utterance, *, keep: bool) -> None:
        held = self._described(utterance) if keep and self._frames else without_frames(utterance.position)
        with writing_to(self._folder):
            if held.frames and self._known.searchsorted(held.values) == self._known.searchsorted(held.values, "right"):
                size = self._file.tell() - self._kept_bytes
                held = held._replace(stored_as=held.dtype, offset=self._kept_bytes, size=size)
            else:
                self._file.seek(self._kept_bytes)
        self._held[self._piece].append(held)
        self._kept_bytes += held.size
        self._start_utterance()
        if self._kept_bytes >= PIECE_BYTES:
            self._end_piece()
            self._start_piece()

    def finish(self, key: str, content: str, *, keep: bool) -> None:
        """`content` is the digest of the task."""
        if not keep:
            self._held = {self._piece: [without_frames(ALL_POSITIONS)]}
            self._kept_bytes = 0
        self._end_piece()
        with writing_to(self._folder):
            for piece, utterances in self._held.items():
                held = np.array(utterances, HELD)
                held["task"] = task_tag(key, content)
                piece.with_suffix(INDEX).write_bytes(index_record(held))


def without_frames(position: int) -> Held:
    return Held(0, position, 0, 0, b"", b"", 0.0, b"", 0, 0)
