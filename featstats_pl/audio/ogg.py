"""Ogg Vorbis, Opus and FLAC. Decoders pass over lost pages and stop after the first of chained streams."""

import re
import struct
import zlib
from collections.abc import Iterator

from featstats_pl.audio.ffmpeg import open_with_ffmpeg
from featstats_pl.audio.length_tolerance import holds_no_sound
from featstats_pl.audio.opus import with_libopus
from featstats_pl.audio.sndfile import open_with_sndfile
from featstats_pl.audio.stream import Audio
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob

_PAGE = struct.Struct("<4sxB8xIIIB")
_PAGE_START = re.compile(rb"OggS")
_MONO_OR_STEREO_OPUS = re.compile(rb"OpusHead\x01[\x01\x02]")
_FIRST, _LAST = 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with every bit order reversed, and without its inversions."""
    reflected = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{reflected:032b}"[::-1], 2)


def _links(blob: Blob) -> Iterator[Blob]:
    """The chained streams, each checked to be whole."""
    start = position = 0
    next_page: dict[int, int] = {}
    while position < len(blob):
        if not next_page and holds_no_sound(rest := blob.data[position:]) and not _PAGE_START.search(rest):
            return
        if len(blob) - position < _PAGE.size:
            raise BadItem("truncated: the Ogg stream ends inside a page")
        magic, flags, serial, number, checksum, segments = _PAGE.unpack_from(blob.data, position)
        page = blob.read(position, _PAGE.size + segments + sum(blob.read(position + _PAGE.size, segments)))
        if magic != b"OggS" or _checksum(page) != checksum or not (flags & _FIRST or next_page.get(serial) == number):
            raise BadItem(f"truncated or damaged: the Ogg page at byte {position:,} is broken or out of order")
        position += len(page)
        next_page[serial] = number + 1
        if number % 1024 == 0:
            blob.release()
        if flags & _LAST:
            del next_page[serial]
            if not next_page:
                yield blob.part(start, position)
                start = position
    if next_page:
        raise BadItem("truncated: the Ogg stream has no last page")


def _open_link(link: Blob) -> Audio:
    audio = open_with_sndfile(link)
    if audio and (faster := with_libopus(link, audio)):
        return faster
    if audio and audio.sample_rate == 48000 and _MONO_OR_STEREO_OPUS.match(link.data, _PAGE.size + 1):
        # FFmpeg also takes timestamps that waver, as those from WebM do. Only libsndfile decodes at a lower rate.
        return open_with_ffmpeg(link, length=audio.length, decoder="libopus")
    return audio or open_with_ffmpeg(link)


def open_ogg(blob: Blob) -> Audio:
    links = [_open_link(link) for link in _links(blob)]
    if len({link.sample_rate for link in links}) > 1:
        raise BadItem("its chained Ogg streams have different sample rates; split the file")

    def blocks() -> Iterator[Array]:
        for link in links:
            yield from link.blocks()

    lengths = [link.length for link in links if link.length is not None]
    return Audio(links[0].sample_rate, sum(lengths) if len(lengths) == len(links) else None, blocks)
