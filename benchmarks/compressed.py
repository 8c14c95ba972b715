"""The audio that large corpora hold: compressed, and not at 16 kHz. CPU seconds for each added hour, on one core."""

import io
import json
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soxr

from benchmarks.corpus import RATE, clip, made_once
from benchmarks.forked import cpu_seconds
from benchmarks.measure import Bench, disagreement, header, row

DIFFERENT_CLIPS = 8
MOST_REPEATS = 2


class Input(NamedTuple):
    name: str
    container: str
    codec: str
    rate: int
    layout: str
    seconds: int
    kilobits: int = 0
    share: float = 1 / 20  # of --hours
    dali_reads_it: bool = False


class Peer(NamedTuple):
    name: str
    preset: str  # ours, for the same features
    resampler: str
    tolerance: float  # in deviations


INPUTS = [
    Input("MP3, 48 kHz, 5 s clips", "mp3", "libmp3lame", 48000, "mono", 5, 64),
    Input("MP3, 24 kHz, 10 s clips", "mp3", "libmp3lame", 24000, "mono", 10, 48),
    Input("FLAC, 44.1 kHz, 12 s clips", "flac", "flac", 44100, "mono", 12, dali_reads_it=True),
    Input("Opus, 16 kHz, 10 s clips", "opus", "libopus", 16000, "mono", 10, 32, dali_reads_it=True),
    Input("Opus, 48 kHz, 10 s clips", "opus", "libopus", 48000, "mono", 10, 32, 1 / 40, dali_reads_it=True),
    Input("Stereo MP3, 44.1 kHz, 10 s clips", "mp3", "libmp3lame", 44100, "stereo", 10, 128, 1 / 40),
]
PEERS = {
    "wenet": Peer("soundfile, torchaudio's resampler, kaldi.fbank", "kaldi", "torchaudio", 1e-4),
    # DALI adds up its resampler's positions in float32, and we take the exact ones.
    "dali": Peer("DALI", "caiman", "dali", 1e-3),
}


@cache
def encoded_clip(kind: Input, number: int) -> bytes:
    """Speech over a noise floor that fills the band, so that the codec has as much to store as in a recording."""
    generator, size = np.random.default_rng(number), kind.seconds * kind.rate
    speech = np.resize(soxr.resample(clip(number), RATE, kind.rate), size)
    samples = speech[:, None] * [0.9, 0.6][: 1 + (kind.layout == "stereo")]
    samples = np.clip(samples + 30 * generator.standard_normal(samples.shape), -32768, 32767).astype("i2")
    with av.open(file := io.BytesIO(), "w", format=kind.container) as output:
        stream = output.add_stream(kind.codec, kind.rate, options={"b": str(1000 * kind.kilobits)}, layout=kind.layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", kind.layout)
        frame.sample_rate, frame.pts = kind.rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def _corpus(bench: Bench, kind: Input, count: int) -> Path:
    def write(folder: Path) -> None:
        for number in range(count):
            (folder / f"{number:06}.{kind.container}").write_bytes(encoded_clip(kind, number % DIFFERENT_CLIPS))

    return made_once(bench.data / f"{kind.container}-{kind.rate}-{kind.layout}-{count}", write)


def _counts(bench: Bench, kind: Input) -> tuple[int, int]:
    """The clips in a short run, whose time is nearly all start-up, and in the long one."""
    return DIFFERENT_CLIPS, DIFFERENT_CLIPS + max(1, round(bench.hours * kind.share * 3600 / kind.seconds))


def _commands(bench: Bench, kind: Input, peer: str, out: Path) -> list[list[str]]:
    """Ours and the peer's on the short corpus, and then both on the long one."""
    commands = []
    for count in _counts(bench, kind):
        folder = _corpus(bench, kind, count)
        commands.append(
            bench.fit(
                {"path": folder}, PEERS[peer].preset, f"frontend.resampler={PEERS[peer].resampler}", f"output.dir={out}"
            )
        )
        commands.append([sys.executable, "-m", "benchmarks.peers", peer, "0", str(folder), f"{out}.json"])
    return commands


def compressed(bench: Bench) -> None:
    pairs = [(kind, peer) for peer in PEERS for kind in INPUTS if peer != "dali" or kind.dali_reads_it]
    outs = [bench.data / f"out-compressed-{number}" for number in range(len(pairs))]
    commands = [_commands(bench, kind, peer, out) for (kind, peer), out in zip(pairs, outs, strict=True)]
    repeats = min(bench.repeats, MOST_REPEATS)
    compiling = [four[0] for (kind, _), four in zip(pairs, commands, strict=True) if kind.dali_reads_it]
    times = cpu_seconds([*compiling, *[command for four in commands for command in four] * repeats])[len(compiling) :]
    fastest = np.reshape(times, (repeats, len(pairs), 2, 2)).min(axis=0)
    header("Input", "Preset", "Peer", "Ours, CPU-s/h", "Peer, CPU-s/h", "Ratio", "Results differ by")
    for (kind, peer), out, (short, long) in zip(pairs, outs, fastest, strict=True):
        name, preset, _, tolerance = PEERS[peer]
        results = (json.loads(path.read_text()) for path in (out / "stats.json", out.with_suffix(".json")))
        off = disagreement(*results, tolerance)
        ours, theirs = (long - short) / (np.ptp(_counts(bench, kind)) * kind.seconds / 3600)
        row(kind.name, preset, name, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}x", f"{off:.0e}")


PARTS = {"compressed": compressed}
