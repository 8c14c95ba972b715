"""`AudioDataModule` as a training data module."""

import json
from collections import Counter
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from running import Running, fit, rank_environments, stats, together, write_config
from samples import assert_moments, caiman_features, encoded, long_speech, speech, write, write_clips

from featstats_pl import AudioDataModule, FeatstatsError
from featstats_pl.config.augment import Augment
from featstats_pl.config.frontend import WaveformOptions
from featstats_pl.data.training.augment import Augmentation

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def utterances(loader):
    return {
        name: one[:length].numpy()
        for features, lengths, _, ids in loader
        for one, length, name in zip(features, lengths, ids, strict=True)
    }


def order(loader):
    return [name for batch in loader for name in batch.ids]


@pytest.mark.parametrize("workers", [0, 2])
def test_one_unaugmented_epoch_gives_the_passs_statistics(clips, shards, workers):
    write("speech/bad.wav", b"not audio")
    write("speech/short.wav", encoded(np.zeros(100), "WAV"))
    data = {"max_duration": 3.2, "max_transcript_len": 80, "on_error": "skip", "batch_size": 3, "num_workers": workers}
    write_config("speech", "shard-*.tar", data=data)
    fit(ranks=2).ok()
    loader = AudioDataModule.from_config("stats.yaml").train_dataloader()
    assert stats()["filtered"] > 3 and len(order(loader)) == stats()["utterances"]
    assert_moments(stats(), list(utterances(loader).values()), 1e-9)


def test_a_batch_holds_padded_features_lengths_transcripts_and_ids(shards):
    write_config("shard-*.tar", data={"batch_size": 4, "num_workers": 0})
    batches = list(loader := AudioDataModule.from_config("stats.yaml").train_dataloader())
    assert len(batches) == len(loader) == 3
    for features, lengths, transcripts, ids in batches:
        assert features.dtype == torch.float32 and features.shape == (len(ids), lengths.max(), 80)
        for one, length, text, name in zip(features, lengths, transcripts, ids, strict=True):
            np.testing.assert_allclose(one[:length], caiman_features(shards[int(name[1:])]), atol=5e-3)
            assert text == "x" * 10 * int(name[1:]) and not one[length:].any()


def test_shuffling_is_seeded_changes_each_epoch_and_keeps_lengths_together():
    generator = np.random.default_rng(0)
    write_clips("speech", [speech(n)[: generator.integers(1000, 20000)] for n in range(96)])
    write_config("speech", data={"batch_size": 8, "num_workers": 0, "val_sources": ["speech"]})
    data = AudioDataModule.from_config("stats.yaml")
    loader = data.train_dataloader()
    first, second = order(loader), order(loader)
    assert first != second and sorted(first) == sorted(second)
    assert order(AudioDataModule.from_config("stats.yaml").train_dataloader()) == first
    assert order(AudioDataModule.from_config("stats.yaml", ["data.seed=1"]).train_dataloader()) != first
    assert np.mean([batch.lengths.float().mean() / batch.lengths.max() for batch in loader]) > 0.85
    assert order(validation := data.val_dataloader()) == order(validation)


def test_augmentation_and_dither_reach_training_but_not_validation(clips):
    augment = {"speed": {"min_rate": 1.25, "max_rate": 1.25}}
    data = {"val_sources": ["speech"], "augment": augment, "num_workers": 0}
    write_config("speech", frontend={"preset": "caiman", "dither": 0.01}, data=data)
    module = AudioDataModule.from_config("stats.yaml")
    trained, validated = utterances(module.train_dataloader()), utterances(module.val_dataloader())
    for number, clip in enumerate(clips):
        name = f"speech/u{number:02}.flac"
        np.testing.assert_allclose(validated[name], caiman_features(clip), atol=5e-3)
        assert len(trained[name]) == pytest.approx(len(validated[name]) / 1.25, abs=1.5)
        assert np.median(trained[name][-5:]) > np.median(validated[name][-5:]) + 4


