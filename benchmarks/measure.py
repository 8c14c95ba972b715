"""Timing whole commands, and sampling their memory."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

# As torch's libraries unload, they read another 100 MB or more of their own files, for too short a time to sample.
_WITHOUT_UNLOADING = """
import os, runpy, sys, time
_, option, *sys.argv = sys.argv
try:
    exec(sys.argv[0]) if option == "-c" else runpy.run_module(sys.argv[0], run_name="__main__")
except SystemExit as end:
    if end.code:
        raise
time.sleep(0.2)
os._exit(0)
"""


@dataclass(frozen=True)
class Bench:
    data: Path
    hours: float
    repeats: int
    device: str

    @property
    def out(self) -> Path:
        return self.data / "out"

    def fit(self, source: dict, preset: str | None, *overrides: str) -> list[str]:
        """The real command line, with default settings but for --recompute."""
        config = {"data": {"sources": [source]}, "frontend": preset, "output": {"dir": str(self.out)}}
        self.data.mkdir(parents=True, exist_ok=True)
        (self.data / "configs").mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=self.data / "configs", delete=False) as file:
            json.dump({**config, "trainer": {"accelerator": self.device}}, file, default=str)
        return [sys.executable, "-m", "featstats_pl", "fit", "--recompute", "--config", file.name, *overrides]

    def result(self) -> dict:
        return json.loads((self.out / "stats.json").read_text())

    def fastest(self, *commands: list[str]) -> list[float]:
        """Wall seconds of each. They take turns, so that a slow spell of the machine hits all alike."""
        rounds = [[seconds(command) for command in commands] for _ in range(self.repeats)]
        return [min(times) for times in zip(*rounds, strict=True)]


def warm(command: list[str]) -> None:
    """Read its input once, so that every run starts from the page cache."""
    places = [Path(word) for word in command]
    places += [
        Path(json.loads(one.read_text())["data"]["sources"][0]["path"]) for one in places if one.suffix == ".yaml"
    ]
    folders = [place for place in places if place.is_absolute() and place.is_dir()]
    for file in (file for folder in folders for file in folder.iterdir() if file.is_file()):
        with open(file, "rb") as stream:
            while stream.read(1 << 20):
                pass


def seconds(command: list[str]) -> float:
    warm(command)
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return time.perf_counter() - started


def _megabytes_now(process: psutil.Process) -> float:
    """Proportional set size, added over the process tree. Libraries count whole, even if others have them loaded."""
    texts = [Path(f"/proc/{one.pid}/smaps_rollup").read_text() for one in (process, *process.children(True))]
    sizes = [Counter({name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", text)}) for text in texts]
    files = max(one["Rss"] - one["Anonymous"] for one in sizes)
    return max(sum(one["Pss"] for one in sizes), sum(one["Pss_Anon"] for one in sizes) + files) * 1024 / 1e6


def peak_megabytes(command: list[str]) -> float:
    """Of `python -m` or `python -c`, until Python unloads. Sampling takes time, so no run is both timed and sampled."""
    samples = [0.0, 0.0]
    python, *arguments = command
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([python, "-c", _WITHOUT_UNLOADING, *arguments], **quiet) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                samples.append(_megabytes_now(process))
            time.sleep(0.04)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return max(map(min, pairwise(samples)))  # a sample during which a worker ends counts its shared pages twice


def disagreement(ours: dict, theirs: dict, most: float = 1e-4, *, variances: bool = True) -> float:
    """The largest difference in a mean or a deviation, in deviations. More than `most` ends the benchmark."""
    off = np.max(abs(np.subtract(ours["mean"], theirs["mean"])) / np.sqrt(ours["var"]))
    off = max(off, np.max(abs(np.divide(theirs["var"], ours["var"]) - 1)) / 2) if variances else off
    if ours["frames"] != theirs["frames"] or not off <= most:
        sys.exit(f"The results disagree: {ours['frames']} and {theirs['frames']} frames, moments off by {off:.1e}.")
    return off


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def describe_machine(bench: Bench) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, device {bench.device}"
