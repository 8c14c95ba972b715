"""Decoded audio to the float32 channels, at the one rate, that a front end takes."""

from collections.abc import Iterator

import numpy as np

from featstats_pl.audio.resample import RESAMPLERS, resampled_channels
from featstats_pl.audio.stream import BLOCK_SAMPLES, Audio, AudioFacts
from featstats_pl.base.arrays import Array, Float32
from featstats_pl.base.errors import BadItem
from featstats_pl.base.streams import reblocked
from featstats_pl.kernels.jit import compiled

_FULL_SCALE = np.float32(0.9995)


@compiled
def _from_int16(samples: Array, out: Float32) -> int:
    """Returns the count of samples at full scale."""
    clipped = np.int32(0)
    for i in range(len(samples)):
        out[i] = value = np.float32(samples[i]) * np.float32(1 / 32768)
        clipped = np.int32(clipped + np.int32(abs(value) >= _FULL_SCALE))
    return int(clipped)


@compiled
def _count(samples: Float32) -> tuple[int, int]:
    """The counts of (samples at full scale, samples that are not finite)."""
    clipped, broken = np.int32(0), np.int32(0)
    for i in range(len(samples)):
        level = abs(samples[i])
        clipped = np.int32(clipped + np.int32((level >= _FULL_SCALE) & (level <= np.float32(1))))
        broken = np.int32(broken + np.int32(not level < np.float32(np.inf)))
    return int(clipped), int(broken)


def _check_channel(block: Array, channel: int) -> None:
    if channel >= block.shape[1]:
        raise BadItem(f"channel {channel} is asked for, counting from 0, but it has {block.shape[1]}")


def pick_channels(block: Array, channels: list[int]) -> Array:
    _check_channel(block, max(channels))
    return block[:, channels] if block.shape[1] > 1 else block


def _as_float(channel: Array, facts: AudioFacts, fresh: bool) -> Float32:
    """A contiguous vector that the caller may change."""
    if channel.dtype == np.int16:
        channel, samples = np.ascontiguousarray(channel), np.empty(len(channel), np.float32)
        channel.flags.writeable = False  # one compiled form for all decoders
        facts.clipped += _from_int16(channel, samples)
        return samples
    samples = np.ascontiguousarray(channel) if fresh and channel.flags.writeable else np.array(channel, np.float32)
    clipped, broken = _count(samples)
    if broken:
        raise BadItem("it holds samples that are not finite (NaN or infinity)")
    facts.clipped += clipped
    return samples


def _mono_blocks(audio: Audio, channel: str | int, facts: AudioFacts) -> Iterator[Float32]:
    first = channel if isinstance(channel, int) else 0
    for block in audio.blocks():
        _check_channel(block, first)
        samples, count = _as_float(block[:, first], facts, audio.fresh), block.shape[1]
        if count > 1 and not isinstance(channel, int):
            facts.mixed = True
            samples = sum((_as_float(block[:, other], facts, audio.fresh) for other in range(1, count)), samples)
            samples /= np.float32(count)
        facts.samples += len(block)
        facts.channels = block.shape[1]
        yield samples


def _channel_blocks(audio: Audio, channel: str | int, channels: int, facts: AudioFacts) -> Iterator[Float32]:
    """[samples, channels]. A single channel is repeated."""
    for block in audio.blocks():
        block = pick_channels(block, [channel]) if isinstance(channel, int) else block
        if block.shape[1] not in (1, channels):
            raise BadItem(
                f"it has {block.shape[1]} channels, and the front end takes {channels}, or one that is repeated "
                "(frontend.channel picks one)"
            )
        columns = [_as_float(column, facts, audio.fresh) for column in block.T]
        facts.samples += len(block)
        yield np.stack(columns * (channels // len(columns)), axis=1)


def waveform_blocks(
    audio: Audio, facts: AudioFacts, *, sample_rate: int, channel: str | int, resampler: str, channels: int = 1
) -> Iterator[Float32]:
    """Blocks in [-1, 1]: [samples], or for several channels [samples, channels]. Fills `facts` as it goes."""
    facts.sample_rate = audio.sample_rate
    if channels > 1:
        blocks = _channel_blocks(audio, channel, channels, facts)
        if audio.sample_rate == sample_rate:
            return blocks
        return resampled_channels(blocks, channels, audio.sample_rate, sample_rate, resampler)
    blocks = _mono_blocks(audio, channel, facts)
    if audio.sample_rate == sample_rate:
        return blocks
    # Downsampling leaves short blocks, and the front end has a cost for each.
    return reblocked(RESAMPLERS[resampler](blocks, audio.sample_rate, sample_rate), BLOCK_SAMPLES)
