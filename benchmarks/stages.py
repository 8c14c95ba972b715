"""What the stages of the pass cost, in CPU time inside one process: too little to see between whole runs."""

import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch

import featstats_pl
from benchmarks.corpus import corpus, made_once
from benchmarks.measure import Bench, header, row
from featstats_pl.audio.stream import AudioFacts
from featstats_pl.audio.waveform import waveform_blocks
from featstats_pl.config.load import load_config
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.task import Task
from featstats_pl.passes.counting.device_counter import DeviceCounter
from featstats_pl.passes.counting.device_frontend import DeviceFrontEnd
from featstats_pl.passes.counting.task_counter import Counting
from featstats_pl.passes.module import StatsModule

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


def digests(bench: Bench) -> None:
    header("Input", "CPU time that digests add")
    for kind, name in (("shards", "FLAC shards"), ("flac", "FLAC files")):
        with tempfile.TemporaryDirectory() as out:
            Path(out, ".featstats").mkdir()
            prepared = PreparedData(load_config(_config(bench, kind), [f"output.dir={out}"]))
            readers = replace(prepared.reader, cache=None), prepared.reader
            ways = [partial(_count, Counting.of(prepared.config, reader)) for reader in readers]
            plain, with_digests = _in_turns([Task(shard) for shard in prepared.plan.shards], *ways)
        row(name, f"{with_digests / plain - 1:.1%}")


def _worker(prepared: PreparedData) -> np.ndarray:
    """(reading and decoding to float samples, all that a worker does for a device)."""
    reader = prepared.reader

    def decode(task: Task) -> None:
        for item in task.shard.items(reader.wanted):
            for _ in waveform_blocks(item.open(), AudioFacts(), sample_rate=16000, channel="mix", resampler="dali"):
                pass

    def pack(task: Task) -> None:
        for batch in packer(reader, [(0, task)]):
            pickle.dumps(batch)
            if batch.slot is not None:
                packer.slots.give_back(batch.slot)

    with DeviceFrontEnd(reader, reader.frontend).receiving(0, None) as packer:
        return _in_turns([Task(shard) for shard in prepared.plan.shards], decode, pack)


def _many_files(bench: Bench) -> dict:
    """The same clips many times. A smaller listing is cut into smaller tasks, which each cost the rank the same."""
    clips = sorted(corpus(bench.data, "flac", HOURS).iterdir())

    def write(folder: Path) -> None:
        (folder / "list.txt").write_text("".join(f"{clips[number % len(clips)]}\n" for number in range(MANY_FILES)))

    return {"path": str(made_once(bench.data / f"list-{MANY_FILES}", write) / "list.txt")}


def _in_a_pass(config: dict, sources: list[dict]) -> np.ndarray:
    """CPU-seconds for each hour of (the one worker, the rank) in a real pass over `sources`, after its first two hours.

    A GPU would do the arithmetic. So each batch's results come from an earlier pass, and the same operations run on as
    many chunks of one frame each, which leaves what it costs to issue them.
    """
    features, summed, step = DeviceFrontEnd.features, DeviceCounter.summed, StatsModule.validation_step
    results, clock = {}, []

    def key_alone(frontend: DeviceFrontEnd, samples: torch.Tensor, sizes: list[int], contexts: list) -> list:
        key = tuple(sizes)
        real = None if key in results else features(frontend, samples, sizes, contexts)[0]
        return [(key, real, features(frontend, samples[: 401 * len(sizes)], [401] * len(sizes), contexts)[0])]

    def without_arithmetic(counter: DeviceCounter, part: tuple) -> dict:
        key, real, small = part
        if real:
            results[key] = summed(counter, real)
        summed(counter, small)
        return results[key]

    def timed(module: StatsModule, batch: object, number: int) -> None:
        step(module, batch, number)
        for worker in multiprocessing.active_children() if number % 64 == 0 else ():
            worker_time = sum(psutil.Process(worker.pid).cpu_times()[:2])
            clock.append((worker_time, time.process_time(), module.schedule.progress.seconds / 3600))

    with (
        patch.object(DeviceFrontEnd, "features", key_alone),
        patch.object(DeviceCounter, "summed", without_arithmetic),
        patch.object(StatsModule, "validation_step", timed),
        tempfile.TemporaryDirectory() as out,
    ):
        for repeat in range(2):
            clock.clear()
            featstats_pl.fit({**config, "data": {**config["data"], "sources": sources}}, [f"output.dir={out}/{repeat}"])
    *seconds, hours = np.subtract(clock[-1], next(one for one in clock if one[2] >= HOURS))
    return np.array(seconds) / hours


def device(bench: Bench) -> None:
    torch.set_num_threads(1)
    header("Input", "A worker over decoding alone", "A worker, CPU-s/h", "The rank", "Worker over rank")
    for kind, name in (("shards", "FLAC shards"), ("flac", "FLAC files")):
        config = _config(bench, kind, frontend_on="device", num_workers=1)
        decoding, packing = _worker(PreparedData(load_config(config)))
        again = [{"path": config["data"]["sources"][0], "name": str(number), "repeat": 1} for number in range(20)]
        worker, rank = _in_a_pass(config, again if kind == "shards" else [_many_files(bench)])
        row(name, f"{packing / decoding:.2f}x", f"{worker:.3f}", f"{rank:.4f}", f"{worker / rank:.1f}x")


PARTS = {"report": report, "digests": digests, "device": device}
