"""Files that were joined end to end, in containers whose decoders stop at the first one's end without a word."""

from typing import Literal

from featstats_pl.audio.blob import Blob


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
    """Whether an AIFF, AU, CAF or MP4 file's opening comes again at its end, or a pad byte later."""
    match blob.read(0, 4):
        case b"FORM":
            end = 8 + _number(blob, 4, 4)
        case b".snd":
            end = _number(blob, 4, 4) + _number(blob, 8, 4)
        case b"dns.":
            end = _number(blob, 4, 4, "little") + _number(blob, 8, 4, "little")
        case b"caff":
            return _second_caf(blob)
        case _:
            return blob.read(4, 4) == b"ftyp" and _second_mp4(blob)
    return blob.read(0, 4) in blob.read(end, 5)
