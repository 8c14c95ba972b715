"""What would make training differ from its statistics, or from an unbroken run, is refused or named."""

import lightning
import numpy as np
import pytest
import torch
from running import Running, rank_environments, together
from training_runs import QUIET, configure, data_module, noting_model, write_manifest

from featstats_pl import AudioDataModule, FeatstatsError
from train_hooks import Features, StatsCallback


def read_a_loader_that_was_made_early():
    loader = data_module().train_dataloader()
    torch.distributed.init_process_group("gloo")
    with pytest.raises(FeatstatsError, match="before DDP started"):
        next(iter(loader))
    torch.distributed.barrier()


def set_up_with_a_resampler_for_each_rank():
    torch.distributed.init_process_group("gloo")
    data = data_module(f"frontend.resampler={('soxr', 'dali')[torch.distributed.get_rank()]}")
    with pytest.raises(FeatstatsError, match="different front ends"):
        data.setup("fit")
    torch.distributed.barrier()


@pytest.mark.parametrize("on_each_rank", [read_a_loader_that_was_made_early, set_up_with_a_resampler_for_each_rank])
def test_ranks_that_would_train_wrongly_are_refused(on_each_rank):
    configure(write_manifest("a", 8))
    together([Running(on_each_rank, [], env) for env in rank_environments(2)]).ok()


@pytest.mark.parametrize("in_the_model", [0.0, 1e-3])
def test_dither_in_both_the_loader_and_the_model_is_refused(in_the_model):
    configure(write_manifest("a", 8), frontend={"preset": "caiman", "dither": 1e-3}, waveforms=True)
    model = noting_model()
    model.features = Features({"preset": "caiman", "dither": in_the_model})
    trainer = lightning.Trainer(max_epochs=0, callbacks=[StatsCallback()], **QUIET)
    if in_the_model:
        with pytest.raises(FeatstatsError, match="Both the loader and the model"):
            trainer.fit(model, data_module())
    else:
        trainer.fit(model, data_module())
        assert len(model.features.normalize.mean) == 80


def test_resuming_a_wrapped_loader_names_the_batches_that_it_misses(caplog):
    class Wrapping(AudioDataModule):
        def train_dataloader(self):
            return {"speech": super().train_dataloader()}

    def train(checkpoint, **limit):
        model, trainer = noting_model(), lightning.Trainer(**limit, **QUIET)
        model.training_step = lambda batch, *_: model.layer(batch["speech"].features).mean()
        trainer.fit(model, Wrapping("stats.yaml"), ckpt_path=checkpoint)
        return trainer

    configure(write_manifest("a", 12), batch_size=2)
    train(None, max_steps=2).save_checkpoint("cut.ckpt")
    train("cut.ckpt", max_epochs=2)
    assert "its last 4 batches are missed" in caplog.text


@pytest.mark.parametrize("widths", [(4, 1), (1, 4)])
def test_stored_features_of_two_widths_are_refused_and_never_broadcast(widths):
    for number, width in enumerate(widths):
        np.save(f"{number}.npy", np.ones((5 + number, width), np.float32))
    configure({"path": "*.npy", "feature_axis": -1}, frontend=None, batch_size=2)
    with pytest.raises(FeatstatsError, match=r"differ in width: .*0\.npy has .* but .*1\.npy"):
        list(data_module().train_dataloader())
