"""Lays the bundled speech out as the inputs of the manual and of configs/, under examples/data. Run it from the root.

The latents and codes are stand-ins made from the audio by fixed random projections, not by a trained codec.
"""

import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import soundfile
from safetensors.numpy import save_file

OUT = Path("examples/data")
RATE, HOP, LATENT_WIDTH, CODEBOOK = 16000, 320, 16, 64


def clips():
    for shard in sorted(Path(__file__).parent.glob("speech/*.tar")):
        with tarfile.open(shard) as tar:
            for name in (name for name in tar.getnames() if name.endswith(".flac")):
                yield tar.extractfile(name).read(), tar.extractfile(name.replace(".flac", ".txt")).read().decode()


def write_corpus(folder: Path) -> None:
    """For the README: each clip at two levels, with its transcript beside it. Every ninth file is clipped."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, (flac, text) in enumerate(2 * list(clips())):
        samples = soundfile.read(io.BytesIO(flac))[0]
        gain = 2 / abs(samples).max() if number % 9 == 0 else 0.8 ** (number // 18)
        soundfile.write(folder / f"clip-{number:02}.flac", (samples * gain).clip(-1, 1), RATE)
        (folder / f"clip-{number:02}.txt").write_text(f"{text}\n")


def main() -> None:
    chapter = OUT / "LibriSpeech/train-clean-100/1/1"
    for folder in (chapter, OUT / "latents", OUT / "codes"):
        folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    encoder, codebook = generator.normal(size=(HOP, LATENT_WIDTH)), generator.normal(size=(LATENT_WIDTH, CODEBOOK))
    transcripts, tsv, cuts = [], [str(chapter)], []
    for number, (flac, text) in enumerate(clips()):
        name, samples = f"1-1-{number:04}", soundfile.read(io.BytesIO(flac))[0]
        (chapter / f"{name}.flac").write_bytes(flac)
        transcripts.append(f"{name} {text.upper()}")
        tsv.append(f"{name}.flac\t{len(samples)}")
        latents = samples[: len(samples) // HOP * HOP].reshape(-1, HOP) @ encoder
        save_file({"audio_z": latents.astype(np.float16)}, OUT / f"latents/{name}.safetensors")
        np.save(OUT / f"codes/{name}.npy", (latents @ codebook).argmax(axis=1)[:, None])
        store = {"storage_type": "numpy_files", "storage_path": "codes", "storage_key": f"{name}.npy"}
        features = {**store, "start": 0, "frame_shift": HOP / RATE, "sampling_rate": RATE}
        cuts.append(json.dumps({"id": name, "start": 0, "duration": len(latents) * HOP / RATE, "features": features}))
    (chapter / "1-1.trans.txt").write_text("\n".join(transcripts) + "\n")
    (OUT / "train.tsv").write_text("\n".join(tsv) + "\n")
    (OUT / "cuts.jsonl.gz").write_bytes(gzip.compress("\n".join(cuts).encode()))
    (OUT / "vocab.txt").write_text("".join(f"{code} code-{code}\n" for code in range(CODEBOOK)))
    write_corpus(OUT / "corpus")
    print(f"Wrote {OUT}")


if __name__ == "__main__":
    main()