def augmented(samples, **augment):
    return Augmentation(Augment(**augment), WaveformOptions())(samples, [0])


@pytest.mark.parametrize("noise_seconds", [0.3, 30])
def test_noise_is_added_at_the_ratio_asked_for(noise_seconds):
    write("noise/a.wav", encoded(long_speech(noise_seconds)[::-1], "WAV", 22050))
    clip = speech(0)
    added = augmented(clip, noise={"path": "noise", "min_snr_db": 12, "max_snr_db": 12, "p": 1}) - clip
    assert 10 * np.log10(np.sum(clip**2) / np.sum(added**2)) == pytest.approx(12, abs=0.01)
    np.testing.assert_array_equal(augmented(clip, noise={"path": "noise", "p": 0}), clip)


def test_trimming_takes_the_silent_ends_only():
    tone = np.sin(np.arange(8000, dtype=np.float32))
    trimmed = augmented(
        np.concatenate([np.zeros(20000, "f4"), tone, np.zeros(9000, "f4"), tone, tone[:9000] * 1e-4]), trim_silence={}
    )
    assert 25000 <= len(trimmed) <= 25000 + 2 * 2048


def test_a_bad_item_in_a_worker_is_named(clips):
    write("speech/bad.wav", b"not audio")
    with pytest.raises(FeatstatsError, match=r"bad\.wav"):
        list(AudioDataModule.from_config(write_config("speech", data={"num_workers": 1})).train_dataloader())


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen, self.validated = torch.nn.Linear(80, 1), {}, 0

    def training_step(self, batch, _):
        self.seen.setdefault(self.current_epoch, []).append(batch.ids)
        return self.layer(batch.features).mean()

    def validation_step(self, batch, _):
        self.validated += 1
        self.log("steps", 1.0, sync_dist=True, on_step=True, batch_size=1)  # hangs unless the ranks keep in step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def train_on_ranks(ranks):
    model = Recorder()
    trainer = lightning.Trainer(devices=ranks, strategy="ddp", max_epochs=2, enable_checkpointing=False, **QUIET)
    trainer.fit(model, AudioDataModule.from_config("stats.yaml"))
    assert model.validated
    Path(f"seen-{trainer.global_rank}.json").write_text(json.dumps(model.seen))
    trainer.strategy.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("batch_size", "workers", "spoilt"), [(2, 2, False), (1, 0, False), (2, 0, True)])
def test_every_rank_takes_the_same_number_of_steps(shards, batch_size, workers, spoilt):
    for number in range(14 if spoilt else 0):
        write(f"bad/{number}.wav", b"not audio")
    data = {"batch_size": batch_size, "num_workers": workers, "on_error": "skip", "val_sources": ["shard-1.tar"]}
    write_config("shard-*.tar", *["bad"] * spoilt, data=data)
    together([Running(train_on_ranks, [3], env) for env in rank_environments(3)]).ok()
    seen = [json.loads(Path(f"seen-{rank}.json").read_text()) for rank in range(3)]
    for epoch in ("0", "1"):
        assert {len(of_rank[epoch]) for of_rank in seen} == {-(-(11 + 14 * spoilt) // (3 * batch_size))}
        counts = Counter(name for of_rank in seen for batch in of_rank[epoch] for name in batch)
        assert set(counts) == {f"u{n}" for n in range(11)}
        assert spoilt or counts.total() == (12 if batch_size == 1 else 11)


def test_a_resumed_run_shuffles_as_the_uninterrupted_one(clips):
    write_config("speech", data={"batch_size": 2, "num_workers": 0})

    def train(epochs, checkpoint=None):
        trainer = lightning.Trainer(max_epochs=epochs, limit_val_batches=0, **QUIET)
        trainer.fit(model := Recorder(), AudioDataModule.from_config("stats.yaml"), ckpt_path=checkpoint)
        return model.seen, trainer.checkpoint_callback.best_model_path

    whole, _ = train(4)
    assert train(4, train(2)[1])[0] == {2: whole[2], 3: whole[3]} and whole[2] != whole[3]
