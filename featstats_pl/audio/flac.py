"""FLAC through dr_flac, which miniaudio ships. It drops a frame whose checksum fails, so damage shows in the count."""

from collections.abc import Iterator

import numpy as np
from miniaudio import ffi, lib

from featstats_pl.arrays import Array
from featstats_pl.audio.blob import Blob
from featstats_pl.audio.ffmpeg import open_with_ffmpeg
from featstats_pl.audio.stream import Audio, block_rows
from featstats_pl.errors import BadItem


def open_flac(blob: Blob) -> Audio:
    if len(blob) < 42:
        raise BadItem("truncated: the FLAC header is incomplete")
    info = int.from_bytes(blob.read(18, 8), "big")
    rate, channels, bits, length = info >> 44, (info >> 41 & 7) + 1, (info >> 36 & 31) + 1, info & (1 << 36) - 1
    if not length or bits > 24:  # without a count to compare, only FFmpeg reports damage
        return open_with_ffmpeg(blob, length=length or None)
    if bits <= 16:
        read, dtype, pointer = lib.ma_dr_flac_read_pcm_frames_s16, "i2", "short[]"
    else:
        read, dtype, pointer = lib.ma_dr_flac_read_pcm_frames_f32, "f4", "float[]"

    def blocks() -> Iterator[Array]:
        data = ffi.from_buffer(blob.data)
        decoder = lib.ma_dr_flac_open_memory(data, len(blob), ffi.NULL)
        if not decoder:
            raise BadItem("truncated or damaged: the FLAC header cannot be read")
        try:
            left = length
            while True:
                # Asking for one more than the header gives shows a file that goes on past it.
                block = np.empty((min(left + 1, block_rows(channels)), channels), dtype)
                count = read(decoder, len(block), ffi.from_buffer(pointer, block))
                left -= count
                if count:
                    yield block[:count]
                if count < len(block) or left < 0:
                    return
                blob.release()
        finally:
            lib.ma_dr_flac_close(decoder)

    return Audio(rate, length, blocks, careful_blocks=lambda: open_with_ffmpeg(blob).blocks())
