"""Benchmark inputs, made once from the bundled synthetic speech."""

import io
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import soundfile
from safetensors.numpy import save_file

RATE = 16000
CLIPS_PER_HOUR, CLIPS_PER_SHARD = 300, 150


@cache
def _speech() -> np.ndarray:
    clips = []
    for shard in sorted(Path(__file__).parents[1].glob("examples/speech/*.tar")):
        with tarfile.open(shard) as tar:
            names = (name for name in tar.getnames() if name.endswith(".flac"))
            clips += [soundfile.read(io.BytesIO(tar.extractfile(name).read()), dtype="float32")[0] for name in names]
    return np.concatenate(clips * 2)


def clip(number: int) -> np.ndarray:
    """8 to 16 s, with a level and noise of its own. As FLAC it takes about 60% of its size, like LibriSpeech."""
    generator = np.random.default_rng(number)
    start, size = generator.integers(len(_speech()) // 2), generator.integers(8 * RATE, 16 * RATE)
    samples = _speech()[start : start + size] * generator.uniform(0.5, 1.5)
    return ((samples + generator.uniform(5e-4, 2e-3) * generator.standard_normal(size, np.float32)) * 32767).astype(
        "i2"
    )


def _write_audio(suffix: str, folder: Path, shard: int, numbers: range) -> None:
    for number in numbers:
        soundfile.write(folder / f"{number:06}.{suffix}", clip(number), RATE)


def _write_tar(folder: Path, shard: int, numbers: range) -> None:
    with tarfile.open(folder / f"{shard:04}.tar", "w") as tar:
        for number in numbers:
            soundfile.write(flac := io.BytesIO(), clip(number), RATE, format="FLAC")
            for suffix, data in (("flac", flac.getvalue()), ("txt", b"synthetic speech")):
                member = tarfile.TarInfo(f"{number:06}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def _write_features(save: Callable, suffix: str, folder: Path, shard: int, numbers: range) -> None:
    for number in numbers:
        generator = np.random.default_rng(number)
        save(
            folder / f"{number:06}.{suffix}", generator.standard_normal((generator.integers(800, 1600), 80), np.float32)
        )


def _save_safetensors(path: Path, values: np.ndarray) -> None:
    save_file({"audio_z": values}, path)


_WRITERS = {
    "flac": partial(_write_audio, "flac"),
    "wav": partial(_write_audio, "wav"),
    "shards": _write_tar,
    "npy": partial(_write_features, np.save, "npy"),
    "safetensors": partial(_write_features, _save_safetensors, "safetensors"),
}


def made_once(folder: Path, write: Callable[[Path], object]) -> Path:
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
        os.sync()  # or writing back would slow the first timed runs
    return folder


def corpus(data: Path, kind: str, hours: float) -> Path:
    """A folder of about `hours` hours. Every kind of one size holds the same clips."""
    count = max(1, round(hours * CLIPS_PER_HOUR))
    groups = [range(first, min(first + CLIPS_PER_SHARD, count)) for first in range(0, count, CLIPS_PER_SHARD)]

    def write(folder: Path) -> None:
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(_WRITERS[kind], folder), range(len(groups)), groups))

    return made_once(data / f"{kind}-{count}", write)


def _clips_for(hours: float) -> Iterator[np.ndarray]:
    left, number = round(hours * 3600 * RATE), 0
    while left > 0:
        yield (samples := clip(number)[:left])
        left, number = left - len(samples), number + 1


def long_recording(data: Path, suffix: str, hours: float) -> Path:
    def write(folder: Path) -> None:
        with soundfile.SoundFile(folder / f"long.{suffix}", "w", RATE, 1) as file:
            for samples in _clips_for(hours):
                file.write(samples)

    return made_once(data / f"long-{suffix}-{hours:g}", write)
