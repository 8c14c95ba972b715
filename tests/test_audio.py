"""Audio files as people have them: read to the end, or refused."""

import contextlib
import io
import struct

import numpy as np
import pytest
import soundfile
from reading import decoded, samples_of
from samples import encoded, ffmpeg_encoded, long_speech, speech, write

from featstats_pl.audio.decode import open_audio
from featstats_pl.audio.pcm import open_headerless
from featstats_pl.audio.recording import Recording
from featstats_pl.audio.stream import Audio, AudioFacts
from featstats_pl.audio.waveform import waveform_blocks
from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import Command, fetch

CLIP = speech(2)
WAV, FLAC = encoded(CLIP, "WAV"), encoded(CLIP)
ID3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
ID3_V1 = b"TAG" + b"title".ljust(125)


def with_data_size(size):
    return WAV[:40] + struct.pack("<I", size) + WAV[44:]


EXACT = {
    **{f"wav {kind}": encoded(CLIP, "WAV", subtype=kind) for kind in ("FLOAT", "DOUBLE")},
    **{f"wav {kind}": encoded((CLIP * 32768).astype("i2"), "WAV", subtype=kind) for kind in ("PCM_24", "PCM_32")},
    **{kind: encoded((CLIP * 32768).astype("i2"), kind) for kind in ("WAVEX", "RF64", "W64", "AIFF", "AU", "CAF")},
    "wav": WAV,
    "wav big-endian": encoded(CLIP, "WAV", endian="BIG"),
    "wav with a trailing chunk": WAV + b"LIST" + struct.pack("<I", 4) + b"INFO",
    "wav with a tag": WAV + ID3_V1,
    "flac": FLAC,
    "flac 24 bits": encoded((CLIP * 32768).astype("i2"), "FLAC", subtype="PCM_24"),
    "flac between tags": ID3 + FLAC + ID3_V1,
    "ogg flac": ffmpeg_encoded(CLIP, "ogg", "flac"),
    "sphere": encoded(CLIP, "NIST"),
    "sphere big-endian": encoded(CLIP, "NIST", endian="BIG"),
    "alac": ffmpeg_encoded(CLIP, "ipod", "alac"),
}
WITHOUT_LENGTH = {
    "wav from a pipe": ffmpeg_encoded(CLIP, "wav", "pcm_s16le", piped=True),
    "wav from sox's pipe": with_data_size(0x7FFFF000),
    "wav of size zero": with_data_size(0),
    "flac from a pipe": ffmpeg_encoded(CLIP, "flac", "flac", piped=True),
}
LOSSY = {
    **{f"wav {kind}": encoded(CLIP, "WAV", subtype=kind) for kind in ("PCM_U8", "ULAW", "ALAW", "IMA_ADPCM")},
    "sphere ulaw": encoded(CLIP, "NIST", subtype="ULAW"),
    "vorbis": encoded(CLIP, "OGG"),
    "opus": encoded(CLIP, "OGG", subtype="OPUS"),
    "opus at 48 kHz": encoded(CLIP, "OGG", 48000, subtype="OPUS"),
    "mp3": encoded(CLIP, "MP3"),
    "mp3 between tags": ID3 + encoded(CLIP, "MP3") + ID3_V1,
    "mp3 in wav": ffmpeg_encoded(CLIP, "wav", "libmp3lame"),
    "m4a": ffmpeg_encoded(CLIP, "ipod", "aac"),
    "matroska": ffmpeg_encoded(CLIP, "matroska", "aac"),
}


@pytest.mark.parametrize("name", [*EXACT, *WITHOUT_LENGTH])
def test_lossless_files_give_their_samples(name):
    np.testing.assert_array_equal(decoded({**EXACT, **WITHOUT_LENGTH}[name]), CLIP)


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_files_are_read_to_the_end(name):
    samples = decoded(LOSSY[name])
    assert 0 <= len(samples) - len(CLIP) <= 2048
    assert np.mean(samples**2) * len(samples) == pytest.approx(np.mean(CLIP**2) * len(CLIP), rel=0.1)


def test_variable_rate_mp3_without_a_header_is_read_to_the_end():
    samples = np.concatenate([CLIP, np.zeros(80000, np.float32), CLIP])
    whole = encoded(samples, "MP3")
    assert b"Xing" in whole[:64]
    headless = whole[whole.index(whole[:2], 64) :]
    assert 0 <= len(decoded(headless)) - len(samples) <= 4 * 576


