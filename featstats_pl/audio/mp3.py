"""MP3, by FFmpeg's decoder. A Xing or Info header lets us tell if the end came early.

Taking frames one by one from FFmpeg's demuxer costs more than decoding them. So where a file is one unbroken run of
frames, as nearly all are, we count them here and hand them over in dozens. The samples are the same.
"""

import re
import struct
from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple

from featstats_pl.audio.ffmpeg import FRAMES_AT_ONCE, in_blocks, open_with_ffmpeg, samples_of, strict
from featstats_pl.audio.length_tolerance import holds_no_sound
from featstats_pl.audio.stream import Audio
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob

_MPEG_1 = 3
_RATES = {_MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MPEG_1_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MONO = 3
_HEADER = struct.Struct(">I")
_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_XING = re.compile(rb"(?:Xing|Info)\0\0\0(.)(.{4})", re.DOTALL)
_XING_FIELD_BYTES = (4, 4, 100, 4)  # each is there if its flag is set; the first is the count of frames
_DECODER_DELAY = 529
_TRIMMED_SAMPLES = 2880  # the most that an encoder's delay and padding take from the counted frames


class _Layout(NamedTuple):
    rate: int
    channels: int
    frame_samples: int
    frame_bytes: dict[int, int]  # by the first 26 bits of each header that such a stream can hold


@cache
def _layout(version: int, rate_index: int, mono: bool) -> _Layout:
    rate = _RATES[version][rate_index]
    samples, kilobits = (1152, _MPEG_1_KILOBITS) if version == _MPEG_1 else (576, _MPEG_2_KILOBITS)
    fixed, sizes = 0x7FF << 15 | version << 13 | 1 << 11 | rate_index << 4, {}
    modes = [_MONO] if mono else range(_MONO)
    for index, unchecked, padded, private, mode in product(range(14), (0, 1), (0, 1), (0, 1), modes):
        key = fixed | unchecked << 10 | index + 1 << 6 | padded << 3 | private << 2 | mode
        sizes[key] = samples * 125 * kilobits[index] // rate + padded
    return _Layout(rate, 1 if mono else 2, samples, sizes)


def _layout_at(blob: Blob, position: int) -> _Layout | None:
    header = int.from_bytes(blob.read(position, 4), "big")
    version, rate_index = header >> 19 & 3, header >> 10 & 3
    if header >> 21 != 0x7FF or version not in _RATES or rate_index == 3:
        return None
    return _layout(version, rate_index, header >> 6 & 3 == _MONO)


def _frames_from(blob: Blob, position: int, layout: _Layout, most: int) -> tuple[int, int]:
    """(How many whole frames follow one another, where they end)."""
    data, end, size_of, unpack = blob.data, len(blob), layout.frame_bytes.get, _HEADER.unpack_from
    for count in range(most):
        size = size_of(unpack(data, position)[0] >> 6) if position + 4 <= end else None
        if size is None or position + size > end:
            return count, position
        position += size
    return most, position


def _ends_at(blob: Blob, position: int) -> bool:
    """Whether neither part of a frame follows, nor more frames behind a tag or a gap."""
    if _layout_at(blob, position) or not holds_no_sound(blob.data[position:]):
        return False
    starts = (sync.start() for sync in _SYNC.finditer(blob.data, position))
    return not any((layout := _layout_at(blob, at)) and _frames_from(blob, at, layout, 2)[0] == 2 for at in starts)


def _gapless(blob: Blob, xing: re.Match[bytes], samples: int) -> range:
    """Which of the decoded samples were the encoder's input, where it says so."""
    at = xing.start() + 8 + sum(size for flag, size in enumerate(_XING_FIELD_BYTES) if xing[1][0] >> flag & 1)
    if blob.read(at, 4) not in (b"LAME", b"Lavf", b"Lavc"):
        return range(samples)
    delay, padding = divmod(int.from_bytes(blob.read(at + 21, 3), "big"), 1 << 12)
    return range(delay + _DECODER_DELAY, min(samples, samples - padding + _DECODER_DELAY))


def _decoded(blob: Blob, layout: _Layout, bounds: list[int], frames: int, kept: range) -> Iterator[Array]:
    import av

    decoder = strict(av.AudioCodecContext.create("mp3float", "r"))
    for done, (start, stop) in zip(range(0, frames, FRAMES_AT_ONCE), pairwise(bounds), strict=True):
        first = done * layout.frame_samples
        try:
            decoded = decoder.decode(av.Packet(blob.read(start, stop - start)))
        except av.FFmpegError:
            decoded = []
        if len(decoded) != min(FRAMES_AT_ONCE, frames - done):  # it passes over a frame that it cannot decode
            raise BadItem(f"damaged: a frame after {first / layout.rate:.2f} s does not decode")
        yield samples_of(decoded)[max(0, kept.start - first) : max(0, kept.stop - first)]


def _open_unbroken(blob: Blob, layout: _Layout, xing: re.Match[bytes] | None) -> Audio | None:
    """None unless the frames run to the end, and are as many as a Xing header says."""
    bounds, frames = [_frames_from(blob, 0, layout, 1)[1] if xing else 0], 0
    while (run := _frames_from(blob, bounds[-1], layout, FRAMES_AT_ONCE))[0]:
        frames += run[0]
        bounds.append(run[1])
        if len(bounds) % 256 == 0:
            blob.release()
    if frames < 2 or (xing and frames != int.from_bytes(xing[2], "big")) or not _ends_at(blob, bounds[-1]):
        return None
    samples = frames * layout.frame_samples
    kept = _gapless(blob, xing, samples) if xing else range(samples)
    return Audio(layout.rate, len(kept), lambda: in_blocks(_decoded(blob, layout, bounds, frames, kept), blob))


def open_mp3(blob: Blob) -> Audio:
    """`blob` starts at the first frame."""
    head, layout = blob.read(0, 64), _layout_at(blob, 0)
    xing = _XING.search(head)
    if layout is None or b"VBRI" in head or (xing and not xing[1][0] & 1):
        return open_with_ffmpeg(blob)
    declared = int.from_bytes(xing[2], "big") * layout.frame_samples - _TRIMMED_SAMPLES if xing else 0
    return _open_unbroken(blob, layout, xing) or open_with_ffmpeg(blob, at_least_seconds=declared / layout.rate)
