"""Speed and memory. A rate is the wall time for a corpus less that for a tenth of it, over the hours between."""

import io
import json
import os
import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.corpus import CLIPS_PER_HOUR, corpus, long_recording, made_once
from benchmarks.forked import wall_seconds
from benchmarks.measure import Bench, disagreement, header, peak_megabytes, row, seconds
from benchmarks.peers import PEERS


def _ours(bench: Bench, kind: str, preset: str | None, *overrides: str) -> list[list[str]]:
    """The commands for a tenth of the corpus, and for all of it."""
    sizes = (bench.hours / 10, bench.hours)
    return [bench.fit({"path": corpus(bench.data, kind, hours)}, preset, *overrides) for hours in sizes]


def _peer_file(bench: Bench, name: str, kind: str) -> Path:
    return bench.data / f"peer-{name}-{kind}.json"


def _peer_result(bench: Bench, name: str, kind: str) -> dict:
    return json.loads(_peer_file(bench, name, kind).read_text())


def _peers(bench: Bench, *runs: tuple[str, str]) -> list[list[list[str]]]:
    """The same for each (peer, kind of input), with the setting that is fastest on the tenth."""

    def command(name: str, kind: str, setting: int, hours: float) -> list[str]:
        folder, out = corpus(bench.data, kind, hours), _peer_file(bench, name, kind)
        return [sys.executable, "-m", "benchmarks.peers", name, str(setting), str(folder), str(out)]

    settings = {run: range(len(PEERS[run[0]][1])) for run in runs}
    trials = [(*run, setting) for run in runs for setting in settings[run] if len(settings[run]) > 1]
    times = dict(zip(trials, wall_seconds([command(*one, bench.hours / 10) for one in trials]), strict=True))
    best = {run: np.argmin([times.get((*run, setting), 0) for setting in settings[run]]) for run in runs}
    return [[command(*run, best[run], hours) for hours in (bench.hours / 10, bench.hours)] for run in runs]


def _fastest(bench: Bench, commands: list[list[str]]) -> list[float]:
    """They take turns, so that a slow spell of the machine hits all alike."""
    return np.reshape(wall_seconds(commands * bench.repeats), (bench.repeats, -1)).min(axis=0).tolist()


def _rates(bench: Bench, *pairs: list[list[str]]) -> list[float]:
    """Seconds for each added hour."""
    times = _fastest(bench, [command for pair in pairs for command in pair])
    return [(whole - tenth) / (0.9 * bench.hours) for tenth, whole in zip(times[::2], times[1::2], strict=True)]


def peers(bench: Bench) -> None:
    cases = (
        ("flac", "caiman", "dali"),
        ("wav", "caiman", "dali"),
        ("flac", "torchaudio_rnnt", "torchaudio"),
        ("flac", "kaldi", "kaldi.fbank"),
        ("flac", "lhotse", "lhotse"),
    )
    their_runs = _peers(bench, *((name, kind) for kind, _, name in cases))
    our_runs = [_ours(bench, kind, preset) for kind, preset, _ in cases]
    runs = list(zip(our_runs, their_runs, strict=True))
    rates = np.reshape(_rates(bench, *(pair for both in runs for pair in both)), (-1, 2))
    header("Input", "Preset", "Peer", "Ours, s/h", "Peer, s/h", "Ratio", "Ours, MB", "Peer, MB", "Results differ by")
    for (kind, preset, name), both, (ours, theirs) in zip(cases, runs, rates, strict=True):
        memory = [f"{peak_megabytes(tenth):.0f}" for tenth, _ in both]
        off = disagreement(bench.result(), _peer_result(bench, name, kind))
        row(kind, preset, name, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}x", *memory, f"{off:.0e}")


def gpu(bench: Bench) -> None:
    """With --device cuda: both of our arrangements, against a script on the same GPU and cores."""
    script = "torchaudio on the GPU"
    runs = {
        script: _peers(bench, (script, "flac"))[0],
        "Ours, front end in the workers": _ours(bench, "flac", "torchaudio_rnnt", "data.frontend_on=workers"),
        "Ours, front end on the GPU": _ours(bench, "flac", "torchaudio_rnnt", "data.frontend_on=device"),
    }
    rates = _rates(bench, *runs.values())
    header("Run", "s/h", "As fast as the script")
    for name, rate in zip(runs, rates, strict=True):
        row(name, f"{rate:.4f}", f"{rates[0] / rate:.2f}x")
    off = disagreement(bench.result(), _peer_result(bench, script, "flac"))
    print(f"\nThe results on the GPU differ by {off:.0e}.")


def stored(bench: Bench) -> None:
    header("Input", "Ours, s/h", "One NumPy sum, s/h", "Our time over NumPy's")
    for kind in ("npy", "safetensors"):
        ours, theirs = _rates(bench, _ours(bench, kind, None), *_peers(bench, ("numpy", kind)))
        disagreement(bench.result(), _peer_result(bench, "numpy", kind), variances=False)
        row(kind, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}x")


