"""Formats that libsndfile reads well."""

import re
from collections.abc import Iterator

import soundfile

from featstats_pl.audio.length_tolerance import allowed_error, is_placeholder
from featstats_pl.audio.stream import Audio, block_rows
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob

# libsndfile shortens a truncated file's length to fit, and only says so in its log.
_SHORTENED = re.compile(r"^\s*(?:SSND|data|Data Size|riff)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_MALFORMED = 3
_SOX_UNKNOWN_AIFF = range(0x7F000000 - 64, 0x7F000000 + 64)


def open_with_sndfile(blob: Blob) -> Audio | None:
    """None if libsndfile does not know the format."""
    try:
        with soundfile.SoundFile(blob.file()) as file:
            rate, length, rows, log = file.samplerate, file.frames, block_rows(file.channels), file.extra_info
    except soundfile.LibsndfileError as error:
        if error.code == _MALFORMED:  # FFmpeg would read what is there without a word
            raise BadItem("truncated or damaged: its header does not fit the file") from None
        return None
    for declared, present in (map(int, sizes) for sizes in _SHORTENED.findall(log)):
        short = declared - present > allowed_error(declared, 2 * rate, piped=blob.piped, per_sample=2)
        if short and not is_placeholder(declared) and declared not in _SOX_UNKNOWN_AIFF:
            raise BadItem(f"truncated: the header gives {declared:,} bytes, and {present:,} are there")
    if not 0 < length < 1 << 62:
        return None

    def blocks() -> Iterator[Array]:
        try:
            with soundfile.SoundFile(blob.file()) as file:
                # Its read() seeks after every block, which makes the Opus decoder start again from a guess.
                file.seekable = lambda: False
                left = length
                while left and len(block := file.read(min(rows, left), "float32", always_2d=True)):
                    left -= len(block)
                    yield block
                    blob.release()
        except soundfile.SoundFileError as error:
            raise BadItem(f"damaged: {error}") from None

    return Audio(rate, length, blocks)


def read_raw(blob: Blob, channels: int, encoding: str, endian: str) -> Array:
    """Headerless samples as float32 [samples, channels]."""
    options = {"format": "RAW", "subtype": encoding, "endian": endian, "channels": channels, "samplerate": 8000}
    samples: Array = soundfile.read(blob.file(), dtype="float32", always_2d=True, **options)[0]
    return samples
