"""StatsModule under a stock Trainer, and fit() in a script and in a notebook."""

import csv
import importlib
import json
import os
import signal
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from running import (
    Running,
    fit,
    free_port,
    rank_environments,
    start_python,
    stats,
    together,
    visible_files,
    wait_for,
    write_config,
)
from samples import assert_caiman, write

import featstats_pl
from featstats_pl import AudioDataModule, FeatstatsError, StatsModule

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


def as_stats(result):
    return {"utterances": result.utterances, "frames": result.frames, "mean": result.mean, "var": result.var}


def validate(package, options):
    trainer = importlib.import_module(package).Trainer(**{**QUIET, **options})
    trainer.validate(module := StatsModule("stats.yaml"))
    Path(f"rank-{trainer.global_rank}.json").write_text(json.dumps(as_stats(module.result), default=list))


@pytest.mark.parametrize(
    ("package", "precision", "arrangement", "ranks"),
    [
        ("lightning.pytorch", "bf16-true", "device", 4),  # one rank has no shard
        ("pytorch_lightning", "bf16-mixed", "device", 2),
        ("lightning.pytorch", "64-true", "workers", 2),
    ],
)
def test_a_stock_trainer_counts_once_on_uneven_ranks(shards, package, precision, arrangement, ranks):
    write_config("shard-*.tar", data={"frontend_on": arrangement, "num_workers": ranks % 3 // 2})
    options = {"devices": ranks, "strategy": "ddp", "precision": precision, "use_distributed_sampler": True}
    together([Running(validate, [package, options], env) for env in rank_environments(ranks)]).ok()
    for found in (stats(), *(json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(ranks))):
        assert_caiman(found, shards)


def test_lightnings_own_launcher_and_logger(shards):
    write_config("shard-*.tar", data={"num_workers": 1})
    script = (
        "import lightning, featstats_pl\n"
        "logger = lightning.pytorch.loggers.CSVLogger('logs')\n"
        "trainer = lightning.Trainer(accelerator='cpu', devices=2, strategy='ddp', logger=logger)\n"
        "trainer.validate(featstats_pl.StatsModule('stats.yaml'))\n"
    )
    start_python(write("script.py", script), env={"MASTER_PORT": str(free_port())}).wait().ok()
    assert_caiman(stats(), shards)
    *_, row = csv.DictReader(next(Path("logs").rglob("metrics.csv")).open())
    assert (int(row["stats/utterances"]), int(row["stats/frames"])) == (11, stats()["frames"])
    assert float(row["stats/times_real_time"]) > 0


@pytest.mark.parametrize("limit", [{"limit_val_batches": 1}, {"limit_val_batches": 0}, {"fast_dev_run": True}])
def test_a_trainer_that_would_stop_early_is_refused(clips, limit):
    write_config("speech")
    with pytest.raises(FeatstatsError, match="max_utterances"):
        validate("lightning.pytorch", limit)
    assert not visible_files()


def expect_failure(words):
    with pytest.raises(FeatstatsError, match=words):
        validate("lightning.pytorch", {"devices": 2, "strategy": "ddp"})


@pytest.mark.parametrize("fault", ["bad item", "rank 0 cannot write"])
def test_a_failure_on_one_rank_raises_on_all(clips, fault):
    write_config("speech", data={"num_workers": 0})
    write("speech/bad.flac" if fault == "bad item" else "out/melvars.pt/file", b"not audio")
    words = "bad.flac" if fault == "bad item" else "melvars.pt"
    together([Running(expect_failure, [words], env) for env in rank_environments(2)]).ok()


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_under_a_stock_trainer_is_no_success(clips, ranks):
    write("wav.scp", "".join(f"u{n} touch reading; sleep 0.2; cat speech/u{n % 11:02}.flac |\n" for n in range(200)))
    write_config({"path": "wav.scp", "allow_pipes": True}, data={"num_workers": 1})
    options = {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"}
    running = [Running(validate, ["lightning.pytorch", options], env) for env in rank_environments(ranks)]
    wait_for(Path("reading").exists)
    os.kill(running[0].pid, signal.SIGTERM)
    finished = together(running)
    assert finished.status != 0 and "SIGTERM" in finished.said and not visible_files()


def process_state():
    return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), torch.backends.cudnn.allow_tf32


def test_fit_raises_and_can_be_called_again(clips):
    write_config("speech", data={"num_workers": 1})
    before = process_state()
    write("speech/bad.flac", b"not audio")
    with pytest.raises(FeatstatsError, match=r"bad\.flac"):
        featstats_pl.fit("stats.yaml")
    result = featstats_pl.fit("stats.yaml", ["data.on_error=skip"])
    assert_caiman(as_stats(result), clips)
    np.testing.assert_array_equal(result.mean, stats()["mean"])
    assert before == process_state()


def test_fit_in_a_notebook_kernel_on_two_ranks_and_interrupted(clips):
    from jupyter_client.manager import start_new_kernel

    write_config("speech", data={"num_workers": 1})
    write("slow/wav.scp", "u touch reading; sleep 100 |\n")
    manager, client = start_new_kernel(cwd=os.getcwd())

    def run(code):
        # By default a kernel aborts the requests that come just after an error.
        reply = client.execute_interactive(code, stop_on_error=False, timeout=200, output_hook=lambda message: None)
        return reply["content"]

    try:
        run("import featstats_pl")
        assert run("result = featstats_pl.fit('stats.yaml', ['trainer.devices=2'])")["status"] == "ok"
        assert_caiman(stats(), clips)
        assert run("featstats_pl.fit('stats.yaml', ['data.max_duration=0.1'])")["ename"] == "FeatstatsError"
        slow = "featstats_pl.fit('stats.yaml', ['data.sources=[{path: slow, allow_pipes: true}]'])"
        asked = client.execute(slow, stop_on_error=False)
        wait_for(Path("reading").exists)
        os.kill(manager.provisioner.pid, signal.SIGINT)
        reply = client.get_shell_msg(timeout=60)
        assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (asked, "KeyboardInterrupt")
        assert run("assert featstats_pl.fit('stats.yaml').frames == result.frames")["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_read_that_never_ends_is_named_and_can_be_given_up(clips):
    os.mkfifo("stuck.wav")
    write("list.txt", "\n".join(["stuck.wav", *(f"speech/u{n:02}.flac" for n in range(11))]))
    write_config("list.txt", data={"read_timeout": 1.5, "on_error": "skip", "num_workers": 1})
    assert "Still waiting for" in Running(fit_naming_stalls_early, []).wait().ok().said
    assert_caiman(stats(), clips)
    assert "read_timeout" in stats()["skips"][0]["reason"] and stats()["skips"][0]["id"] == "stuck.wav"


def fit_naming_stalls_early():
    from featstats_pl.cli import main
    from featstats_pl.data import stalls

    stalls.NAMED_AFTER_SECONDS = 0.6
    return main(["fit", "--config", "stats.yaml"])


class Augmenting(AudioDataModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch._replace(features=batch.features + 1)


@pytest.mark.parametrize("given", ["argument", "datamodule", "both", "config and datamodule"])
def test_it_reads_the_training_data_of_a_data_module(clips, given):
    training_only = {"val_sources": ["absent"], "augment": {"speed": {}}, "num_workers": 0}
    write_config("speech", frontend={"preset": "caiman", "dither": 0.1}, data=training_only)
    data = Augmenting("stats.yaml")
    module = StatsModule({"argument": data, "datamodule": None, "both": data}.get(given, "stats.yaml"))
    lightning.Trainer(**QUIET).validate(module, datamodule=None if given == "argument" else data)
    assert_caiman(as_stats(module.result), clips)
    assert_caiman(stats(), clips)
    fit().ok()  # another process finds the folder free


def test_a_second_pass_of_one_module_sees_new_files(clips):
    write_config("speech", data={"num_workers": 0})
    module, trainer = StatsModule(AudioDataModule("stats.yaml")), lightning.Trainer(**QUIET)
    trainer.validate(module)
    os.remove("speech/u00.flac")
    trainer.validate(module)
    assert_caiman(as_stats(module.result), clips[1:])


def test_it_reads_the_users_own_data_module():
    frames = torch.arange(24.0).reshape(4, 3, 2)

    class Own(lightning.LightningDataModule):
        def setup(self, stage):
            self.items = [(one, 3) for one in frames] if stage == "fit" else None

        def train_dataloader(self):
            return torch.utils.data.DataLoader(self.items, 3, drop_last=True)

    module = StatsModule({"data": {"batch": {"values": 0, "lengths": 1, "layout": "BTD"}}})
    lightning.Trainer(**QUIET).validate(module, datamodule=Own())
    np.testing.assert_allclose(module.result.mean, frames.mean((0, 1)))


def test_unclear_data_is_refused_and_the_folder_stays_free(clips):
    write_config("speech", data={"num_workers": 0})
    other = AudioDataModule("stats.yaml", ["data.max_duration=1"])
    for module, arguments, words in (
        (StatsModule(), {}, "has no data"),
        (StatsModule("stats.yaml"), {"datamodule": other}, r"differ in data\.max_duration"),
        (StatsModule("stats.yaml"), {"dataloaders": []}, "compute_stats"),
        (StatsModule("stats.yaml"), {"datamodule": lightning.LightningDataModule()}, "leave datamodule= out"),
    ):
        with pytest.raises(FeatstatsError, match=words):
            lightning.Trainer(**QUIET).validate(module, **arguments)
    assert not visible_files()
    fit().ok()
