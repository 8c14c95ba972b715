"""Where a container ends by its own header. Its decoder would not tell a file that is joined or cut short."""

from typing import Literal

from featstats_pl.audio.length_tolerance import allowed_error, holds_no_sound, is_placeholder
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob

_ASF = bytes.fromhex("3026b275")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def _number(blob: Blob, position: int, size: int, order: Literal["big", "little"] = "big") -> int:
    return int.from_bytes(blob.read(position, size), order)


def _second_caf(blob: Blob) -> bool:
    position = 8
    while any(blob.read(position, 4)):  # a chunk's name
        position += 12 + _number(blob, position + 4, 8)
        if b"caff" in blob.read(position, 5):
            return True
    return False


def _second_mp4(blob: Blob) -> bool:
    position = 0
    while size := _number(blob, position, 4):  # 0 at the end, and for a box that runs to it
        position += max(8, _number(blob, position + 8, 8) if size == 1 else size)
        if blob.read(position + 4, 4) == b"ftyp":
            return True
    return False


def holds_a_second_file(blob: Blob) -> bool:
    """Whether an AIFF, AU, Wave64, CAF or MP4 file's opening comes again at its end, or a pad byte later."""
    match blob.read(0, 4):
        case b"FORM":
            end = 8 + _number(blob, 4, 4)
        case b".snd":
            end = _number(blob, 4, 4) + _number(blob, 8, 4)
        case b"dns.":
            end = _number(blob, 4, 4, "little") + _number(blob, 8, 4, "little")
        case b"riff":
            end = _number(blob, 16, 8, "little")
        case b"caff":
            return _second_caf(blob)
        case _:
            return blob.read(4, 4) == b"ftyp" and _second_mp4(blob)
    return end > 0 and blob.read(0, 4) in blob.read(end, 5)


def _declared_size(blob: Blob) -> int:
    """Of a whole AVI, Wave64 or ASF file, and otherwise 0."""
    magic = blob.read(0, 4)
    if magic == _ASF and (at := blob.read(0, 1 << 16).find(_ASF_FILE_PROPERTIES)) >= 0:
        return _number(blob, at + 40, 8, "little")
    return {b"RIFF": _number(blob, 4, 4, "little"), b"riff": _number(blob, 16, 8, "little")}.get(magic, 0)


def held_to_its_size(blob: Blob) -> Blob:
    """FFmpeg takes a truncated AVI or ASF file for a short one, and libsndfile plays what follows a Wave64 file."""
    size = _declared_size(blob)
    if is_placeholder(size):
        return blob
    if size - len(blob) > allowed_error(size, 0, piped=False, per_sample=2):
        raise BadItem(f"truncated: the header gives {size:,} bytes, and {len(blob):,} are there")
    return blob.part(0, size) if blob.read(0, 4) == b"riff" and holds_no_sound(blob.data[size:]) else blob
