"""MP3. FFmpeg decodes it to the end, header or not; a Xing or Info header lets us tell if the end came early."""

import re

from featstats_pl.audio.blob import Blob
from featstats_pl.audio.ffmpeg import open_with_ffmpeg
from featstats_pl.audio.stream import Audio

_HAS_FRAMES = 1
_MPEG_1_RATES = (44100, 48000, 32000)
_TRIMMED_SAMPLES = 2880  # the most that an encoder's delay and padding take from the counted frames


def open_mp3(blob: Blob) -> Audio:
    """`blob` starts at the first frame."""
    head = blob.read(0, 64)
    tag = re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})", head, re.DOTALL)
    version, rate_index = head[1] >> 3 & 3, head[2] >> 2 & 3
    if tag is None or not tag[1][0] & _HAS_FRAMES or version == 1 or rate_index == 3:
        return open_with_ffmpeg(blob)
    samples = int.from_bytes(tag[2], "big") * (1152 if version == 3 else 576)
    rate = _MPEG_1_RATES[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    return open_with_ffmpeg(blob, at_least_seconds=(samples - _TRIMMED_SAMPLES) / rate)
