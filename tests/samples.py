"""Test data, and the oracles that say what it should give. None of this uses featstats_pl."""

import io
import tarfile
from functools import cache
from pathlib import Path

import av
import librosa
import numpy as np
import soundfile

RATE = 16000


@cache
def _bundled():
    clips = []
    for shard in sorted(Path(__file__).parents[1].glob("examples/speech/*.tar")):
        with tarfile.open(shard) as tar:
            names = (name for name in tar.getnames() if name.endswith(".flac"))
            clips += [soundfile.read(io.BytesIO(tar.extractfile(name).read()), dtype="float32")[0] for name in names]
    return clips


def speech(number):
    """A bundled clip of 1.5 to 3.5 s. float32, on the 16-bit grid."""
    return _bundled()[number % len(_bundled())].copy()


def long_speech(seconds):
    return np.resize(np.concatenate(_bundled()), round(seconds * RATE))


def on_grid(samples):
    return (np.round(np.clip(samples, -1, 32767 / 32768) * 32768) / 32768).astype(np.float32)


def encoded(samples, format="FLAC", rate=RATE, **options):
    if format in ("FLAC", "WAV", "NIST") and "subtype" not in options:
        samples = (on_grid(samples) * 32768).astype(np.int16)
    soundfile.write(file := io.BytesIO(), samples, rate, format=format, **options)
    return file.getvalue()


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def ffmpeg_encoded(samples, container, codec, rate=RATE, *, piped=False, **options):
    """`piped` gives the writer no way back to its header."""
    file = _Pipe() if piped else io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray((samples * 32768).astype(np.int16)[None], "s16", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def write_clips(folder, clips):
    for number, samples in enumerate(clips):
        write(f"{folder}/u{number:02}.flac", encoded(samples))
    return clips


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """`members` is (name, bytes) or (name, (link type, target))."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                info.type, info.linkname, content = *content, b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


def write_tar(path, utterances):
    members = [
        member
        for key, (samples, text) in utterances.items()
        for member in ((f"{key}.flac", encoded(samples)), (f"{key}.txt", text.encode()))
    ]
    return write(path, tar_bytes(members))


def caiman_features(samples):
    """[frames, 80] in float64, from librosa. test_frontends.py holds it to stored DALI output."""
    padded = np.concatenate([np.zeros(240), samples])
    emphasized = padded - 0.97 * np.concatenate([padded[:1], padded[:-1]])
    frames = librosa.util.frame(emphasized, frame_length=400, hop_length=160, axis=0)
    window = 0.5 - 0.5 * np.cos(2 * np.pi * (np.arange(400) + 0.5) / 400)
    power = abs(np.fft.rfft(frames * window, 512)) ** 2
    return np.log(np.maximum(power @ _slaney_filters().T, 1e-20))


@cache
def _slaney_filters():
    return librosa.filters.mel(sr=RATE, n_fft=512, n_mels=80, dtype=np.float64)


def assert_moments(found, matrices, tolerance=1e-4):
    """`found` holds frames, mean and var, as stats.json does. Means are compared in deviations."""
    frames = np.concatenate(matrices).astype(np.float64)
    assert found["frames"] == len(frames)
    assert found.get("utterances", len(matrices)) == len(matrices)
    assert np.max(abs(found["mean"] - frames.mean(axis=0)) / frames.std(axis=0)) <= tolerance
    np.testing.assert_allclose(found["var"], frames.var(axis=0), rtol=2 * tolerance)


def assert_caiman(found, clips):
    assert_moments(found, [caiman_features(samples) for samples in clips])


def assert_same(first, second, tolerance=1e-6):
    counts = ("utterances", "frames", "skipped", "filtered")
    assert [first[key] for key in counts] == [second[key] for key in counts]
    assert np.max(abs(np.subtract(first["mean"], second["mean"])) / np.sqrt(first["var"])) <= tolerance
    np.testing.assert_allclose(first["var"], second["var"], rtol=tolerance)
