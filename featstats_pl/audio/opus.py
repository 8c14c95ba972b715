"""Ogg Opus by libopus itself, where the timestamps count the packets from zero, as encoders write them.

Decoders differ on what other timestamps mean, but on these they all give the same samples.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from featstats_pl.audio.libopus import FULL_RATE, Libopus, find_libopus
from featstats_pl.audio.stream import Audio, block_rows
from featstats_pl.base.arrays import Array
from featstats_pl.base.streams import reblocked, with_last
from featstats_pl.io.blob import Blob

_PAGE = struct.Struct("<5xBqI8xB")
_HEADER = struct.Struct("<9xBH4xhB")
_CONTINUED = 1
_HEADER_PAGES = 2  # the format and the tags each end one
_RELEASED_BYTES = 4 << 20


class _Page(NamedTuple):
    """The packets that end on one page."""

    end: int  # its timestamp, in samples at the full rate
    lacing: Array
    data: Array


def _pages(link: Blob) -> Iterator[_Page]:
    """Of a link whose pages are known to be whole. A page that does not go on from the one before comes empty."""
    position, lacing, data = 0, bytearray(), bytearray()
    stream = _PAGE.unpack_from(link.data)[2]
    while position < len(link):
        flags, end, serial, segments = _PAGE.unpack_from(link.data, position)
        if serial != stream or bool(flags & _CONTINUED) != bool(lacing):
            yield _Page(end, np.zeros(0, np.uint8), np.zeros(0, np.uint8))
        sizes = link.read(position + _PAGE.size, segments)
        start = position + _PAGE.size + segments
        position = start + sum(sizes)
        lacing += sizes
        data += link.data[start:position]
        if finished := len(lacing.rstrip(b"\xff")):
            yield _Page(end, np.frombuffer(lacing, np.uint8), np.frombuffer(data, np.uint8))
            lacing = lacing[finished:]
            data = data[len(data) - 255 * len(lacing) :]
        if position % _RELEASED_BYTES < position - start:
            link.release()


def _end_if_regular(link: Blob, library: Libopus) -> int | None:
    """The last timestamp, if each is the sum of the packets so far. The last may be less, to trim its page."""
    reached, pages = 0, _pages(link)
    if any(np.count_nonzero(page.lacing < 255) != 1 for page in islice(pages, _HEADER_PAGES)):
        return None
    for page, last in with_last(pages):
        most = reached + library.samples_in(page.lacing, page.data)
        if not reached < page.end <= most or (page.end < most and not last):
            return None
        reached = page.end
    return reached


def with_libopus(link: Blob, audio: Audio) -> Audio | None:
    """The same samples as `audio`, which libsndfile has opened and whose header it has checked, but sooner."""
    header = next(_pages(link)).data.tobytes()
    if not header.startswith(b"OpusHead") or not (library := find_libopus()):
        return None
    channels, pre_skip, gain, family = _HEADER.unpack_from(header)
    streams, coupled, *mapping = header[_HEADER.size :] if family else (1, channels - 1, *range(channels))
    end, step = _end_if_regular(link, library), FULL_RATE // audio.sample_rate
    if end is None or (end - pre_skip) // step != audio.length:
        return None
    kept = range(pre_skip // step, pre_skip // step + audio.length)

    def pieces() -> Iterator[Array]:
        first = 0
        with library.decoder(audio.sample_rate, streams, coupled, bytes(mapping), gain) as decode:
            for page in islice(_pages(link), _HEADER_PAGES, None):
                samples = decode(page.lacing, page.data)
                yield samples[max(0, kept.start - first) : max(0, kept.stop - first)]
                first += len(samples)

    return replace(audio, blocks=lambda: reblocked(pieces(), block_rows(channels)))
