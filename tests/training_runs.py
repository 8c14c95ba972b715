"""Small corpora, and a model that notes what it is given."""

import gzip
import json
import zlib
from pathlib import Path

import lightning
import numpy as np
import torch
from running import write_config
from samples import RATE, encoded, long_speech, write, write_tar

from featstats_pl import AudioDataModule

QUIET = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "num_sanity_val_steps": 0,
    "accelerator": "cpu",
}


def short_clips(name, count, gain=1.0):
    """By id, 0.1 to 0.5 s each."""
    generator, talk = np.random.default_rng(zlib.crc32(name.encode())), long_speech(20)
    spans = zip(generator.integers(19 * RATE, size=count), generator.integers(1600, 8000, count), strict=True)
    return {f"{name}{number:03}": gain * talk[start : start + size] for number, (start, size) in enumerate(spans)}


def write_manifest(name, count, gain=1.0, missing=()):
    """`name`.jsonl, whose ids are the files' paths."""
    lines = []
    for number, (key, samples) in enumerate(short_clips(name, count, gain).items()):
        if number not in missing:
            write(f"{key}.wav", encoded(samples, "WAV"))
        labels = {"text": key, "speaker": f"s{number % 3}", **({"age": number} if number % 2 else {})}
        lines.append(json.dumps({"audio_filepath": f"{key}.wav", "duration": len(samples) / RATE, **labels}))
    return write(f"{name}.jsonl", "\n".join(lines))


def write_archives(name, count, each):
    clips = list(short_clips(name, count * each).items())
    for shard in range(count):
        write_tar(f"{name}-{shard}.tar", {key: (samples, key) for key, samples in clips[shard::count]})
    return f"{name}-*.tar"


def compressed(pattern):
    """The same archives, as ones that can only be streamed."""
    for path in Path().glob(pattern):
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    return pattern


def write_talks(count, each, suffix="flac"):
    """Segments of 0.1 to 0.2 s, five to a second. Each one's transcript is its talk and its number."""
    generator, lines = np.random.default_rng(0), []
    for talk in range(count):
        write(f"{talk}.{suffix}", encoded(np.roll(long_speech(each / 5), talk * 999), suffix.upper()))
        for number in range(each):
            span = {"offset": number / 5, "duration": generator.integers(100, 200) / 1000}
            lines.append(json.dumps({"audio_filepath": f"{talk}.{suffix}", "text": f"{talk}-{number}", **span}))
    return write("talks.jsonl", "\n".join(lines))


def configure(*sources, frontend="caiman", **data):
    return write_config(*sources, frontend=frontend, data={"num_workers": 0, **data})


def data_module(*overrides):
    return AudioDataModule("stats.yaml", overrides)


def marks(batch):
    """Equal only for batches that are equal to the bit."""
    return [batch.transcripts, zlib.crc32(batch.features.numpy().tobytes())]


def names(batches):
    """The transcripts, which these corpora make each utterance's name."""
    return [name for batch in batches for name in batch.transcripts]


def noting_model(package=lightning.pytorch, log=None):
    class Noting(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.steps, self.validated = torch.nn.Linear(80, 1), [], []

        def training_step(self, batch, number):
            self.steps.append([self.current_epoch, number, *marks(batch)])
            if log:
                with Path(f"{log}-{self.global_rank}.jsonl").open("a") as file:
                    print(json.dumps(self.steps[-1]), file=file)
            return self.layer(batch.features).mean()

        def validation_step(self, batch, number, dataloader_idx=0):
            if not number and not dataloader_idx:
                self.validated.append(self.current_epoch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-6)

    return Noting()