def layouts(bench: Bench) -> None:
    files = _ours(bench, "flac", "caiman")
    cores = sorted(os.sched_getaffinity(0))
    variants = {
        "FLAC files": files,
        "FLAC shards": _ours(bench, "shards", "caiman"),
        "FLAC files, one core": [["taskset", "-c", str(cores[0]), *command] for command in files],
    }
    if len(cores) > 2:
        variants["FLAC files, two cores"] = [["taskset", "-c", f"{cores[0]},{cores[1]}", *command] for command in files]
    header("Run", "s/h", "Over the first")
    rates = _rates(bench, *variants.values())
    for name, rate in zip(variants, rates, strict=True):
        row(name, f"{rate:.3f}", f"{rate / rates[0]:.2f}x")


def archive(bench: Bench) -> None:
    """The same two hours of clips, twenty times over."""
    clips = sorted(corpus(bench.data, "flac", 2).iterdir()) * 20

    def write(count: int, folder: Path) -> None:
        for number, members in enumerate(np.array_split(np.arange(len(clips)), count)):
            with tarfile.open(folder / f"{number:02}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
                for member in members:
                    info = tarfile.TarInfo(f"{member}.flac")
                    info.size = clips[member].stat().st_size
                    tar.addfile(info, io.BytesIO(clips[member].read_bytes()))

    folders = [made_once(bench.data / f"forty-hours-in-{count}", partial(write, count)) for count in (1, 40)]
    one, forty = _fastest(bench, [bench.fit({"path": folder}, "caiman") for folder in folders])
    header("40 hours in one tar, s", "In forty tars, s", "Ratio")
    row(f"{one:.1f}", f"{forty:.1f}", f"{one / forty:.2f}x")


def table(bench: Bench) -> None:
    source = {"path": corpus(bench.data, "flac", bench.hours)}
    wishes = (("output.report=false",), ("output.report=false", "output.table=true"))
    without, with_table = _fastest(bench, [bench.fit(source, "caiman", *wish) for wish in wishes])
    header("Without rows, s", "With output.table, s", "It adds")
    row(f"{without:.2f}", f"{with_table:.2f}", f"{with_table / without - 1:.1%}")


def _importing(package: str) -> list[str]:
    return [sys.executable, "-c", f"import {package}"]


def growth(bench: Bench) -> None:
    inputs = {
        "One clip": (corpus(bench.data, "flac", 0), "caiman"),
        **{f"{size:g} h": (corpus(bench.data, "flac", size), "caiman") for size in (bench.hours / 10, bench.hours)},
        "One 10-hour FLAC": (long_recording(bench.data, "flac", 10), "caiman"),
        "One 10-hour WAV, resampled": (long_recording(bench.data, "wav", 10), "hifigan"),
    }
    runs = {name: bench.fit({"path": path}, preset, "data.num_workers=2") for name, (path, preset) in inputs.items()}
    for kind, preset in (("flac", "caiman"), ("wav", "hifigan")):  # so that no measured run compiles kernels
        seconds(bench.fit({"path": corpus(bench.data, kind, 0)}, preset))
    header("Run, with two workers", "Peak memory, MB", "Over importing Lightning, MB")
    row("import torch", f"{peak_megabytes(_importing('torch')):.0f}", "")
    row("import lightning", f"{(imported := peak_megabytes(_importing('lightning'))):.0f}", "")
    for name, command in runs.items():
        peak = peak_megabytes(command)
        row(name, f"{peak:.0f}", f"{peak - imported:.0f}")


def startup(bench: Bench) -> None:
    clips, ours = {"path": corpus(bench.data, "flac", 6 / CLIPS_PER_HOUR)}, [sys.executable, "-m", "featstats_pl"]
    one, other, exported = (str(bench.data / f"out-{name}") for name in ("with-report", "without-report", "exported"))
    by_yardstick = {
        "lightning": {
            "fit on 6 clips": bench.fit(clips, "caiman", f"output.dir={one}"),
            "fit, output.report=false": bench.fit(clips, "caiman", f"output.dir={other}", "output.report=false"),
        },
        "torch": {
            "--help": [*ours, "--help"],
            "fit --print-config": bench.fit(clips, "caiman", "--print-config"),
            "export": [*ours, "export", one, "--formats", "caiman,kaldi", "--output", exported],
            "compare A B": [*ours, "compare", one, other],
        },
    }
    header("Command", "Wall time, s", "Over the import's")
    for package, commands in by_yardstick.items():
        runs = {f"import {package}": _importing(package), **commands}
        times = bench.fastest(*runs.values())
        for name, wall in zip(runs, times, strict=True):
            row(name, f"{wall:.2f}", f"{wall / times[0]:.2f}x")


PARTS = {
    "peers": peers,
    "gpu": gpu,
    "stored": stored,
    "layouts": layouts,
    "archive": archive,
    "table": table,
    "growth": growth,
    "startup": startup,
}
