"""Opus through PyAV's libopus gives soundfile's samples, however the stream is laid out, or is refused."""

import contextlib
import io
import struct
from functools import cache
from itertools import accumulate
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from reading import decoded, samples_of
from samples import encoded, ffmpeg_encoded, long_speech

from featstats_pl.audio import ogg, opus
from featstats_pl.audio.decode import open_audio
from featstats_pl.audio.recording import Recording
from featstats_pl.base.errors import BadItem
from featstats_pl.io.blob import Blob

pytestmark = pytest.mark.skipif(not Path(av.__file__).parents[1].joinpath("av.libs").exists(), reason="not a wheel")

SPEECH = long_speech(2)
TAGS = b"OpusTags" + bytes(8)
TICKS = 960  # in each packet
CRC = [0] * 256
for byte in range(256):
    CRC[byte] = byte << 24
    for _ in range(8):
        CRC[byte] = (CRC[byte] << 1 ^ 0x04C11DB7 * (CRC[byte] >> 31)) & 0xFFFFFFFF


def page(flags, time, number, table, body, serial=1):
    data = struct.pack("<4sBBqIIIB", b"OggS", 0, flags, time, serial, number, 0, len(table)) + bytes(table) + body
    crc = 0
    for byte in data:
        crc = (crc << 8 & 0xFFFFFFFF) ^ CRC[crc >> 24 ^ byte]
    return data[:22] + struct.pack("<I", crc) + data[26:]


@cache
def packets(rate=16000):
    with av.open(io.BytesIO(ffmpeg_encoded(SPEECH, "opus", "libopus", rate))) as container:
        return [bytes(packet) for packet in container.demux() if packet.size]


def padded(packet):
    """The same sound in over 255 bytes, so that it can lie across pages."""
    return bytes([packet[0] | 3, 0x41, 254]) + packet[1:] + bytes(254)


def stream(sound=None, *, rate=16000, pre_skip=312, gain=0, trim=100, per_page=25, tags=TAGS, shift=lambda number: 0):
    """An Ogg writer after RFC 3533 and RFC 7845. `shift` moves the timestamp of each page of sound."""
    head = b"OpusHead" + struct.pack("<BBHIhB", 1, 1, pre_skip, rate, gain, 0)
    pages = []
    for group, step in (([head], 255), ([tags], 255), (sound or packets(), per_page)):
        pieces = [one[at : at + 255] for one in group for at in range(0, len(one) + 1, 255)]
        times = [0, *accumulate(TICKS * (len(piece) < 255) for piece in pieces)]
        is_sound = group[0] not in (head, tags)
        for number, at in enumerate(range(0, len(pieces), step)):
            some, last = pieces[at : at + step], is_sound and at + step >= len(pieces)
            flags = (at > 0 and len(pieces[at - 1]) == 255) + 2 * (not pages) + 4 * last
            time = times[at + len(some)] + shift(number) - trim * last if is_sound else 0
            time = time if times[at + len(some)] > times[at] else -1
            pages.append(page(flags, time, len(pages), [*map(len, some)], b"".join(some)))
    return b"".join(pages)


def by_soundfile(data):
    with soundfile.SoundFile(io.BytesIO(data)) as file:  # soundfile.read() seeks first, which is not exact
        return file.read(dtype="float32")


def takes_the_fast_way(data):
    return opus.with_libopus(Blob(data), ogg.open_with_sndfile(Blob(data))) is not None


def assert_as_soundfile(data, *, fast=True):
    expected = by_soundfile(data)
    assert takes_the_fast_way(data) == fast
    assert open_audio(Blob(data)).length == len(expected)
    np.testing.assert_allclose(decoded(data), expected, rtol=0, atol=1e-5)


@pytest.mark.skipif(soundfile.__version__.startswith("0.12."), reason="its samples can differ from later soundfiles'")
@pytest.mark.parametrize("rate", [8000, 12000, 16000, 24000, 48000])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_every_rate_and_layout(rate, channels):
    samples = np.stack([np.roll(SPEECH[:12345], 999 * channel) for channel in range(channels)], 1)
    assert_as_soundfile(encoded(samples, "OGG", rate, subtype="OPUS"))


@pytest.mark.parametrize("rate", [0, 16000, 22050, 44100])
@pytest.mark.parametrize(
    "layout",
    [
        {"pre_skip": 0, "trim": 0},
        {"pre_skip": 313, "trim": 959},
        {"pre_skip": 40001, "trim": 2500, "per_page": 27},
        {"gain": -1500},
        {"gain": 700},
        {"per_page": 1},
        {"per_page": 255},
        {"tags": TAGS + bytes(70_000)},
    ],
    ids=lambda layout: "-".join(layout),
)
def test_trimming_gain_and_paging(rate, layout):
    assert_as_soundfile(stream(rate=rate, **layout))


@pytest.mark.parametrize("per_page", [1, 3, 255])
def test_packets_across_pages_and_blocks(per_page):
    assert_as_soundfile(stream([*map(padded, packets() * 3)], rate=48000, per_page=per_page))


def test_segments_and_chains():
    long, short = stream(packets() * 4, rate=48000), stream(rate=48000, gain=300)
    expected = np.concatenate([by_soundfile(long), by_soundfile(short)])
    recording = Recording(open_audio(Blob(long + short)))
    for start, stop in ((5, 1000), (250_000, 400_000), (100, 300_000), (450_000, None)):
        found = samples_of(recording.segment(start, stop, None))
        np.testing.assert_allclose(found, expected[start:stop], rtol=0, atol=1e-5)


def test_a_stream_that_starts_late_is_left_to_soundfile():
    assert_as_soundfile(stream(shift=lambda number: 96000), fast=False)


def test_timestamps_that_waver_are_still_read_at_48_khz():
    wavering = stream(rate=48000, shift=lambda number: -24 * (number == 1))
    np.testing.assert_allclose(decoded(wavering), by_soundfile(stream(rate=48000)), rtol=0, atol=1e-5)


def test_without_the_library_the_samples_are_the_same(monkeypatch):
    monkeypatch.setattr(opus, "find_libopus", lambda: None)
    for rate in (16000, 48000):
        assert_as_soundfile(stream(rate=rate), fast=False)


@pytest.mark.parametrize("rate", [16000, 48000])
@pytest.mark.parametrize("jump", [-2000, 2000])
def test_timestamps_that_jump_are_refused(rate, jump):
    with pytest.raises(BadItem):
        decoded(stream(rate=rate, shift=lambda number: jump * (number >= 2)))


def test_a_packet_that_does_not_decode_is_refused():
    sound = list(packets())
    sound[60] = bytes([sound[60][0] | 3, 0x41, 200])  # less than the padding that it announces
    assert takes_the_fast_way(stream(sound))
    with pytest.raises(BadItem, match="does not decode"):
        decoded(stream(sound))


def test_random_packets_under_good_checksums_give_all_samples_or_are_refused():
    generator, read = np.random.default_rng(0), 0
    for _ in range(150):
        sound = packets()[:12]
        at = generator.integers(len(sound))
        sound[at] = sound[at][: generator.integers(2)] + generator.bytes(generator.choice([0, 1, 40, 600]))
        with contextlib.suppress(BadItem):
            found = decoded(data := stream(sound, per_page=5))
            assert 0 <= soundfile.info(io.BytesIO(data)).frames - len(found) <= 64
            read += 1
    assert 30 < read < 150
