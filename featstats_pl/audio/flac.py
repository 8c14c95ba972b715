"""FLAC files. We decode them ourselves, because decoding is most of a pass; docs/performance.md has the figures."""

import re
from collections.abc import Iterator

import numpy as np

from featstats_pl.audio.flac_seeking import frame_before
from featstats_pl.audio.length_tolerance import STRAY_BYTES, is_tag_or_padding
from featstats_pl.audio.stream import Audio, block_rows
from featstats_pl.base.arrays import Array, Float32
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob
from featstats_pl.kernels.flac_frames import StreamInfo, decode_frames
from featstats_pl.kernels.jit import compiled

_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")  # the magic, and the header of the STREAMINFO block
_FRAME = re.compile(rb"\xff[\xf8\xf9]")
_LAST_BLOCK = 0x80
_ROWS_AFTER_A_SEEK = 1 << 16  # fewer than usual, since only one segment may be wanted
_LENGTH_MASK = (1 << 36) - 1


def _first_frame(blob: Blob) -> int:
    position, last = 4, False
    while not last and len(header := blob.read(position, 4)) == 4:
        position, last = position + 4 + int.from_bytes(header[1:], "big"), header[0] >= _LAST_BLOCK
    if not last or position > len(blob) or not _START.match(blob.data):
        raise BadItem("truncated or damaged: the FLAC header is incomplete")
    return position


def _stream_info(blob: Blob) -> tuple[StreamInfo, int | None]:
    """With the length in samples, where it is known."""
    fields, longest_frame = int.from_bytes(blob.read(18, 8), "big"), int.from_bytes(blob.read(10, 2), "big")
    stream = StreamInfo(fields >> 44, (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1, longest_frame or 0xFFFF)
    return stream, fields & _LENGTH_MASK or None


@compiled
def _is_in_range(samples: Float32) -> bool:
    """One damaged frame in 65,536 passes its checksum; its predictor then mostly runs away."""
    in_range = True
    for at in range(len(samples)):
        in_range &= abs(samples[at]) <= np.float32(1)
    return in_range


def _is_clean_end(rest: memoryview, rows: int) -> bool:
    """Whether what follows the last whole frame is no sign that some were lost."""
    if is_tag_or_padding(rest):
        return True
    # On a pipe, libsndfile appends what it meant to put in the header: the MD5, the length and two frame sizes.
    if len(rest) == 16 + 5 + 6:
        return int.from_bytes(rest[16:21], "big") & _LENGTH_MASK == rows
    return len(rest) <= STRAY_BYTES and not _FRAME.search(rest)


def _format_of(frame: memoryview) -> tuple[int, int, int]:
    """The codes for its rate, channels and depth. Layouts from 8 on are all stereo."""
    layout = frame[3] >> 4
    return frame[2] & 15, layout if layout < 8 else 1, frame[3] >> 1 & 7


def open_flac(blob: Blob) -> Audio:
    start, (stream, length) = _first_frame(blob), _stream_info(blob)

    def blocks(byte: int = start, rows: int = 0, wanted: int = block_rows(stream.channels)) -> Iterator[Array]:
        """From the frame at `byte`, which `rows` samples precede."""
        data = np.frombuffer(blob.data.toreadonly(), np.uint8)
        place = np.array([byte, 0, 0])
        count = wanted
        while count >= wanted:
            block = np.empty((wanted + stream.longest_frame - 1, stream.channels), np.float32)
            if count := decode_frames(data, place, stream, block):
                if not _is_in_range(block[:count].ravel()):
                    raise BadItem("damaged: it decodes to samples beyond full scale")
                yield block[:count]
            rows += count
            blob.release()
        rest = blob.data[place[0] :]
        if _START.search(rest):
            raise BadItem("files were joined: a second FLAC header follows the sound")
        if rows == length and _FRAME.match(rest):  # as `ffmpeg -c copy` joins them
            raise BadItem(f"files were joined: frames go on past the header's {rows:,} samples; encode it again")
        if _FRAME.match(rest) and len(rest) > 3 and _format_of(rest) != _format_of(blob.data[start:]):
            raise BadItem(
                f"its rate, channels or bit depth change after {rows / stream.rate:.2f} s, as when files were joined; "
                "encode it again"
            )
        if rows != length and not _is_clean_end(rest, rows):
            raise BadItem(f"truncated or damaged: no whole frame follows after {rows / stream.rate:.2f} s")

    def blocks_from(first: int) -> Iterator[Array]:
        assert length is not None
        byte, rows = frame_before(blob, start, stream, length, first)
        for block in blocks(byte, rows, _ROWS_AFTER_A_SEEK):
            if rows + len(block) > first:
                yield block[max(0, first - rows) :]
            rows += len(block)

    return Audio(stream.rate, length, blocks, blocks_from if length else None, seeks_freely=False)
