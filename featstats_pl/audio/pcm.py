"""Uncompressed audio: WAV and NIST SPHERE. We read their headers ourselves, because libsndfile hides truncation."""

import re
import struct
from collections.abc import Iterator

import numpy as np

from featstats_pl.audio.ffmpeg import open_with_ffmpeg
from featstats_pl.audio.length_tolerance import allowed_error, holds_no_sound, is_placeholder
from featstats_pl.audio.shorten import open_shorten
from featstats_pl.audio.sndfile import open_with_sndfile, read_raw
from featstats_pl.audio.stream import Audio, block_rows
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob

WAV_MAGIC = (b"RIFF", b"RIFX", b"RF64", b"BW64")
# (format tag, bytes in a sample): libsndfile's name
_WAV_ENCODINGS = {
    (1, 1): "PCM_U8",
    (1, 2): "PCM_16",
    (1, 3): "PCM_24",
    (1, 4): "PCM_32",
    (3, 4): "FLOAT",
    (3, 8): "DOUBLE",
    (6, 1): "ALAW",
    (7, 1): "ULAW",
}
_SPHERE_ENCODINGS = {
    ("pcm", 1): "PCM_S8",
    ("pcm", 2): "PCM_16",
    ("pcm", 3): "PCM_24",
    ("pcm", 4): "PCM_32",
    ("ulaw", 1): "ULAW",
    ("mu-law", 1): "ULAW",
    ("alaw", 1): "ALAW",
}
_NATIVE = {("PCM_16", "LITTLE"): "<i2", ("FLOAT", "LITTLE"): "<f4"}
_MPEG = (0x50, 0x55)  # whose length libsndfile would guess
_EXTENSIBLE = 0xFFFE
_IMPLAUSIBLE_SIZE = 1 << 28
_ANOTHER_FILE = re.compile(rb"(?:RIFF|RIFX|RF64|BW64)....WAVE|NIST_1A\n", re.DOTALL)
_CHUNK_NAME = re.compile(rb"[A-Za-z_][ -~]{3}")


def _raw_audio(samples: Blob, rate: int, channels: int, width: int, encoding: str, endian: str) -> Audio:
    stride, rows = channels * width, block_rows(channels)
    length, dtype = len(samples) // stride, _NATIVE.get((encoding, endian))

    def blocks_from(first: int) -> Iterator[Array]:
        for start in range(first, length, rows):
            block = samples.part(start * stride, min(start + rows, length) * stride)
            if dtype:
                yield np.frombuffer(block.data, dtype).reshape(-1, channels)
            else:
                yield read_raw(block, channels, encoding, endian)
            samples.release()

    return Audio(rate, length, lambda: blocks_from(0), blocks_from)


def open_headerless(blob: Blob, sample_rate: int) -> Audio:
    """Bare 16-bit little-endian mono samples, as in `.pcm` and `.raw` files. A stray last byte is left out."""
    if not len(blob):
        raise BadItem("the file is empty")
    return _raw_audio(blob, sample_rate, 1, 2, "PCM_16", "LITTLE")


def _after_chunks(blob: Blob, position: int, order: str) -> int:
    """Where the chunks of metadata that start at `position` end."""
    while len(blob) - position >= 8:
        if blob.data[position] == 0 and _CHUNK_NAME.fullmatch(blob.read(position + 1, 4)):
            position += 1
        name, size = struct.unpack_from(f"{order}4sI", blob.data, position)
        if name.startswith((b"ID3", b"TAG", b"APET", b"LIST")):  # whose sizes are often wrong, or are none
            break
        if name in (*WAV_MAGIC, b"data") or not _CHUNK_NAME.fullmatch(name) or position + 8 + size > len(blob):
            return position
        position += 8 + size
    return len(blob)


def _sound_ends_at(blob: Blob, position: int, order: str = "<") -> bool:
    rest = blob.data[_after_chunks(blob, position, order) :]
    return holds_no_sound(rest) and not _ANOTHER_FILE.search(blob.data, position)


