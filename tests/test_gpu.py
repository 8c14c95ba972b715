"""The GPU path: on real GPUs where there are any (`make test-gpu`), and otherwise on simulated ones."""

import os
import runpy
import types
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
from gpus import REAL, Faulty, NothingPageLocked, logged, on_gpus, run_on_gpus
from running import ROOT, skipped, stats, write_config
from samples import assert_same, long_speech, speech, write_clips

import featstats_pl
from featstats_pl import AudioDataModule, FeatstatsError, StatsModule
from featstats_pl.cli import main
from featstats_pl.cluster import all_reduce
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.presets import PRESETS
from featstats_pl.frontends import logmel
from train_hooks import Features, Normalize, StatsCallback

ON_GPU = ["trainer.accelerator=cuda", "trainer.devices=1"]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
SPECTRUM = {"class_path": "user_frontends.Spectrum"}
LONG = 4096  # frames: more than the probe has, even with its padding


def configure(*, frontend="caiman", seconds=(), **data):
    """Three clips of speech, and one more for each of `seconds`."""
    write_clips("speech", [*map(speech, range(3)), *map(long_speech, seconds)])
    write_config("speech", frontend=frontend, data={"num_workers": 0, **data}, output={"formats": []})


def assert_gpu_agrees_with_cpu(*overrides, tolerance=1e-4):
    featstats_pl.fit("stats.yaml", [*overrides, "output.dir=cpu", "data.num_workers=0"])
    featstats_pl.fit("stats.yaml", [*overrides, *ON_GPU])
    assert_same(stats(), stats("cpu"), tolerance)


def assert_gpu_was_used():
    assert "failed a trial" not in logged()


@on_gpus()
def test_the_presets():
    logmel._BATCH_SAMPLES = 1 << 21  # so that slots are reused
    configure(seconds=[600] if REAL else [], num_workers=2 if REAL else 0)
    torch.backends.cuda.matmul.allow_tf32 = True  # as training scripts set it
    for preset in PRESETS:
        assert_gpu_agrees_with_cpu(f"frontend={preset}")
    assert_gpu_was_used()


@on_gpus()
def test_slots_are_reused_and_a_dozen_fft_plans_serve():
    logmel._BATCH_SAMPLES = 1 << 21 if REAL else 1 << 16
    configure(seconds=np.linspace(0.5, 100 if REAL else 4, 30), num_workers=2)
    assert_gpu_agrees_with_cpu("output.report=true")
    assert_gpu_was_used()
    assert 0 < torch.backends.cuda.cufft_plan_cache[0].size <= 12


def test_the_largest_batches_need_no_more_plans():
    sizes = {frames: logmel._fft_batch_size(frames) for frames in range(1, (1 << 18) + 1)}
    assert len(set(sizes.values())) <= 12
    assert all(frames <= size <= max(4096, 2 * frames) for frames, size in sizes.items())


@on_gpus()
def test_an_encoder_its_precisions_and_its_dump():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(conv_dim=[32] * 7, **sizes)).save_pretrained("model")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("model")
    configure(frontend={"model": "model", "layer": 2})
    assert_gpu_agrees_with_cpu()
    for precision in ("tf32", "bfloat16"):
        featstats_pl.fit("stats.yaml", [*ON_GPU, f"frontend.precision={precision}"])
        assert_same(stats(), stats("cpu"), 0.05)
    assert not main(["dump", "--config", "stats.yaml", "output.dir=dump", *ON_GPU])
    np.testing.assert_allclose(np.load("dump/0_1.npy").mean(axis=0), stats("cpu")["mean"], atol=1e-3)
    assert_gpu_was_used()


