"""Finding a sample's frame in a FLAC file, by the numbers in the frames' headers. Seek tables are often missing."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from featstats_pl.io.blob import Blob
from featstats_pl.kernels.flac_frames import StreamInfo, decode_frames

_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_CLOSE_ENOUGH = 1 << 14  # samples, which cost about as much to decode as another look
_MOST_LOOKS = 12
_SPOT_CHECKS = (0.3, 0.45, 0.6, 0.95)  # shares of the file. Where files were joined, the numbers start again


class _Frame(NamedTuple):
    byte: int
    number: int  # of the frame, or of its first sample
    size: int  # samples


def _frames_at(blob: Blob, stream: StreamInfo, byte: int) -> Iterator[_Frame]:
    """Those that follow one another from there, with sound checksums."""
    data = np.frombuffer(blob.data.toreadonly(), np.uint8)
    place = np.array([byte, 0, 0])
    one_frame = np.empty((stream.longest_frame, stream.channels), np.float32)
    while decode_frames(data, place, stream, one_frame):
        yield _Frame(byte, int(place[1]), int(place[2]))
        byte = int(place[0])


def _next_frame(blob: Blob, stream: StreamInfo, byte: int) -> _Frame | None:
    """Compressed sound can look like a header, but not like two whole frames in a row."""
    for match in _SYNC.finditer(blob.data, byte):
        frames = list(islice(_frames_at(blob, stream, match.start()), 2))
        if len(frames) == 2:
            return frames[0]
    return None


def frame_before(blob: Blob, start: int, stream: StreamInfo, length: int, sample: int) -> tuple[int, int]:
    """(the byte, the first sample) of a frame at or soon before `sample`. `start` is the byte of the file's first.

    Wherever the numbers are in doubt, that first frame is the answer.
    """
    opening = list(islice(_frames_at(blob, stream, start), 2)) if sample > 8 * _CLOSE_ENOUGH else []
    if len(opening) < 2:
        return start, 0
    samples_in_a_number = opening[0].size if opening[1].number == opening[0].number + 1 else 1
    known = {start: 0, len(blob): length}

    def look(byte: float) -> None:
        if frame := _next_frame(blob, stream, int(byte)):
            known[frame.byte] = (frame.number - opening[0].number) * samples_in_a_number

    for share in _SPOT_CHECKS:
        look(start + share * (len(blob) - start))
    for _ in range(_MOST_LOOKS):
        points = sorted(known.items())
        if any(later[1] <= earlier[1] for earlier, later in pairwise(points)):
            return start, 0
        low = max(point for point in points[:-1] if point[1] <= sample)
        high = points[points.index(low) + 1]
        if sample - low[1] <= _CLOSE_ENOUGH + stream.longest_frame:
            break
        aim = sample - _CLOSE_ENOUGH // 2 - stream.longest_frame
        look(low[0] + (high[0] - low[0]) * (aim - low[1]) / (high[1] - low[1]))
        if len(known) == len(points):
            look((low[0] + high[0]) / 2)
    return low
