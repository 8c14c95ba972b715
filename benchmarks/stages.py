"""What the stages of the pass cost, in CPU time inside one process: too little to see between whole runs."""

import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from featstats_pl.passes.epoch import Epoch, Step

import featstats_pl
from benchmarks.corpus import corpus, made_once
from benchmarks.measure import Bench, header, row
from featstats_pl.audio.stream import AudioFacts
from featstats_pl.audio.waveform import waveform_blocks
from featstats_pl.config.load import load_config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.reader import Task
from featstats_pl.passes.counting.device_counter import DeviceCounter
from featstats_pl.passes.counting.task_counter import Counting

HOURS = 2
MANY_FILES = 16_500


def _config(bench: Bench, kind: str, **data: object) -> dict:
    sources = [str(corpus(bench.data, kind, HOURS))]
    return {"data": {"sources": sources, **data}, "frontend": "caiman", "trainer": {"accelerator": "cpu"}}


def _in_turns(tasks: list[Task], *ways: Callable[[Task], object]) -> np.ndarray:
    """CPU-seconds for each hour. The ways take turns on each shard, and the median of five counts."""
    times = np.zeros((5, len(tasks), len(ways)))
    for repeat, number, way in np.ndindex(times.shape):
        started = time.process_time()
        ways[way](tasks[number])
        times[repeat, number, way] = time.process_time() - started
    return np.median(times, axis=0).sum(axis=0) / HOURS


def _count(counting: Counting, task: Task) -> None:
    list(counting.in_worker(counting.reader, [(0, task)]))


def report(bench: Bench) -> None:
    header("Input", "CPU time that collecting for the report adds")
    for kind, name in (("shards", "FLAC shards"), ("wav", "WAV files")):
        prepared = PreparedData(load_config(_config(bench, kind)))
        configs = (load_config(prepared.config, [f"output.report={wish}"]) for wish in ("false", "true"))
        ways = [partial(_count, Counting.of(config, prepared.reader)) for config in configs]
        plain, with_report = _in_turns([Task(shard) for shard in prepared.plan.shards], *ways)
        row(name, f"{with_report / plain - 1:.1%}")


def _worker(prepared: PreparedData) -> np.ndarray:
    """(reading and decoding to float samples, all that a worker does for a device)."""
    reader = prepared.reader
    counter = DeviceCounter(Counting.of(prepared.config, reader), [], reader.frontend, 0, None)

    def decode(task: Task) -> None:
        for item in task.shard.items(reader.wanted):
            for _ in waveform_blocks(item.open(), AudioFacts(), sample_rate=16000, channel="mix", resampler="dali"):
                pass

    def pack(task: Task) -> None:
        for batch in counter.packer(reader, [(0, task)]):
            pickle.dumps(batch)
            if batch.slot is not None:
                counter.packer.slots.give_back(batch.slot)

    return _in_turns([Task(shard) for shard in prepared.plan.shards], decode, pack)


def _many_files(bench: Bench) -> str:
    """Links to the same clips. A smaller listing is cut into smaller tasks, each of which costs the rank the same."""
    clips = sorted(corpus(bench.data, "flac", HOURS).iterdir())

    def write(folder: Path) -> None:
        for number in range(MANY_FILES):
            os.link(clips[number % len(clips)], folder / f"{number:06}.flac")

    return str(made_once(bench.data / f"links-{MANY_FILES}", write))


def _in_a_pass(config: dict, sources: list[str]) -> np.ndarray:
    """CPU-seconds for each hour of (the one worker, the rank) in a real pass over `sources`, after its first two hours.

    A GPU would do the arithmetic. So each batch's results come from an earlier pass, and the same operations run on as
    many chunks of one frame each, which leaves what it costs to issue them.
    """
    compute, step, results, clock = DeviceCounter.compute, Epoch.step, {}, []

    def without_arithmetic(counter: DeviceCounter, samples: torch.Tensor, sizes: list[int], contexts: list) -> list:
        if (key := tuple(sizes)) not in results:
            results[key] = compute(counter, samples, sizes, contexts)
        compute(counter, samples[: 401 * len(sizes)], [401] * len(sizes), contexts)
        return results[key]

    def timed(epoch: Epoch, batch: Step) -> None:
        step(epoch, batch)
        for worker in multiprocessing.active_children():
            worker_time = sum(psutil.Process(worker.pid).cpu_times()[:2])
            clock.append((worker_time, time.process_time(), epoch.run.progress.seconds / 3600))

    DeviceCounter.compute, Epoch.step = without_arithmetic, timed
    try:
        with tempfile.TemporaryDirectory() as out:
            for _ in range(2):
                clock.clear()
                featstats_pl.fit(config, [f"output.dir={out}/{len(results)}", f"data.sources={sources}"])
    finally:
        DeviceCounter.compute, Epoch.step = compute, step
    *seconds, hours = np.subtract(clock[-1], next(one for one in clock if one[2] >= HOURS))
    return np.array(seconds) / hours


def device(bench: Bench) -> None:
    torch.set_num_threads(1)
    header("Input", "A worker over decoding alone", "A worker, CPU-s/h", "The rank", "Worker over rank")
    for kind, name in (("shards", "FLAC shards"), ("flac", "FLAC files")):
        config = _config(bench, kind, frontend_on="device", num_workers=1)
        decoding, packing = _worker(PreparedData(load_config(config)))
        worker, rank = _in_a_pass(config, config["data"]["sources"] * 20 if kind == "shards" else [_many_files(bench)])
        row(name, f"{packing / decoding:.2f}x", f"{worker:.3f}", f"{rank:.4f}", f"{worker / rank:.1f}x")


PARTS = {"report": report, "device": device}
