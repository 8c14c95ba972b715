"""A resumed run gives the batches of an unbroken one."""

import json
import os
import signal
from collections import Counter
from itertools import islice
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from running import Running, rank_environments, together
from training_runs import QUIET, configure, data_module, marks, names, noting_model, write_archives, write_manifest

from featstats_pl import FeatstatsError
from featstats_pl.data.training.augment import Augmentation

AUGMENTED = {"frontend": {"preset": "caiman", "dither": 1e-3}, "augment": {"speed": {}}}


def mixed_config(**data):
    sources = {"path": write_manifest("a", 30), "weight": 1}, {"path": write_archives("b", 3, 6), "weight": 2}
    configure(*sources, batch_duration=1.5, **AUGMENTED, **data)


def train(checkpoint=None, *callbacks, model=None, overrides=(), **options):
    trainer = lightning.Trainer(callbacks=list(callbacks), **{**QUIET, **options})
    trainer.fit(model := model or noting_model(), data_module(*overrides), ckpt_path=checkpoint)
    return model


class SavesEverywhere(lightning.Callback):
    def __init__(self):
        self.steps_before = {}

    def save(self, trainer, model, hook):
        trainer.save_checkpoint(path := f"{hook}-{len(model.steps)}.ckpt")
        self.steps_before[path] = len(model.steps)

    def on_train_epoch_start(self, trainer, model):
        self.save(trainer, model, "epoch-start")

    def on_train_batch_start(self, trainer, model, *_):
        self.save(trainer, model, "batch-start")

    def on_train_batch_end(self, trainer, model, *_):
        self.save(trainer, model, "batch-end")

    def on_validation_end(self, trainer, model):
        self.save(trainer, model, "validation-end")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch-end")


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3},
        {"max_steps": 9, "limit_val_batches": 0},
        {"max_steps": 9, "val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1},
        {"max_epochs": 3, "limit_train_batches": 2},
    ],
    ids=str,
)
def test_from_a_checkpoint_of_any_hook(options):
    configure(write_manifest("a", 6), batch_size=2, val_sources=[write_manifest("v", 1)], **AUGMENTED)
    whole = train(None, saver := SavesEverywhere(), **options)
    for path, before in saver.steps_before.items():
        if before <= 4:
            resumed = train(path, **options)
            assert resumed.steps == whole.steps[before:], path
            assert set(resumed.validated) >= {epoch for epoch in whole.validated if epoch > whole.steps[before][0]}


@pytest.mark.parametrize("then", [{"max_epochs": 2}, {"max_steps": 10}], ids=str)
def test_an_epoch_that_max_steps_cut_short_is_finished(then):
    configure(write_manifest("a", 10), batch_size=2, val_sources=["a.jsonl"], **AUGMENTED)
    whole = train(max_epochs=2)
    train(max_steps=3).trainer.save_checkpoint("stopped.ckpt")
    model = noting_model()
    model.configure_optimizers = lambda: torch.optim.SGD(  # which makes the loader before the counters are restored
        model.parameters(), 1e-6 / model.trainer.estimated_stepping_batches
    )
    train("stopped.ckpt", model=model, **then)
    assert model.steps == whole.steps[3:] and model.validated == [0, 1]


@pytest.mark.parametrize(("archives", "workers", "workers_after"), [(False, 2, 0), (True, 2, 3), (True, 0, 2)])
def test_a_plain_loop_resumes_with_any_number_of_workers(archives, workers, workers_after):
    mixed_config() if archives else configure(write_manifest("a", 40), batch_duration=1.5, **AUGMENTED)
    loader = data_module(f"data.num_workers={workers}").train_dataloader()
    states, batches = zip(*((json.dumps(loader.state_dict()), marks(batch)) for batch in loader), strict=True)
    resumed = data_module(f"data.num_workers={workers_after}")
    resumed.load_state_dict(json.loads(states[4]))
    again = resumed.train_dataloader()
    assert [marks(batch) for batch in again] == list(batches[5:])
    assert [marks(batch) for batch in again] == [marks(batch) for batch in loader]


