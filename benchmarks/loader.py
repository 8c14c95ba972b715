"""The training loader beside Lhotse's, in CPU time and without workers, and what its set-up costs."""

import json
import multiprocessing
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.corpus import RATE, clip, made_once
from benchmarks.measure import Bench, header, row

CLIPS = 600  # of 1 to 12 s: about an hour
BATCH_SECONDS = 100
FRAME_SECONDS = 0.01
MANIFEST_LINES = 1_000_000
RANKS = 4


def _write_clips(folder: Path) -> None:
    with open(folder / "manifest.jsonl", "w") as manifest:
        for number, size in enumerate(np.random.default_rng(0).integers(RATE, 12 * RATE, CLIPS)):
            soundfile.write(folder / f"{number}.flac", np.resize(clip(number), size), RATE)
            line = {"audio_filepath": f"{number}.flac", "duration": size / RATE, "text": "synthetic speech"}
            print(json.dumps(line), file=manifest)


def _data_module(bench: Bench, manifest: Path, **data: object):
    from featstats_pl import AudioDataModule

    data = {"sources": [str(manifest)], "num_workers": 0, **data}
    return AudioDataModule({"data": data, "frontend": "lhotse", "output": {"dir": str(bench.out)}})


def _ours(bench: Bench, folder: Path, perturbed: bool) -> Callable[[], Iterable[np.ndarray]]:
    augment = {"speed": {"min_rate": 0.9, "max_rate": 1.1, "p": 2 / 3}} if perturbed else {}
    loader = _data_module(bench, folder / "manifest.jsonl", batch_duration=BATCH_SECONDS, augment=augment)
    batches = loader.train_dataloader()
    return lambda: (batch.lengths.numpy() for batch in batches)


def _lhotse(folder: Path, perturbed: bool) -> Callable[[], Iterable[np.ndarray]]:
    """As in icefall's recipes, whose perturbed cuts are in the manifest, so that the sampler knows their lengths."""
    from lhotse import CutSet, Fbank, Recording, SupervisionSegment
    from lhotse.dataset import DynamicBucketingSampler, K2SpeechRecognitionDataset, OnTheFlyFeatures

    cuts = [Recording.from_file(folder / f"{number}.flac").to_cut() for number in range(CLIPS)]
    for cut in cuts:
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="synthetic speech")]
    if perturbed:
        cuts = [cut.perturb_speed((0.9, 1.1)[n % 3]) if n % 3 < 2 else cut for n, cut in enumerate(cuts)]
    sampler = DynamicBucketingSampler(CutSet.from_cuts(cuts), max_duration=BATCH_SECONDS, num_buckets=30, shuffle=True)
    dataset = K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(Fbank()))
    return lambda: (dataset[batch]["supervisions"]["num_frames"].numpy() for batch in sampler)


def _measured(epoch: Callable[[], Iterable[np.ndarray]]) -> tuple[float, float, float]:
    """(CPU seconds for each hour served, the padding's share, the share of the batches' room that is speech)."""
    started = time.process_time()
    lengths = list(epoch())
    spent = time.process_time() - started
    if sum(map(len, lengths)) != CLIPS:
        raise SystemExit(f"An epoch held {sum(map(len, lengths))} of {CLIPS} clips.")
    speech = sum(one.sum() for one in lengths) * FRAME_SECONDS
    padded = sum(len(one) * one.max() for one in lengths) * FRAME_SECONDS
    return spent / speech * 3600, 1 - speech / padded, speech / (len(lengths) * BATCH_SECONDS)


