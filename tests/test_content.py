"""An input is its content: replaced files show, and moved ones do not."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import test_sources
from reading import plan_of
from running import Running, cli, fit, stats, write_config
from samples import assert_caiman, caiman_features, encoded, on_grid, speech, write, write_clips, write_tar
from test_resume import reads, reused, slow  # noqa: F401
from test_sources import json_lines
from test_train_hooks import train

from featstats_pl import AudioDataModule, FeatstatsError
from featstats_pl.data.reader import Reader
from featstats_pl.data.task import Task
from featstats_pl.sources.kinds import SOURCES
from train_hooks import StatsCallback

CLIPS = [speech(number)[:16000] for number in range(24)]
QUIETER = [on_grid(CLIPS[0] / 8), *CLIPS[1:]]


def write_wavs(clips):
    """All of one size, and each keeps its time of change, as after `cp -p`."""
    for number, clip in enumerate(clips):
        os.utime(write(f"audio/{number}.wav", encoded(clip, "WAV")), (1e9, 1e9))
    time.sleep(0.03)  # so that their stamps are trusted
    return [f"audio/{number}.wav" for number in range(len(clips))]


def parquet_of_paths(paths):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"audio": paths}), "rows.parquet")
    return "rows.parquet"


NAMING = {
    "folder": lambda paths: "audio",
    "list": lambda paths: write("list.txt", "\n".join(paths)),
    "nemo": lambda paths: write("m.jsonl", json_lines({"audio_filepath": one, "duration": 1.0} for one in paths)),
    "parquet": parquet_of_paths,
    "commands": lambda paths: {
        "path": write("wav.scp", "".join(f"u{n} cat {one} |\n" for n, one in enumerate(paths))),
        "allow_pipes": True,
    },
}


@pytest.mark.parametrize("kind", NAMING)
def test_replaced_audio_is_noticed_and_costs_only_its_shard(kind):
    write_config(NAMING[kind](write_wavs(CLIPS)), data={"num_workers": 0})
    fit().ok()
    cli("check", "out").ok()
    write_wavs(QUIETER)
    cli("check", "out").failed(1, "inputs were changed")
    done, total = reused(fit()) or (0, 1)
    assert done == total - 1 and (total > 1 or kind == "parquet")
    assert_caiman(stats(), QUIETER)


def digests(path, stored):
    plan, wanted = plan_of(path, stored=stored)
    reader = Reader(None, {}, True, wanted)
    return [(shard.outline, reader.digest(Task(shard), None)) for shard in plan.shards], [
        shard.stamp() for shard in plan.shards
    ]


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_has_the_same_digests_elsewhere_and_others_for_other_data(name, monkeypatch):
    def made_in(folder):
        shutil.rmtree(folder, ignore_errors=True), os.mkdir(folder)
        with monkeypatch.context() as inside:
            inside.chdir(folder)
            path = getattr(test_sources, name)()
            time.sleep(0.03)
            return digests(path, SOURCES[name].stored)

    here, stamps = made_in("here")
    assert made_in("there")[0] == here and None not in stamps
    monkeypatch.setattr(test_sources, "CLIPS", [clip[::-1] for clip in test_sources.CLIPS])
    monkeypatch.setattr(test_sources, "FEATURES", [one[::-1].copy() for one in test_sources.FEATURES])
    changed, new_stamps = made_in("here")
    assert [content for _, content in changed] != [content for _, content in here] and new_stamps != stamps


def test_a_copied_project_fits_and_is_judged_by_its_own_files(monkeypatch):
    os.mkdir("here"), monkeypatch.chdir("here")
    write_tar("shard.tar", {"a": (speech(30), ""), "b": (speech(31), "")})
    write_config(NAMING["nemo"](write_wavs(CLIPS)), "shard.tar", data={"num_workers": 0})
    fit().ok()
    shutil.copytree(".", "../there", copy_function=shutil.copyfile)
    monkeypatch.chdir("../there")
    cli("check", "out").ok()
    done, total = reused(fit())
    assert done == total
    write_wavs(QUIETER)
    cli("check", "out").failed(1, "inputs were changed: m.jsonl")
    cli("check", "../here/out").ok()


def test_renamed_data_keeps_its_weights(shards):
    write_clips("clips", CLIPS[:3])
    write_config({"path": "clips", "weight": 1}, {"path": "shard-*.tar", "weight": 3})
    fit().ok()
    os.rename("clips", "moved")
    cli("check", "out", "data.sources.0.path=moved").ok()
    cli("check", "out", "data.sources.0.path=moved", "data.sources.0.weight=2").failed(1, "the mixture")


def test_a_finished_dump_computes_only_what_has_changed(slow, clips):  # noqa: F811
    fit(command="dump").ok()
    os.unlink("reads")
    write("data/wav.scp", Path("data/wav.scp").read_text().replace("u7 speech/u07", "u7 speech/u01"))
    done, total = reused(fit(command="dump"))
    assert done == total - 1 and len(reads()) <= 16
    fit("output.dir=fresh", command="dump").ok()
    names = ("0_2.npy", "1_2.npy", "0_2.len")
    assert all(Path("out", name).read_bytes() == Path("fresh", name).read_bytes() for name in names)
    written = os.stat("out/0_2.npy").st_ino
    fit(command="dump").ok()
    assert os.stat("out/0_2.npy").st_ino == written


def test_a_dump_follows_replaced_audio_there_and_back():
    write_config(NAMING["list"](write_wavs(CLIPS)))
    for clips in (CLIPS, QUIETER, CLIPS):
        write_wavs(clips)
        fit(command="dump").ok()
        np.testing.assert_allclose(np.load("out/0_1.npy")[:100].mean(), caiman_features(clips[0]).mean(), atol=0.05)


def test_a_sample_is_judged_by_what_it_read():
    write_config(NAMING["list"](write_wavs(CLIPS)), stats={"max_utterances": 20})
    fit().ok()
    cli("check", "out").ok()
    write_wavs([clip * 0.99 for clip in CLIPS])
    cli("check", "out").failed(1, "inputs were changed")


def test_parts_of_audio_that_was_replaced_between_them_are_not_merged():
    write_config(NAMING["list"](write_wavs(CLIPS)))
    fit("--part", "0/2").ok()
    write_wavs(QUIETER)
    fit("--part", "1/2").ok()
    cli("merge", "out", "--output", "out").failed(1, "inputs were changed")
    fit("--part", "0/2").ok()
    cli("merge", "out", "--output", "out").ok()
    assert_caiman(stats(), QUIETER)


def test_a_command_that_dithers_is_judged_by_a_sample():
    paths = write_wavs(CLIPS)
    dither = "; head -c 1 /dev/urandom; head -c 1 /dev/zero; head -c 1 /dev/urandom; head -c 1 /dev/zero) |\n"
    write("wav.scp", "".join(f"u{n} (head -c -4 {one}{dither}" for n, one in enumerate(paths)))
    write_config({"path": "wav.scp", "allow_pipes": True}, data={"num_workers": 0})
    fit().ok()
    train(StatsCallback(), epochs=1)
    write_wavs([clip / 8 for clip in CLIPS])
    with pytest.raises(FeatstatsError, match="does not normalise"):
        train(StatsCallback(), epochs=1)


def test_training_plans_with_the_files_as_they_are_now():
    write_config(NAMING["list"](write_wavs(CLIPS)), data={"batch_duration": 6, "num_workers": 0})
    AudioDataModule("stats.yaml").setup("fit")
    write_wavs([np.tile(clip, 3) for clip in CLIPS])
    assert {len(batch.ids) for batch in AudioDataModule("stats.yaml").train_dataloader()} <= {1, 2}


FRONT_END = """import torch
class Front(torch.nn.Module):
    '''{}'''
    def forward(self, x):
        from parts import steps
        return steps.finish(x.unfold(-1, 80, 160))
