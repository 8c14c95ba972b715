"""How far a file may differ from its header and still be whole. Toolkits read such files without a word."""

import re

# Up to this much that is not sound may follow the sound: a stray line end, a signature, the rest of a disk block.
STRAY_BYTES = 4096

_MISCOUNTED_SAMPLES = 64  # as when a writer counts its own header as sound
_ESTIMATED_SECONDS, _ESTIMATED_SHARE = 0.25, 0.01
_PADDING = re.compile(rb"\0*\Z|\xff*\Z")
_TAG = re.compile(rb"\0*(?:ID3|TAG|APETAGEX|LYRICSBEGIN)")


def allowed_error(declared: int, per_second: int, *, piped: bool, per_sample: int = 1) -> int:
    """By how much a header's length may be off, in the unit of `declared`.

    A command that writes to a pipe has to give the length first, and sox estimates it when it decodes an MP3.
    """
    estimated = _ESTIMATED_SECONDS * per_second + _ESTIMATED_SHARE * declared if piped else 0
    return max(_MISCOUNTED_SAMPLES * per_sample, int(estimated))


def is_placeholder(size: int) -> bool:
    """A writer that cannot go back to its header leaves 0 there, or about the most that the field holds."""
    return size == 0 or size >= 1 << 62 or any(-0x10040 <= size - most <= 64 for most in (1 << 31, 1 << 32))


def is_tag_or_padding(data: bytes | memoryview) -> bool:
    return bool(_TAG.match(data) or _PADDING.match(data))


def holds_no_sound(data: bytes | memoryview) -> bool:
    """Whether bytes at the end of a file, which do not decode, can be passed over."""
    return len(data) <= STRAY_BYTES or is_tag_or_padding(data)
