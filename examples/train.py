"""Trains a tiny CTC model on the bundled speech. From the project's root: python examples/train.py [key=value ...]"""

import sys

import lightning as L
import torch
from torch import nn

from featstats_pl import AudioDataModule
from train_hooks import BlendSchedule, Normalize, SpecAugment, StatsCallback

LETTERS = "- abcdefghijklmnopqrstuvwxyz"  # the first is CTC's blank


class TinyRecognizer(L.LightningModule):
    def __init__(self, spec_augment: SpecAugment, bins: int = 80) -> None:
        super().__init__()
        self.normalize = Normalize()  # StatsCallback fills it
        self.spec_augment = spec_augment
        self.layers = nn.Sequential(nn.Conv1d(bins, 64, 9, padding=4), nn.GELU(), nn.Conv1d(64, len(LETTERS), 1))

    def training_step(self, batch, _):
        features, lengths, transcripts, _ids = batch
        features = self.spec_augment(self.normalize(features, lengths), lengths)
        scores = self.layers(features.transpose(1, 2)).log_softmax(dim=1).permute(2, 0, 1)
        targets = torch.tensor([LETTERS.index(letter) for letter in "".join(transcripts)], device=self.device)
        loss = nn.functional.ctc_loss(scores, targets, lengths, torch.tensor([len(text) for text in transcripts]))
        self.log("loss", loss, prog_bar=True, batch_size=len(lengths))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def train(overrides: list[str]) -> tuple[TinyRecognizer, AudioDataModule]:
    data = AudioDataModule.from_config("configs/stats.yaml", overrides)
    model = TinyRecognizer(SpecAugment.from_config(data.config))
    trainer = L.Trainer(
        **data.config.trainer.model_dump(),
        max_epochs=3,
        callbacks=[StatsCallback(), BlendSchedule(start_step=2, end_step=6)],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, data)
    return model, data


if __name__ == "__main__":
    train(sys.argv[1:])