def test_nothing_that_was_seen_is_decoded_again(monkeypatch):
    mixed_config()
    loader, decoded, augment = data_module().train_dataloader(), [], Augmentation.__call__
    list(islice(loader, 7))
    (again := data_module().train_dataloader()).load_state_dict(loader.state_dict())
    monkeypatch.setattr(Augmentation, "__call__", lambda *arguments: decoded.append(1) or augment(*arguments))
    assert 0 < len(names(again)) == len(decoded) < 40


def test_other_batch_limits_leave_the_rest_of_the_epoch_the_same():
    configure(write_manifest("a", 20), write_archives("b", 2, 5), batch_size=4)
    seen, state = [], None
    for limit in ("batch_size=4", "batch_duration=1", "batch_size=3"):
        loader = data_module(f"data.{limit}").train_dataloader()
        if state:
            loader.load_state_dict(state)
        seen += names(islice(loader, 2))
        state = loader.state_dict()
    loader.load_state_dict(state)
    assert sorted(seen + names(loader)) == sorted(set(names(loader))) and len(seen) > 12


@pytest.mark.parametrize(("change", "word"), [("data.seed=1", "data.seed"), ("data.max_duration=0.4", "utterances")])
def test_a_position_in_other_data_is_not_applied(change, word, caplog):
    configure(write_manifest("a", 12), batch_size=2)
    train(max_steps=3).trainer.save_checkpoint("stopped.ckpt")
    assert (
        train("stopped.ckpt", overrides=[change], max_epochs=1).steps == train(overrides=[change], max_epochs=1).steps
    )
    assert f"does not apply, since these have changed: {word}." in caplog.text
    with pytest.raises(FeatstatsError, match="its format is 4"):
        data_module().train_dataloader().load_state_dict({"format": 4})


class Dies(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5:
            trainer.strategy.barrier()
            os.killpg(0, signal.SIGKILL)  # this rank's own session, with its workers


def train_on_ranks(ranks, log, checkpoint):
    killed = [ModelCheckpoint(".", "saved", every_n_train_steps=3), Dies()] if log == "killed" else []
    options = {"devices": ranks, "strategy": "ddp", "max_epochs": 2, "enable_checkpointing": bool(killed)}
    model = train(checkpoint, *killed, model=noting_model(log=log), **options)
    assert model.validated == [0, 1]
    model.trainer.strategy.barrier()
    torch.distributed.destroy_process_group()


def steps_on_ranks(ranks, log, checkpoint=None):
    finished = together([Running(train_on_ranks, [ranks, log, checkpoint], env) for env in rank_environments(ranks)])
    assert finished.status == (-signal.SIGKILL if log == "killed" else 0), finished.said
    return [list(map(json.loads, Path(f"{log}-{rank}.jsonl").read_text().splitlines())) for rank in range(ranks)]


def test_a_killed_run_on_two_ranks_resumes_on_two_and_on_others():
    mixed_config(num_workers=2, val_sources=[write_manifest("v", 3)])
    whole, killed = steps_on_ranks(2, "whole"), steps_on_ranks(2, "killed")
    assert killed == [steps[:5] for steps in whole] and whole[0][5][0] == 0
    assert steps_on_ranks(2, "resumed", "saved.ckpt") == [steps[3:] for steps in whole]

    def drawn(of_ranks, epoch):
        return Counter(name for steps in of_ranks for step in steps if step[0] == epoch for name in step[2])

    for elsewhere in (steps_on_ranks(3, "three", "saved.ckpt"), [(alone := train("saved.ckpt", max_epochs=2)).steps]):
        assert drawn(elsewhere, 0) == drawn([steps[3:] for steps in whole], 0)
        assert drawn(elsewhere, 1) == drawn(whole, 1)
    assert alone.validated == [0, 1]
