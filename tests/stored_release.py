"""The corpus and the commands behind data/release-N. To store a release's files, run this with that release installed.

Fingerprints of format versions 1 and 2 hold absolute paths and times of change. So the corpus is always found under
/proc/self/cwd, whichever folder that is, and has fixed times.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import yaml

HERE = "/proc/self/cwd/corpus"
FRONT_END = """import torch


class Front(torch.nn.Module):
    def forward(self, samples):
        return samples.unfold(0, 4, 160) * 3
"""
MEL = {"preset": "caiman", "n_mels": 8}


def config(*sources, frontend=MEL, data=(), **sections):
    sources = [{**one, "path": f"{HERE}/{one['path']}"} for one in sources]
    return {"data": {"sources": sources, "num_workers": 0, **dict(data)}, "frontend": frontend, **sections}


KALDI, TARS = {"path": "kaldi"}, {"path": "tars/*.tar"}
CONFIGS = {
    "mixed": config(TARS, {"path": "clips"}, {"path": "nemo.jsonl"}),
    "grouped": config(KALDI, stats={"group_by": "speaker"}, data={"max_transcript_len": 30, "max_duration": 0.9}),
    "resampled": config({"path": "clips"}, frontend={**MEL, "sample_rate": 8000}),
    "module": config({"path": "clips"}, frontend={"class_path": "front.Front"}),
    "arrays": config({"path": "arrays"}, frontend=None),
    "tokens": config({"path": "arrays"}, frontend=None, stats={"tokens": {"column": 1}}),
    "parts": config(KALDI, TARS, stats={"group_by": "speaker"}),
    "dump": config(KALDI, dump={"shards": 2}),
    # From format version 2 on:
    "weighted": config({**TARS, "weight": 1}, {"path": "list.txt", "weight": 3}, data={"exclude": "exclude.txt"}),
    "listed": config({"path": "list.txt"}, data={"batch_size": 2}),
    "stopped": config({"path": "list.txt"}),
    "stopped-dump": config({"path": "list.txt"}),
}
LISTED = [f"{HERE}/clips/r{n}.flac" for n in (0, 1, 2, 3, 4)] * 6 + [f"{HERE}/late.flac"]


def write_corpus():
    """And the configs, in the working directory."""
    for folder in ("tars", "clips", "kaldi", "arrays"):
        Path("corpus", folder).mkdir(parents=True)
    for shard in sorted(Path(__file__).parents[1].glob("examples/speech/*.tar")):
        shutil.copy(shard, "corpus/tars")
    with tarfile.open("corpus/tars/synthetic-000.tar") as tar:
        members = [member for member in tar if member.name.endswith(".flac")][:6]
        for number, member in enumerate(members):
            Path(f"corpus/clips/r{number}.flac").write_bytes(tar.extractfile(member).read())
    shutil.copy("corpus/clips/r5.flac", "corpus/late.flac")
    Path("exclude.txt").write_text(f"{HERE}/late.flac\n")
    segments = [(f"r{n % 6}-{n}", n % 6, n // 6 * 0.5, n // 6 * 0.5 + 0.4 + n % 4 * 0.2) for n in range(12)]
    nemo = [{"audio_filepath": f"{HERE}/clips/r{n}.flac", "duration": 1.0, "offset": 0.2, "text": "a"} for n in (0, 1)]
    for name, lines in {
        "kaldi/wav.scp": [f"r{n} {HERE}/clips/r{n}.flac" for n in range(6)],
        "kaldi/segments": [f"{name} r{n} {start:.2f} {end:.2f}" for name, n, start, end in segments],
        "kaldi/utt2spk": [f"{name} s{n % 2}" for name, n, *_ in segments],
        "kaldi/text": [f"{name} {'word ' * 2 * n}" for name, n, *_ in segments],
        "list.txt": LISTED,
        "nemo.jsonl": [json.dumps(line) for line in nemo],
    }.items():
        Path("corpus", name).write_text("".join(f"{line}\n" for line in lines))
    for number in range(5):
        np.save(f"corpus/arrays/{number}.npy", (np.arange(30 * (number + 1), dtype="f4") % 7).reshape(-1, 3))
    for path in Path("corpus").rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))
    Path("front.py").write_text(FRONT_END)
    for name, settings in CONFIGS.items():
        rest = {"output": {"dir": name}, "trainer": {"accelerator": "cpu"}}
        Path(f"{name}.yaml").write_text(yaml.safe_dump({**settings, **rest}))


def tiny_model():
    import lightning
    import torch

    from train_hooks import Normalize

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.normalize, self.layer = Normalize(), torch.nn.Linear(8, 1)

        def training_step(self, batch, _):
            features, lengths, _, _ = batch
            return self.layer(self.normalize(features, lengths)).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    return Model()


def train(epochs, checkpoint=None, name="mixed", overrides=("data.batch_size=13",), steps=-1):
    import lightning

    from featstats_pl import AudioDataModule
    from train_hooks import StatsCallback

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    limits = {"max_epochs": epochs, "max_steps": steps}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[StatsCallback()], **limits, **quiet)
    trainer.fit(tiny_model(), AudioDataModule(f"{name}.yaml", overrides), ckpt_path=checkpoint)
    return trainer


def store(target):
    os.chdir(tempfile.mkdtemp())
    write_corpus()

    def run(name, *more):
        command = "dump" if name.endswith("dump") else "fit"
        return subprocess.run([sys.executable, "-m", "featstats_pl", command, "--config", f"{name}.yaml", *more])

    for name in CONFIGS:
        if name.startswith("stopped"):  # by a file that is missing for the moment
            os.rename("corpus/late.flac", "away")
            assert run(name).returncode == 1
            os.rename("away", "corpus/late.flac")
        elif name == "parts":
            for part in range(2):
                run(name, "--part", f"{part}/2").check_returncode()
        else:
            run(name).check_returncode()
    train(epochs=1).save_checkpoint(target / "model.ckpt")
    train(epochs=1, name="listed", overrides=(), steps=5).save_checkpoint(target / "inside-epoch.ckpt")
    for name in CONFIGS:
        shutil.copytree(name, target / name, ignore=shutil.ignore_patterns("report.html", "lock"))


if __name__ == "__main__":
    store(Path(sys.argv[1]).absolute())