@on_gpus()
def test_a_gpus_error_is_never_a_bad_item():
    def raising(spectrum):
        if max(spectrum.shape) > LONG:
            raise RuntimeError("words that no list could foresee\nand a second line")
        return spectrum

    def not_finite(spectrum):
        return spectrum * torch.nan if max(spectrum.shape) > LONG else spectrum

    for frontend in ("whisper", SPECTRUM):
        configure(frontend=frontend, seconds=[45], on_error="skip")
        for fault, said in ((raising, "no list could foresee. The"), (not_finite, "not finite")):
            with Faulty(fault), pytest.raises(FeatstatsError, match=f"cuda:0 failed: .*{said}.*not at fault"):
                featstats_pl.fit("stats.yaml", ON_GPU)
            assert not Path("out/stats.json").exists()


def fit_on_a_gpu_that_breaks_for_good():
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def breaking(spectrum):
        if len(spectrum) > LONG:
            torch.Tensor.cpu = torch.cuda.empty_cache = torch.cuda.Stream.synchronize = fail
            fail()
        return spectrum

    with Faulty(breaking):
        main(["fit", "--config", "stats.yaml", *ON_GPU])


def test_a_gpu_that_breaks_for_good_ends_in_one_message():
    configure(frontend="whisper", seconds=[45], on_error="skip", num_workers=1)
    run_on_gpus(fit_on_a_gpu_that_breaks_for_good).failed(1, "illegal memory access", "The audio is not at fault")


@on_gpus()
def test_an_item_that_fails_on_the_cpu_too_is_bad():
    configure(frontend={**SPECTRUM, "init_args": {"refused": 48000}}, seconds=[3, 0.01], on_error="skip")
    assert_gpu_agrees_with_cpu()
    assert_gpu_was_used()
    assert skipped() == skipped("cpu") and len(skipped()) == 2


@on_gpus()
def test_a_gpu_that_computes_other_features_leaves_them_to_the_workers():
    configure(num_workers=1)
    with Faulty(lambda spectrum: spectrum * 1.01):
        assert_gpu_agrees_with_cpu(tolerance=1e-9)
    assert "runs in the workers" in logged() and "differ from the CPU's" in logged()
    configure(frontend={**SPECTRUM, "init_args": {"movable": False}})
    assert_gpu_agrees_with_cpu(tolerance=1e-9)
    assert "it raised RuntimeError" in logged()


@on_gpus()
def test_memory_that_cannot_be_page_locked_only_slows_the_pass():
    def refuse(*_):
        raise RuntimeError("CUDA error: out of memory")

    runtime = torch.cuda.cudart()
    torch.cuda.cudart = lambda: types.SimpleNamespace(  # CUDA itself refuses these flags, and keeps the error
        cudaHostRegister=lambda address, size, _: runtime.cudaHostRegister(address, size, 0xFFFF)
    )
    torch.Tensor.pin_memory = refuse
    configure(num_workers=1)
    with NothingPageLocked():
        assert_gpu_agrees_with_cpu("stats.covariance=true")
    assert_gpu_was_used()
    assert logged().count("cannot be page-locked") == 1


@on_gpus()
def test_spawned_workers_do_not_start_cuda():
    torch.ones(1, device="cuda")
    torch.cuda.device_count()  # torch now keeps the count
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so a new process that starts CUDA fails
    configure(frontend=SPECTRUM, num_workers=1, start_method="spawn")
    assert_gpu_agrees_with_cpu()
    assert_gpu_was_used()


@pytest.mark.parametrize("way", ["fit", "Trainer", "compute_stats"])
@on_gpus(2)
def test_a_rank_on_gpu_1_does_not_open_gpu_0(way):
    configure()
    if way == "fit":
        featstats_pl.fit("stats.yaml", ["trainer.accelerator=cuda", "trainer.devices=[1]"])
    elif way == "Trainer":
        lightning.Trainer(accelerator="cuda", devices=[1], **QUIET).validate(StatsModule("stats.yaml"))
    else:
        loader = torch.utils.data.DataLoader([(speech(0), len(speech(0)))])
        featstats_pl.compute_stats(loader, layout="BT", frontend="kaldi", sample_rate=16000, device="cuda:1")
    assert_gpu_was_used()
    assert [torch._C._cuda_hasPrimaryContext(index) for index in range(2)] == [False, True]