def _data_size(blob: Blob, start: int, declared: int, order: str, *, stride: int, byte_rate: int) -> int:
    present = len(blob) - start
    if declared == 0:
        return 0 if _after_chunks(blob, start, order) == len(blob) else present
    for size in range(declared, present + 1, 1 << 32):  # the field wraps at 4 GiB
        if _sound_ends_at(blob, start + size, order):
            return size
    # sox, between two pipes, scales the placeholder that it was given
    if is_placeholder(declared) or (blob.piped and declared > max(present, _IMPLAUSIBLE_SIZE)):
        return present
    close = abs(declared - present) <= allowed_error(declared, byte_rate, piped=blob.piped, per_sample=stride)
    if close and not _ANOTHER_FILE.search(blob.data, start + declared):
        return min(declared, present)
    if declared > present:
        raise BadItem(f"truncated: the WAV header gives {declared:,} bytes of sound, and {present:,} are there")
    raise BadItem(
        f"the WAV header gives {declared:,} bytes of sound, but {present - declared:,} more follow. "
        "It was left unfinished, or files were joined; write it again with `ffmpeg -ignore_length 1`"
    )


def open_wav(blob: Blob) -> Audio:
    order = ">" if blob.read(0, 4) == b"RIFX" else "<"
    position, long_size, layout = 12, None, None
    try:
        while True:
            name, size = struct.unpack_from(f"{order}4sI", blob.data, position)
            position += 8
            if name == b"data":
                break
            if name == b"ds64":
                (long_size,) = struct.unpack_from("<Q", blob.data, position + 8)
            elif name == b"fmt ":
                layout = list(struct.unpack_from(f"{order}HHIIHH", blob.data, position))
                if layout[0] == _EXTENSIBLE:
                    (layout[0],) = struct.unpack_from(f"{order}H", blob.data, position + 24)
            position += size
            position += size % 2 and blob.read(position, 1) == b"\0"  # some writers leave the pad byte out
    except struct.error:
        raise BadItem("truncated or damaged: the WAV header ends before the sound begins") from None
    if layout is None or not layout[1]:
        raise BadItem("damaged: the WAV header gives no sample format")
    tag, channels, rate, byte_rate, stride, bits = layout
    width, declared = (bits + 7) // 8, size if long_size is None else long_size
    size = _data_size(blob, position, declared, order, stride=max(1, channels * width), byte_rate=byte_rate)
    if (tag, width) not in _WAV_ENCODINGS:
        return (None if tag in _MPEG else open_with_sndfile(blob)) or open_with_ffmpeg(blob)
    if stride not in (width, channels * width):
        raise BadItem(f"damaged: the WAV header gives {channels} channels of {bits} bits in {stride} bytes")
    samples, endian = blob.part(position, position + size), "BIG" if order == ">" else "LITTLE"
    return _raw_audio(samples, rate, channels, width, _WAV_ENCODINGS[tag, width], endian)


def open_sphere(blob: Blob) -> Audio:
    try:
        header_size = int(blob.read(8, 8))
        header = blob.read(16, min(header_size, 1 << 20) - 16).decode("latin-1")
        fields = dict(re.findall(r"^(\w+) +-\w+ +(\S+)", header.partition("end_head")[0], re.MULTILINE))
        rate, channels = int(float(fields["sample_rate"])), int(fields.get("channel_count", 1))
        width, count = int(fields.get("sample_n_bytes", 1)), int(fields.get("sample_count", 0))
        if not 16 < header_size <= len(blob) or channels < 1 or count < 0 or "end_head" not in header:
            raise ValueError
    except (ValueError, KeyError, OverflowError):
        raise BadItem("truncated or damaged: the SPHERE header is incomplete") from None
    coding = fields.get("sample_coding", "pcm")
    if "embedded-shorten" in coding:
        return open_shorten(blob.part(header_size), rate, channels, count or None)
    encoding = _SPHERE_ENCODINGS.get((coding, width))
    if encoding is None:
        return open_with_ffmpeg(blob, length=count or None)
    endian = "BIG" if fields.get("sample_byte_format", "01").startswith(("10", "2", "3")) else "LITTLE"
    present = (len(blob) - header_size) // (channels * width)
    end = header_size + min(count or present, present) * channels * width
    if count - present > allowed_error(count, rate, piped=blob.piped) or not _sound_ends_at(blob, end):
        raise BadItem(
            f"truncated, damaged or joined: the SPHERE header gives {count:,} samples, and {present:,} are there"
        )
    return _raw_audio(blob.part(header_size, end), rate, channels, width, encoding, endian)