def test_a_tag_that_is_not_utf_8_does_no_harm():
    np.testing.assert_array_equal(decoded(EXACT["alac"].replace(b"Lavf", b"caf\xe9")), CLIP)


def test_headerless_samples():
    for data in (WAV[44:], WAV[44:] + b"\1"):
        np.testing.assert_array_equal(samples_of(open_headerless(Blob(data), 16000)), CLIP)
    with pytest.raises(BadItem, match="empty"):
        open_headerless(Blob(b""), 16000)


def test_long_opus_in_blocks_equals_one_read():
    data = encoded(long_speech(20), "OGG", subtype="OPUS")
    np.testing.assert_array_equal(decoded(data), soundfile.read(io.BytesIO(data), dtype="float32")[0])


@pytest.mark.parametrize("size", [1000, 48000, 300_001])
@pytest.mark.parametrize("writer", ["libsndfile", "libsndfile, stereo", "ffmpeg"])
def test_opus_at_48_khz_equals_soundfile(writer, size):
    samples = long_speech(20)[-size:]
    data = (
        ffmpeg_encoded(samples, "opus", "libopus", 48000)
        if writer == "ffmpeg"
        else encoded(
            np.stack([samples, samples[::-1]], 1) if "stereo" in writer else samples, "OGG", 48000, subtype="OPUS"
        )
    )
    np.testing.assert_allclose(decoded(data), soundfile.read(io.BytesIO(data), dtype="float32")[0], atol=1e-5)


def test_chained_ogg_and_joined_mp3_are_read_to_the_end():
    assert len(decoded(LOSSY["vorbis"] * 2)) == 2 * len(CLIP)
    assert len(decoded(LOSSY["mp3"] * 2)) >= 2 * len(CLIP)


@pytest.mark.parametrize("share", [0.002, 0.3, 0.9])
@pytest.mark.parametrize("name", [*EXACT, *LOSSY])
def test_truncation_is_refused(name, share):
    data = {**EXACT, **LOSSY}[name]
    with pytest.raises(BadItem):
        decoded(data[: int(len(data) * share)])


@pytest.mark.parametrize("data", [WAV + WAV, with_data_size(1000), FLAC + FLAC], ids=["wavs", "stale header", "flacs"])
def test_sound_past_the_header_is_not_dropped_silently(data):
    with pytest.raises(BadItem):
        decoded(data)


JOINED = {
    **{name: data for name, data in (EXACT | LOSSY).items() if "tag" not in name and "chunk" not in name},
    **{f"{kind} of odd size": encoded(CLIP[:20001], kind, subtype="PCM_S8") for kind in ("AIFF", "AU", "CAF")},
    "AU little-endian": encoded(CLIP, "AU", endian="LITTLE"),
}


@pytest.mark.parametrize("name", JOINED)
def test_joined_files_are_read_to_the_end_or_refused(name):
    one = len(decoded(JOINED[name]))
    with contextlib.suppress(BadItem):
        assert len(decoded(JOINED[name] * 2)) >= 2 * one - 2048


@pytest.mark.parametrize(
    "data",
    [b"", b"hello, this is text", b"#EXTM3U\n#EXTINF:1,\nother.wav\n", b"ffconcat version 1.0\nfile other.wav\n"],
)
def test_other_files_are_not_audio(data):
    write("other.wav", WAV)
    with pytest.raises(BadItem):
        decoded(data)


