"""Everything else, through PyAV: m4a, WebM, the sound of a video, and MP3 that is not one clean run of frames."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from featstats_pl.audio.length_tolerance import STRAY_BYTES, holds_no_sound, is_tag_or_padding
from featstats_pl.audio.stream import BLOCK_SAMPLES, Audio
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem
from featstats_pl.base.streams import reblocked
from featstats_pl.io.blob import Blob

FRAMES_AT_ONCE = 32  # more would no longer stay in the CPU's cache
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
# Playlists and scripts are absent on purpose: they would make FFmpeg open other files and URLs.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,shn,tta,w64,wav,wv"
)
_GIVE_THEIR_DURATION = ("mov", "matroska", "wv", "ape", "tta", "caf", "asf", "flv")
_GIVE_ONLY_THE_FILES = ("asf", "flv")  # and not each stream's
_MAY_GIVE_ONLY_THE_FILES = (*_GIVE_ONLY_THE_FILES, "matroska")
_BARE_FRAMES = ("mp3", "aac", "ac3", "eac3", "amr", "wv")  # where nothing marks the end of the sound
_CODEC_DELAY_SECONDS = 0.15
_LAST_PICTURE_SECONDS = 1.0


@contextmanager
def _audio_stream(blob: Blob) -> Iterator[Any]:
    import av  # takes a tenth of a second, and most corpora never need it

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    # Before PyAV 19, a tag that is not UTF-8 raises unless this is given. PyAV 19 has no such argument.
    lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        container = av.open(blob.file(), "r", container_options=options, **lenient)
    except av.FFmpegError:
        raise BadItem("not audio, or damaged: no decoder knows its format") from None
    with container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise BadItem("it holds no audio stream that can be decoded")
        try:
            yield container.streams.audio[0]
        except av.FFmpegError as error:
            raise BadItem(f"truncated or damaged: {error.strerror}") from None


def _packets(stream: Any, blob: Blob) -> Iterator[Any]:
    import av

    container, read_to, reached = stream.container, 0, 0.0
    # A video's sound may end before its pictures, so the file's duration is held against the last of any stream.
    shared = len(container.streams) > 1 and container.format.name.startswith(_MAY_GIVE_ONLY_THE_FILES)
    try:
        for packet in container.demux():
            if shared and packet.pts is not None:
                reached = max(reached, float(packet.time_base) * (packet.pts + (packet.duration or 0)))
            if packet.size and packet.stream_index == stream.index:
                read_to = (packet.pos or 0) + packet.size
                yield packet
    except av.FFmpegError:
        if container.format.name not in _BARE_FRAMES or not holds_no_sound(blob.data[read_to:]):
            raise
    declared = (container.duration or 0) / 1e6
    if shared and reached < declared - _LAST_PICTURE_SECONDS:
        raise BadItem(f"truncated: the header gives {declared:.2f} s, and {reached:.2f} s are there")


def strict(decoder: Any) -> Any:
    """Sets a decoder to raise on damage that it would otherwise conceal."""
    decoder.thread_count = 1
    decoder.options = {"err_detect": "crccheck+explode"}
    return decoder


def _frames(stream: Any, blob: Blob, name: str | None) -> Iterator[Any]:
    import av

    decoder, bare = strict(stream.codec_context), stream.container.format.name in _BARE_FRAMES
    if name and name in av.codecs_available:
        decoder = strict(av.AudioCodecContext.create(name, "r"))
        decoder.extradata, decoder.layout = stream.codec_context.extradata, stream.layout
        decoder.options["request_sample_fmt"] = "flt"
    failure, failed_bytes = None, 0  # stray bytes at the end look the same, until a sound frame follows
    for packet in _packets(stream, blob):
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            if not is_tag_or_padding(bytes(packet)):
                failure, failed_bytes = error, failed_bytes + packet.size
            frames = []
        if failure and (frames or not bare or failed_bytes > STRAY_BYTES):
            raise failure
        yield from frames
    yield from decoder.decode(None)


def samples_of(frames: list[Any]) -> Array:
    """Frames of one format as float32 [samples, channels]. Their own `to_ndarray` costs more than decoding them."""
    layout, channels = frames[0].format, frames[0].layout.nb_channels
    planes, stride = (channels, layout.bytes) if layout.is_planar else (1, channels * layout.bytes)
    by_plane = [*zip(*[frame.planes for frame in frames], strict=True)]
    sizes = [frame.samples * stride for frame in frames]
    data = bytearray().join(chain(*by_plane))
    if len(data) != planes * sum(sizes):  # some have room to spare
        data = bytearray().join(
            memoryview(one)[:size] for plane in by_plane for one, size in zip(plane, sizes, strict=True)
        )
    samples: Array = np.frombuffer(data, _SAMPLE_TYPES[layout.name.removesuffix("p")])
    samples = samples.reshape(channels, -1).T if layout.is_planar else samples.reshape(-1, channels)
    if samples.dtype.kind == "f":
        return np.asarray(samples, np.float32)
    full_scale = np.float32(2.0 ** (8 * samples.itemsize - 1))
    return np.asarray(samples.astype(np.float32) / full_scale - (samples.dtype.kind == "u"), np.float32)


def in_blocks(pieces: Iterator[Array], blob: Blob) -> Iterator[Array]:
    for block in reblocked(pieces, BLOCK_SAMPLES):
        yield block
        blob.release()


def _declared_seconds(stream: Any) -> float:
    """The least that a whole file can hold."""
    container = stream.container
    if not container.format.name.startswith(_GIVE_THEIR_DURATION):
        return 0.0  # FFmpeg would guess it from the bit rate
    if len(container.streams) > 1 and container.format.name in _GIVE_ONLY_THE_FILES:
        return 0.0
    of_file = ((container.duration or 0) - (container.start_time or 0)) / 1e6 if len(container.streams) == 1 else 0
    tag = re.fullmatch(r"(\d+):(\d\d):(\d\d\.?\d*)", stream.metadata.get("DURATION", ""))  # Matroska's, for its end
    start = (stream.start_time or 0) * stream.time_base
    tagged = int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3]) - start if tag else 0
    return float(max(of_file, tagged, (stream.duration or 0) * stream.time_base)) - _CODEC_DELAY_SECONDS


def _form(frame: Any) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name


def open_with_ffmpeg(
    blob: Blob, *, length: int | None = None, at_least_seconds: float = 0.0, decoder: str | None = None
) -> Audio:
    """`decoder` names one to use in place of FFmpeg's first choice."""
    with _audio_stream(blob) as stream:
        first = next(_frames(stream, blob, decoder), None)
        rate, channels = _form(first)[:2] if first else (stream.rate, stream.channels)
        declared = max(at_least_seconds, _declared_seconds(stream))

    def pieces() -> Iterator[Array]:
        count = 0
        with _audio_stream(blob) as stream:
            for form, frames in groupby(_frames(stream, blob, decoder), _form):
                if form[:2] != (rate, channels):
                    raise BadItem(f"its sample rate or channels change after {count / rate:.2f} s")
                while some := list(islice(frames, FRAMES_AT_ONCE)):
                    samples = samples_of(some)
                    count += len(samples)
                    yield samples
        if count < declared * rate:
            raise BadItem(f"truncated: the header gives over {declared:.2f} s, and {count / rate:.2f} s are there")

    return Audio(rate, length, lambda: in_blocks(pieces(), blob))