"""
STEPS = "from .limits import LONG\ndef finish(frames):  # {}\n    return frames + (frames.shape[-2] > LONG)\n"


def test_a_front_end_is_its_code_and_the_modules_that_it_imports(clips, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    write("parts/limits.py", "LONG = 1000")
    write_config("speech", frontend={"class_path": "front.Front"}, data={"num_workers": 0})
    for words in ("one comment", "another"):
        write("front.py", FRONT_END.format(words)), write("parts/steps.py", STEPS.format(words))
        assert bool(reused(fit())) == (words == "another")
    before = stats()["mean"]
    write("parts/limits.py", "LONG = 250")  # longer than any fixed signal
    cli("check", "out").failed(1, "your code for frontend")
    assert reused(fit()) is None and stats()["mean"][0] > before[0] + 0.1


SCRIPT = """import sys, torch, lightning, soundfile, glob
from train_hooks import Normalize, StatsCallback
GAIN, RATE = {}, {}
def load(path):
    return torch.from_numpy(soundfile.read(path, dtype="float32")[0]) * GAIN
class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([(x, len(x)) for x in map(load, sorted(glob.glob("audio/*")))], 4)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.normalize, self.layer = Normalize(), torch.nn.Linear(1, 1)
    def training_step(self, batch, _):
        return self.layer.weight.sum() * STEP
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
STEP = {}
config = {{"data": {{"batch": {{"layout": "BT", "sample_rate": RATE}}}}, "frontend": "caiman"}}
lightning.Trainer(max_steps=1, accelerator="cpu", logger=False, callbacks=[StatsCallback(config)]).fit(Model(), Data())
"""


def run_script():
    import runpy

    try:
        runpy.run_path("train.py", run_name="__main__")
    except FeatstatsError as error:
        raise SystemExit(f"Error: {error}") from None


def test_a_data_module_in_the_training_script_is_what_it_uses_and_what_it_gives():
    def trained(gain, step):
        write("train.py", SCRIPT.format(gain, 16000, step))
        return Running(run_script, []).wait()

    write_wavs(CLIPS)
    trained(1, 1).ok()
    trained(1, 2).ok()
    trained(1.001, 2).failed(1, "your code for data")
    write_wavs([clip / 8 for clip in CLIPS])
    trained(1, 2).failed(1, "does not normalise")