@pytest.mark.parametrize("name", ["flac", "flac from a pipe", "ogg flac"])
def test_damage_inside_checksummed_audio_is_refused(name):
    data, generator = {**EXACT, **WITHOUT_LENGTH}[name], np.random.default_rng(0)
    for _ in range(100):
        damaged = bytearray(data)
        damaged[generator.integers(len(data) // 4, len(data))] ^= 1 << generator.integers(8)
        with pytest.raises(BadItem):
            decoded(bytes(damaged))


def test_large_files_are_mapped_and_read_whole():
    samples = long_speech(900)
    for suffix in ("wav", "flac"):
        blob = Blob.from_path(write(f"long.{suffix}", encoded(samples, suffix.upper())))
        assert len(blob) > 8 << 20
        np.testing.assert_array_equal(samples_of(open_audio(blob)), samples)


def test_decoded_length_is_limited():
    huge = bytearray(FLAC)
    huge[21:26] = bytes([huge[21] | 0x0F]) + b"\xff" * 4
    with pytest.raises(BadItem, match=f"over {limits.DECODED_HOURS} hours"):
        open_audio(Blob(bytes(huge)))


@pytest.mark.parametrize("seed", range(20))
def test_segments_cost_one_decode(seed):
    generator, samples, decodes = np.random.default_rng(seed), np.arange(50000, dtype=np.float32), []

    def blocks():
        decodes.append(1)
        return iter(np.split(samples[:, None], np.unique(generator.integers(1, len(samples), 9))))

    recording = Recording(Audio(16000, [None, len(samples)][seed % 2], blocks))
    starts = np.sort(generator.integers(0, len(samples), 12)).tolist()
    for start, following in zip(starts, [*starts[1:], None], strict=True):
        stop = None if generator.random() < 0.1 else start + int(generator.integers(8000))
        if generator.random() < 0.8:  # the others are filtered out, and never read
            np.testing.assert_array_equal(samples_of(recording.segment(start, stop, following)), samples[start:stop])
    assert decodes == [1]


@pytest.mark.parametrize("data", [WAV, FLAC, WITHOUT_LENGTH["flac from a pipe"]], ids=["wav", "flac", "no length"])
def test_a_segment_may_pass_the_end_a_little_but_not_far(data):
    def segment(start, stop):
        return samples_of(Recording(open_audio(Blob(data))).segment(start, stop, None))

    np.testing.assert_array_equal(segment(100, len(CLIP) + 800), CLIP[100:])
    for start, stop in ((100, len(CLIP) + 16000), (len(CLIP) + 16000, None)):
        with pytest.raises(BadItem, match="recording ends"):
            segment(start, stop)


@pytest.mark.parametrize("seconds", [30, 530])
def test_damage_in_a_flac_shifts_no_segment(seconds):
    samples = long_speech(seconds)
    data = encoded(samples)
    header = data.index(b"\xff\xf8" + data[data.index(b"\xff\xf8", 42) + 2 :][:2] + b"\x14")  # of frame 20
    for at in (header, header + 2, header + 900):
        damaged = open_audio(Blob(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]))
        for start in (0, 80000):
            with pytest.raises(BadItem):
                samples_of(Recording(damaged).segment(start, 170000, None))
        in_order = Recording(damaged)
        samples_of(in_order.segment(0, 1000, 160000))
        with pytest.raises(BadItem):
            samples_of(in_order.segment(160000, 170000, None))
        sought = Recording(damaged).segment(160000, 170000, None)  # by its frames' own numbers
        np.testing.assert_array_equal(samples_of(sought), samples[160000:170000])
    intact = Recording(open_audio(Blob(data))).segment(160000, 170000, None)
    np.testing.assert_array_equal(samples_of(intact), samples[160000:170000])


def test_a_placeholder_size_that_sox_has_scaled_is_accepted_from_a_pipe_only():
    write("a.wav", with_data_size(0x8E38E38C))
    command = Command("cat a.wav |", SourceConfig(path="wav.scp", allow_pipes=True), "wav.scp")
    np.testing.assert_array_equal(samples_of(open_audio(fetch(command))), CLIP)
    with pytest.raises(BadItem, match="truncated"):
        open_audio(fetch("a.wav"))


@pytest.mark.parametrize("channel", ["mix", 0, 1])
@pytest.mark.parametrize(("format", "subtype"), [("WAV", "PCM_16"), ("WAV", "FLOAT"), ("FLAC", "PCM_16")])
def test_one_channel_of_floats_and_the_facts_about_it(format, subtype, channel):
    both, facts = np.stack([CLIP, CLIP[::-1]], axis=1), AudioFacts()
    both[:3, 0], both[:5, 1] = -1, -1
    audio = open_audio(
        Blob(encoded(both if subtype == "FLOAT" else (both * 32768).astype("i2"), format, subtype=subtype))
    )
    (samples,) = waveform_blocks(audio, facts, sample_rate=16000, channel=channel, resampler="soxr")
    np.testing.assert_array_equal(samples, both.mean(axis=1) if channel == "mix" else both[:, channel])
    assert facts == AudioFacts(16000, len(CLIP), {"mix": 8, 0: 3, 1: 5}[channel], channel == "mix", channels=2)


def test_changing_a_waveform_leaves_an_overlapping_segment_as_it_was():
    recording = Recording(open_audio(Blob(FLAC)))
    for start, following in ((0, 100), (100, None)):
        audio = recording.segment(start, 5000, following)
        (samples,) = waveform_blocks(audio, AudioFacts(), sample_rate=16000, channel=0, resampler="soxr")
        np.testing.assert_array_equal(samples, CLIP[start:5000])
        samples *= 2
