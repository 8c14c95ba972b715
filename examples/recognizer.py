"""A small CTC recogniser: statistics, training and a character error rate. After a kill, the same command resumes.

python examples/recognizer.py TRAIN TEST --devices 2    # folders of audio, with a.txt beside a.flac
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torchmetrics.text import CharErrorRate

from featstats_pl import AudioDataModule
from featstats_pl.data.batch import Batch
from train_hooks import Features, StatsCallback

LETTERS = "_ 'abcdefghijklmnopqrstuvwxyz"  # the first is CTC's blank
FRONTEND = {"preset": "kaldi", "n_mels": 40, "stack_frames": 3, "stack_stride": 2}  # 120 values every 20 ms


def tokenize(text: str) -> list[int]:
    return [LETTERS.index(letter) for letter in text.lower() if letter in LETTERS[1:]]


def spell(tokens: Tensor) -> str:
    return "".join(LETTERS[token] for token in tokens.tolist() if token)


class Recognizer(L.LightningModule):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.features = Features(FRONTEND)  # StatsCallback gives it the statistics
        self.layers = nn.ModuleList(nn.Conv1d(size, width, 5, padding=2) for size in (120, width, width))
        self.output = nn.Linear(width, len(LETTERS))
        self.error_rate = CharErrorRate()

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        hidden, frames = self.features(waveforms, lengths)
        real = torch.arange(hidden.shape[1], device=hidden.device) < frames[:, None]
        for layer in self.layers:  # padding stays zero, so a transcript does not depend on the rest of its batch
            hidden = layer(hidden.mT).relu().mT * real[..., None]
        return self.output(hidden).log_softmax(-1), frames

    def training_step(self, batch: Batch, _: int) -> Tensor:
        scores, frames = self(batch.features, batch.lengths)
        scores = scores.transpose(0, 1)
        loss = nn.functional.ctc_loss(scores, batch.targets, frames, batch.target_lengths, zero_infinity=True)
        self.log("loss", loss, prog_bar=True, batch_size=len(frames))
        return loss

    def test_step(self, batch: Batch, _: int) -> None:
        scores, frames = self(batch.features, batch.lengths)
        for best, count, target, repeated in zip(scores.argmax(-1), frames, batch.targets, batch.repeated, strict=True):
            if not repeated:  # it only fills this rank's step, and is scored elsewhere
                self.error_rate.update(spell(best[:count].unique_consecutive()), spell(target))

    def on_test_epoch_end(self) -> None:
        self.print(f"Character error rate: {self.error_rate.compute():.2%}")  # sums errors and letters over the ranks

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--output", type=Path, default="recognizer")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=20, help="steps")
    args, overrides = parser.parse_known_args()  # the rest is key=value, for the config
    sources = {"sources": [args.train], "test_sources": [args.test]}
    loading = {"batch_duration": 8, "waveforms": True, "tokenizer": "recognizer.tokenize"}
    output = {"dir": str(args.output / "stats")}
    data = AudioDataModule({"data": sources | loading, "frontend": FRONTEND, "output": output}, overrides)

    L.seed_everything(0)
    model = Recognizer()
    saving = ModelCheckpoint(args.output, "{step:09}", every_n_train_steps=args.save_every)
    callbacks = [StatsCallback(), saving]
    trainer = L.Trainer(devices=args.devices, max_epochs=args.epochs, callbacks=callbacks, logger=False)
    latest = max(args.output.glob("step=*.ckpt"), default=None)
    trainer.fit(model, data, ckpt_path=latest)  # goes on with the batch after the checkpoint's
    trainer.test(model, data, verbose=False)


if __name__ == "__main__":
    main()
