"""The data module and the training hooks beside Lightning's other loops, callbacks and strategies."""

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from running import Running, rank_environments, stats
from training_runs import QUIET, configure, data_module, names, noting_model, write_manifest

from train_hooks import Features, Normalize, StatsCallback


def normalizing_model():
    model = noting_model()
    model.normalize = Normalize()
    model.lr = 1e-6
    model.training_step = lambda batch, *_: model.layer(model.normalize(batch.features, batch.lengths)).square().mean()
    return model


@pytest.mark.parametrize("loop", ["validate", "test", "predict"])
def test_the_training_loader_works_in_any_loop(loop):
    class Seeing(lightning.LightningModule):
        def validation_step(self, batch, number):
            seen.append(batch)

        test_step = predict_step = validation_step

    configure(write_manifest("a", 7), batch_size=2)
    trainer, loader = lightning.Trainer(**QUIET), data_module().train_dataloader()
    for _ in range(2):
        seen = []
        getattr(trainer, loop)(Seeing(), dataloaders=loader)
        assert sorted(names(seen)) == [f"a{n:03}" for n in range(7)]


@pytest.mark.parametrize("name", ["EMAWeightAveraging", "StochasticWeightAveraging"])
def test_averaged_weights_keep_the_statistics(name):
    if not hasattr(lightning.pytorch.callbacks, name):
        pytest.skip("this Lightning has none")
    configure(write_manifest("a", 6), batch_size=2)
    arguments = {} if name.startswith("EMA") else {"swa_lrs": 1e-6, "swa_epoch_start": 1, "device": None}
    averaging, model = getattr(lightning.pytorch.callbacks, name)(**arguments), normalizing_model()
    trainer = lightning.Trainer(max_epochs=2, callbacks=[averaging, StatsCallback()], **QUIET)
    trainer.fit(model, data_module())
    trainer.save_checkpoint("last.ckpt")
    saved = torch.load("last.ckpt", weights_only=False)["state_dict"]["normalize.mean"]
    for mean in (model.normalize.mean, saved):
        np.testing.assert_array_equal(mean, np.float32(stats()["mean"]))


def test_the_tuner_trains_with_the_statistics():
    configure(write_manifest("a", 6), batch_size=2)
    model, data = normalizing_model(), data_module()
    trainer = lightning.Trainer(max_epochs=5, callbacks=[StatsCallback()], **QUIET)
    found = Tuner(trainer).lr_find(model, data, num_training=4, update_attr=False, early_stop_threshold=None)
    assert len(found.results["loss"]) >= 3
    trainer.fit(model, data)
    np.testing.assert_array_equal(model.normalize.mean, np.float32(stats()["mean"]))


def under_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.features = Features({"preset": "kaldi", "cepstra": 13, "deltas": 1})
            self.features.normalize.set_statistics(np.linspace(-20.3, 7.7, 26), np.linspace(0.1, 9, 26))
            self.layer = torch.nn.Linear(1, 1)

        def forward(self):
            return self.features(waveforms)[0]

    torch.distributed.init_process_group("gloo")
    waveforms, model = 0.1 * torch.randn(1, 4000), Model()
    expected, mean = model(), model.features.normalize.mean.clone()
    low = MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    sharded = FullyShardedDataParallel(model, mixed_precision=low, device_id=torch.device("cpu"))
    assert torch.equal(sharded(), expected)
    saved = sharded.state_dict()
    assert torch.equal(saved["features.normalize.mean"], mean)
    sharded.load_state_dict(saved)
    assert torch.equal(sharded(), expected)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="its FSDP needs a GPU")
def test_fsdp_in_low_precision_rounds_nothing():
    Running(under_fsdp, [], rank_environments(1)[0]).wait().ok()
