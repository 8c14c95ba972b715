"""Synthesizes the bundled shards in examples/speech. No person speaks in them. Needs espeak-ng."""

import io
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr
import webdataset

RATE = 16000
SHARD_SIZES = (9, 3, 6)
VOICES = ("en-us+m3", "en-gb+f2", "en-us+f4")
SENTENCES = (
    "the ferry leaves the harbour at six",
    "she keeps seeds in a small tin box",
    "fresh snow has closed the mountain pass since thursday",
    "please switch the kitchen lights off",
    "seven geese crossed the frozen field",
    "his bicycle needs a chain",
    "we measured the shelf twice and still cut it short",
    "the soup is too salty",
    "a thin fog settles over the marsh each evening",
    "which bus stops at the museum",
    "they sold the last of the plums before noon",
    "the clock is slow",
    "just fold the map along its creases",
    "thunder shook the windows of the old school",
    "bring two spare fuses",
    "the choir practises on sunday afternoons",
    "moss grows thick on the north side",
    "this is synthetic speech",
)


def speak(text: str, voice: str, generator: np.random.Generator) -> bytes:
    speed, pitch = generator.integers(145, 185), generator.integers(35, 65)
    command = ["espeak-ng", "-v", voice, "-s", str(speed), "-p", str(pitch), "--stdout", text]
    samples, rate = soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    samples = soxr.resample(samples, rate, RATE) * generator.uniform(0.3, 0.6)
    samples += generator.normal(0, 4e-4, len(samples))  # a room's noise, in place of espeak's digital silence
    soundfile.write(flac := io.BytesIO(), samples, RATE, format="FLAC")
    return flac.getvalue()


def main() -> None:
    generator, numbered = np.random.default_rng(0), iter(enumerate(SENTENCES))
    for shard, size in enumerate(SHARD_SIZES):
        with webdataset.TarWriter(str(Path(__file__).parent / f"speech/synthetic-{shard:03}.tar"), mtime=0) as tar:
            for _, (number, text) in zip(range(size), numbered, strict=False):
                voice = VOICES[number % len(VOICES)]
                flac = speak(text, voice, generator)
                tar.write({"__key__": f"synthetic-{number:02}", "flac": flac, "txt": text, "json": {"speaker": voice}})


if __name__ == "__main__":
    main()
