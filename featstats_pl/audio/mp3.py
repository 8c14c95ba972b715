"""MP3. FFmpeg decodes it to the end, header or not; a Xing or Info header lets us tell if the end came early."""

import re

from featstats_pl.audio.blob import Blob
from featstats_pl.audio.ffmpeg import open_with_ffmpeg
from featstats_pl.audio.stream import Audio
from featstats_pl.errors import BadItem

_HAS_FRAMES, _HAS_BYTES = 1, 2
_MPEG_1_RATES = (44100, 48000, 32000)


def open_mp3(blob: Blob) -> Audio:
    """`blob` starts at the first frame."""
    head = blob.read(0, 64)
    tag = re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", head, re.DOTALL)
    version, rate_index = head[1] >> 3 & 3, head[2] >> 2 & 3
    if tag is None or not tag[1][0] & _HAS_FRAMES or version == 1 or rate_index == 3:
        return open_with_ffmpeg(blob)
    frames, size = int.from_bytes(tag[2], "big"), int.from_bytes(tag[3], "big")
    rate = _MPEG_1_RATES[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    frame_seconds = (1152 if version == 3 else 576) / rate
    # Some writers count their tags in the size, so a shortfall in bytes alone proves nothing.
    short_of_bytes = bool(tag[1][0] & _HAS_BYTES) and size > len(blob)
    if frames and len(blob) < 128:
        raise BadItem("truncated: the MP3 ends inside its header")
    # The encoder's delay and padding are trimmed from the counted frames: about two frames, and under four.
    spare_frames = 2 if short_of_bytes else 4
    return open_with_ffmpeg(blob, at_least_seconds=(frames - spare_frames) * frame_seconds)
