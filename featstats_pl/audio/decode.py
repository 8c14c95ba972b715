"""Choosing a decoder by a file's first bytes, and holding every decoder to the header's length."""

import re
from collections.abc import Iterator
from dataclasses import replace

from featstats_pl.audio.extent import held_to_its_size, holds_a_second_file
from featstats_pl.audio.ffmpeg import open_with_ffmpeg
from featstats_pl.audio.flac import open_flac
from featstats_pl.audio.length_tolerance import allowed_error
from featstats_pl.audio.mp3 import open_mp3
from featstats_pl.audio.ogg import open_ogg
from featstats_pl.audio.pcm import WAV_MAGIC, open_sphere, open_wav
from featstats_pl.audio.sndfile import open_with_sndfile
from featstats_pl.audio.stream import Audio
from featstats_pl.base import limits
from featstats_pl.base.allocator import reuse_freed_memory
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob

_DECODERS = {
    b"fLaC": open_flac,
    **dict.fromkeys(WAV_MAGIC, open_wav),
    b"NIST": open_sphere,
    b"OggS": open_ogg,
}
_ZEROS_BEFORE_MP3 = re.compile(rb"\0+(?=\xff[\xe2\xe3\xf2\xf3\xfa\xfb])")
_SNDFILE_MAGIC = (b"FORM", b".snd", b"dns.", b"caff", b"riff")


def _after_tags(blob: Blob) -> Blob:
    while len(head := blob.read(0, 10)) == 10 and head.startswith(b"ID3"):
        size = sum((byte & 0x7F) << shift for byte, shift in zip(head[6:], (21, 14, 7, 0), strict=True))
        blob = blob.part(10 + size + (10 if head[5] & 0x10 else 0))
    padding = _ZEROS_BEFORE_MP3.match(blob.data)
    return blob.part(padding.end()) if padding else blob


def _open(blob: Blob) -> Audio:
    magic = blob.read(0, 4)
    if len(magic) < 4:
        raise BadItem("the file is empty, or cut off before its header ends")
    if magic in _DECODERS and blob.read(8, 4) != b"AVI ":
        return _DECODERS[magic](blob)
    if magic[0] == 0xFF and magic[1] & 0xE6 == 0xE2:
        return open_mp3(blob)
    if holds_a_second_file(blob):
        raise BadItem("files were joined: a second header follows the sound")
    blob = held_to_its_size(blob)
    return (open_with_sndfile(blob) if magic in _SNDFILE_MAGIC else None) or open_with_ffmpeg(blob)


def open_audio(blob: Blob) -> Audio:
    """Read the header. Raises `BadItem` here or while the blocks are read."""
    reuse_freed_memory()
    audio = _open(_after_tags(blob))
    if audio.sample_rate not in limits.SAMPLE_RATES:
        raise BadItem(f"damaged: the header gives a sample rate of {audio.sample_rate} Hz")
    longest = limits.DECODED_HOURS * 3600 * audio.sample_rate
    too_long = f"it is over {limits.DECODED_HOURS} hours long, or its header is damaged"
    if (audio.length or 0) > longest:
        raise BadItem(too_long)

    def checked(start: int | None = None) -> Iterator[Array]:
        count = start or 0
        for block in audio.blocks() if start is None or not audio.blocks_from else audio.blocks_from(start):
            count += len(block)
            if audio.length is not None and count > audio.length:
                raise BadItem(f"damaged, or files were joined: it goes on past the header's {audio.length:,} samples")
            if count > longest:
                raise BadItem(too_long)
            yield block
        declared = audio.length or 0
        if declared - count > allowed_error(declared, audio.sample_rate, piped=blob.piped):
            raise BadItem(f"truncated or damaged: the header gives {declared:,} samples, and {count:,} decode")

    return replace(audio, blocks=checked, blocks_from=audio.blocks_from and checked, fresh=True)