def _fresh_process() -> ProcessPoolExecutor:
    """Our loader tunes the C allocator, which would also speed up a peer in the same process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@cache
def _loader_of(who: str, bench: Bench, folder: Path, perturbed: bool) -> Callable[[], Iterable[np.ndarray]]:
    import torch

    torch.set_num_threads(1)  # as in a worker
    return _ours(bench, folder, perturbed) if who == "ours" else _lhotse(folder, perturbed)


def _epoch(*loader: object) -> tuple[float, float, float]:
    return _measured(_loader_of(*loader))


def loader(bench: Bench) -> None:
    """The two take turns, so that a slow spell of the machine hits both. The first epoch warms up."""
    folder = made_once(bench.data / f"loader-{CLIPS}", _write_clips)
    header("Speed perturbation", "Ours, CPU s/h", "Lhotse, CPU s/h", "Ratio", "Padding", "Lhotse's", "Full", "Lhotse's")
    with _fresh_process() as first, _fresh_process() as second:
        sides = {"ours": first, "lhotse": second}
        for perturbed in (False, True):
            rounds = [
                [process.submit(_epoch, who, bench, folder, perturbed).result() for who, process in sides.items()]
                for _ in range(bench.repeats + 1)
            ]
            ours, theirs = map(min, zip(*rounds, strict=True))
            shares = (f"{one[column]:.1%}" for column in (1, 2) for one in (ours, theirs))
            costs = f"{ours[0]:.2f}", f"{theirs[0]:.2f}", f"{theirs[0] / ours[0]:.1f}x"
            row("yes" if perturbed else "no", *costs, *shares)


def _steps_of_lhotse(seconds: np.ndarray, cap: float) -> list[list[np.ndarray]]:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet.from_cuts([MonoCut(str(number), 0, one, 0) for number, one in enumerate(seconds.tolist())])
    options = {"max_duration": cap, "num_buckets": 30, "shuffle": True, "sync_buckets": True, "world_size": RANKS}
    samplers = [DynamicBucketingSampler(cuts, rank=rank, **options) for rank in range(RANKS)]
    return [[np.array([cut.duration for cut in batch]) for batch in sampler] for sampler in samplers]


def _our_steps(bench: Bench, seconds: np.ndarray, each: int, size: int | None, cap: float | None) -> list[list]:
    """`each` is the number of segments in a recording that can only be streamed."""
    from featstats_pl.data.training.batching import BatchLayout

    manifest = bench.data / "balance.jsonl"
    rows = ({"audio_filepath": f"{n // each}.mp3", "offset": 12 * n, "duration": one} for n, one in enumerate(seconds))
    manifest.write_text("\n".join(map(json.dumps, rows)))
    epochs = _data_module(bench, manifest).train_dataloader().epochs
    layout = BatchLayout(RANKS, 2 if each > 1 else 1, size, cap)
    draws, packed = epochs.plan(0, epochs.continued(0, (), layout))
    return [[seconds[draws.item[batch]] for batch in of_rank] for of_rank in packed.batches]


def balance(bench: Bench) -> None:
    """Of the plans for four ranks, from durations alone. No audio is read."""
    bench.data.mkdir(parents=True, exist_ok=True)
    seconds = np.random.default_rng(0).uniform(1, 12, 20_000).round(3)
    plans = {
        "Lhotse, 100 s": (_steps_of_lhotse(seconds, BATCH_SECONDS), BATCH_SECONDS),
        "Files, 100 s": (_our_steps(bench, seconds, 1, None, BATCH_SECONDS), BATCH_SECONDS),
        "Streams, 100 s": (_our_steps(bench, seconds, 100, None, BATCH_SECONDS), BATCH_SECONDS),
        "Files, 16 clips": (_our_steps(bench, seconds, 1, 16, None), None),
        "Streams, 16 clips": (_our_steps(bench, seconds, 100, 16, None), None),
    }
    header("Batches", "The slowest rank over the mean", "Padding", "Fullness")
    for name, (steps, cap) in plans.items():
        work = np.array([[len(batch) * batch.max() for batch in of_rank] for of_rank in steps])
        speech = sum(batch.sum() for of_rank in steps for batch in of_rank)
        slowest = work.max(axis=0).sum() / work.mean(axis=0).sum()
        row(name, f"{slowest:.3f}x", f"{1 - speech / work.sum():.1%}", f"{speech / work.size / cap:.0%}" if cap else "")


def _write_lines(count: int, folder: Path) -> None:
    with open(folder / "manifest.jsonl", "w") as manifest:
        for number, seconds in enumerate(np.random.default_rng(0).uniform(1, 12, count).round(3).tolist()):
            line = {"audio_filepath": f"/corpus/{number}.flac", "duration": seconds, "text": "synthetic speech " * 5}
            print(json.dumps(line), file=manifest)


def _setup_seconds(bench: Bench, manifest: Path) -> float:
    data = _data_module(bench, manifest, batch_duration=600)
    started = time.perf_counter()  # several processes list a long manifest
    len(data.train_dataloader())
    return time.perf_counter() - started


def loader_setup(bench: Bench) -> None:
    """From the config to `len(loader)`, which opens no audio."""
    folder = made_once(bench.data / f"lines-{MANIFEST_LINES}", partial(_write_lines, MANIFEST_LINES))
    shutil.rmtree(bench.out, ignore_errors=True)
    header("Start", f"Seconds for {MANIFEST_LINES:,} manifest lines")
    for start in ("First", "Second"):
        with _fresh_process() as process:
            row(start, f"{process.submit(_setup_seconds, bench, folder / 'manifest.jsonl').result():.1f}")


PARTS = {"loader": loader, "balance": balance, "loader_setup": loader_setup}