@on_gpus()
def test_nccl_in_a_group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rows = np.random.default_rng(0).normal(size=(1, 2, 80))
    for _ in range(2):  # the trial, and the real one
        np.testing.assert_array_equal(all_reduce.sum_over_nccl(rows.copy(), Ranks(), torch.device("cuda", 0)), rows)


@pytest.mark.parametrize("fault", [None, "NCCL", "arithmetic"])
@on_gpus(2, ranks=2)
def test_two_ranks_make_one_all_reduce(fault):
    """A fault is on rank 1 alone. When its NCCL fails, rank 0's waits for it."""
    reduce, calls, second = dist.all_reduce, [], os.environ["RANK"] == "1"

    def recorded(tensor, *arguments, **options):
        calls.append("nccl" if torch.distributed.get_backend(options["group"]) == "nccl" else "gloo")
        if fault == "NCCL" and second and calls[-1] == "nccl":
            raise dist.DistBackendError("NCCL error: unhandled system error")
        return reduce(tensor, *arguments, **options)

    dist.all_reduce = recorded
    all_reduce._NCCL_SECONDS = 1 if fault == "NCCL" else 60
    all_reduce._CLEANING_SECONDS = 1 if fault == "NCCL" else 10
    config = {
        "data": {"sources": [str(ROOT / "examples/speech/*.tar")], "num_workers": 0},
        "frontend": {"class_path": "user_frontends.TwoSpectra"},
        "output": {"dir": "out", "report": False},
    }
    with Faulty(lambda spectrum: spectrum * (2 if fault == "arithmetic" and second else 1)):
        featstats_pl.fit(config, ["trainer.accelerator=cuda"])
    assert calls == ["nccl", "gloo" if fault == "NCCL" else "nccl"], calls
    if not second:
        assert ("so the ranks use gloo" in logged() and "/dev/shm" in logged()) == (fault == "NCCL")
        assert ("On rank 1's GPU" in logged()) == (fault == "arithmetic")
        del os.environ["RANK"]
        featstats_pl.fit(config, ["trainer.accelerator=cpu", "output.dir=cpu"])
        for output in ("all", "low"):
            assert_same(stats(f"out/{output}"), stats(f"cpu/{output}"), 1e-4)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.normalize = Normalize()
        self.layer = torch.nn.Linear(80, 1)

    def training_step(self, batch, _):
        return self.layer(self.normalize(*batch[:2])).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-2)


@on_gpus()
def test_the_callback_and_the_front_end_as_a_module():
    configure(num_workers=1, batch_size=2)
    featstats_pl.fit("stats.yaml", ["output.dir=cpu"])
    trainer = lightning.Trainer(
        accelerator="cuda", devices=1, precision="bf16-mixed", callbacks=[StatsCallback()], max_epochs=1, **QUIET
    )
    trainer.fit(Model(), AudioDataModule("stats.yaml"))
    assert_same(stats(), stats("cpu"), 1e-4)
    assert_gpu_was_used()
    waveform = torch.from_numpy(speech(0))[None]
    length = torch.tensor([waveform.shape[1]])
    features = Features.from_dir("out")
    on_cpu = features(waveform, length)[0]
    on_gpu = features.to("cuda")(waveform.to("cuda"), length.to("cuda"))[0]
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=1e-3, rtol=0)


@on_gpus()
def test_the_training_example():
    for folder in ("examples", "configs"):
        Path(folder).symlink_to(ROOT / folder)
    model, _ = runpy.run_path("examples/train.py")["train"](ON_GPU)
    np.testing.assert_allclose(model.normalize.mean.cpu(), stats("stats")["mean"], rtol=1e-6)
