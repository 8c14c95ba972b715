"""The audio that an entry names: its recording, and its stretch and channels of that."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Literal

import numpy as np

from featstats_pl.audio.decode import open_audio
from featstats_pl.audio.pcm import open_headerless
from featstats_pl.audio.recording import OVERSHOOT_SECONDS, Recording
from featstats_pl.audio.stream import BLOCK_SAMPLES, Audio
from featstats_pl.audio.waveform import pick_channels
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, ConfigError
from featstats_pl.base.streams import reblocked
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import fetch
from featstats_pl.sources.entry import Entry, to_samples
from featstats_pl.sources.paths import HEADERLESS_SUFFIXES
from featstats_pl.sources.stores.members import File

# A segment that runs a little past its recording's end is cut there. `cut` allows any distance, as NeMo does, and `pad`
# mirrors the end up to the declared length, as Lhotse does.
PastEnd = Literal["refuse", "cut", "pad"]

# As an audio entry's key:
ROUNDED = "rounded"  # its length may be the whole file's, rounded down
TRUNCATED = "truncated"  # its times are rounded down to samples
SAMPLES = "samples"  # its start and end count samples

_ROUNDING_SECONDS = 0.1
_TWO_DECIMALS = 0.01
_HEADERS = (b"RIFF", b"RF64", b"fLaC", b"NIST", b"OggS", b"FORM")


def as_float(block: Array) -> Array:
    return block / np.float32(32768) if block.dtype == np.int16 else block


def _open(blob: Blob, name: str, source: SourceConfig) -> Audio:
    if not name.lower().endswith(HEADERLESS_SUFFIXES) or blob.read(0, 4) in _HEADERS:
        return open_audio(blob)
    if source.sample_rate is None:
        raise BadItem("it has no header. If it holds 16-bit mono samples, set the source's sample_rate")
    return open_headerless(blob, source.sample_rate)


def _side_by_side(channels: list[Audio]) -> Audio:
    if len({one.sample_rate for one in channels}) > 1:
        raise BadItem("the files of its channels differ in sample rate")

    def blocks() -> Iterator[Array]:
        for row in zip_longest(*(reblocked(map(as_float, one.blocks()), BLOCK_SAMPLES) for one in channels)):
            if any(block is None or len(block) != len(row[0]) for block in row):
                raise BadItem("the files of its channels differ in length")
            yield np.concatenate(row, axis=1)

    return Audio(channels[0].sample_rate, channels[0].length, blocks)


def open_recording(file: File) -> Recording:
    entry = file.entry
    audio = _open(file.blob(), entry.member if isinstance(entry.member, str) else entry.path, file.source)
    if entry.other_channels:
        audio = _side_by_side([audio, *(_open(fetch(path), path, file.source) for path in entry.other_channels)])
    return Recording(audio)


def _at_most(audio: Audio, count: int) -> Audio:
    def blocks() -> Iterator[Array]:
        left = count
        for block in audio.blocks():
            yield block[:left]
            if (left := left - len(block)) <= 0:
                return

    return Audio(audio.sample_rate, None, blocks)


def _padded(audio: Audio, count: int) -> Audio:
    most = round(OVERSHOOT_SECONDS * audio.sample_rate)

    def blocks() -> Iterator[Array]:
        missing, tail = count, None
        for block in audio.blocks():
            missing -= len(block)
            tail = (block if tail is None or len(block) > most else np.concatenate([tail, block]))[-most - 1 :].copy()
            yield block
        if tail is not None and 0 < missing <= most:
            yield np.pad(tail, ((0, missing), (0, 0)), "reflect")[-missing:]

    return Audio(audio.sample_rate, count if audio.length else audio.length, blocks)


def _sample(entry: Entry, time: float, rate: int) -> int:
    return int(time) if entry.key == SAMPLES else int(time * rate) if entry.key == TRUNCATED else to_samples(time, rate)


def _segment(recording: Recording, entry: Entry, following: Entry | None, past_end: PastEnd) -> Audio:
    assert entry.start is not None
    rate, total = recording.audio.sample_rate, recording.audio.length
    start = _sample(entry, entry.start, rate)
    stop = None if entry.end is None else _sample(entry, entry.end, rate)
    if entry.length is not None:
        stop = start + to_samples(entry.length, rate)
        if entry.key == ROUNDED and total is not None and 0 < total - stop <= _ROUNDING_SECONDS * rate:
            stop = total
    next_start = None
    if following and following.start is not None and (following.path, following.member) == (entry.path, entry.member):
        next_start = _sample(following, following.start, rate)
    if stop is None or past_end == "refuse" or (total is not None and stop < total):
        return recording.segment(start, stop, next_start)
    if past_end == "pad":
        return _padded(recording.segment(start, stop, next_start), stop - start)
    rest = recording.segment(start, None, next_start)
    return _at_most(rest, stop - start) if total is None else rest


def _whole(recording: Recording, entry: Entry, past_end: PastEnd) -> Audio:
    audio = recording.audio
    if past_end != "pad" or entry.duration is None or audio.length is None:
        return audio
    declared = to_samples(entry.duration, audio.sample_rate)
    if not 0 < abs(declared - audio.length) <= OVERSHOOT_SECONDS * audio.sample_rate:
        return audio
    return _padded(recording.segment(0, declared, None), declared)


def _seconds(audio: Audio) -> float:
    return (sum(map(len, audio.blocks())) if audio.length is None else audio.length) / audio.sample_rate


def _borne_out(recording: Recording, entry: Entry, following: Entry | None) -> Audio:
    """Where only their names say what the row's times mean."""
    audio = recording.audio
    declared = entry.duration
    if entry.start is None:
        seconds = _seconds(audio) if declared else 0
        slack = 0.5 if not declared or declared % 1 else 1.0  # whole seconds may be rounded down
        if declared and seconds - declared >= max(slack, 0.1 * seconds):
            raise ConfigError(
                f"its row gives a duration of {declared:g} s, but the audio lasts {seconds:.2f} s. In the source's "
                "columns, set duration: none to read whole files, or end: duration to read that much of each."
            )
        return audio
    if declared and (audio.length is not None or entry.held):
        seconds = _seconds(audio)
        misfit = abs(seconds - declared)
        overshoot = entry.start + declared - seconds
        if misfit <= _ROUNDING_SECONDS and (overshoot > misfit or (entry.held and misfit <= _TWO_DECIMALS)):
            return audio  # it is already cut, and its times say where it came from
    try:
        return _segment(recording, entry, following, "refuse")
    except BadItem as error:
        raise BadItem(f"{error} (if the clips are already cut, set the source's columns: {{offset: none}})") from None


def read_audio(recording: Recording, entry: Entry, following: Entry | None, past_end: PastEnd) -> Audio:
    if entry.is_guessed:
        audio = _borne_out(recording, entry, following)
    elif entry.start is None:
        audio = _whole(recording, entry, past_end)
    else:
        audio = _segment(recording, entry, following, past_end)
    if (channels := entry.channels) is None:
        return audio

    def picked(block: Array) -> Array:
        return block if entry.may_be_mixed_down and block.shape[1] == 1 else pick_channels(block, channels)

    return Audio(audio.sample_rate, audio.length, lambda: map(picked, audio.blocks()))
