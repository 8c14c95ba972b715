"""Speed and memory. A rate is the wall time for a corpus less that for a tenth of it, over the hours between."""

import io
import json
import os
import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.corpus import corpus, long_recording, made_once
from benchmarks.forked import wall_seconds
from benchmarks.measure import Bench, disagreement, header, peak_megabytes, row
from benchmarks.peers import PEERS


def _ours(bench: Bench, kind: str, preset: str | None, *overrides: str) -> list[list[str]]:
    """The commands for a tenth of the corpus, and for all of it."""
    sizes = (bench.hours / 10, bench.hours)
    return [bench.fit({"path": corpus(bench.data, kind, hours)}, preset, *overrides) for hours in sizes]


def _peer_result(bench: Bench) -> dict:
    return json.loads((bench.data / "peer.json").read_text())


def _peer(bench: Bench, name: str, kind: str) -> list[list[str]]:
    """The same, with the setting that is fastest on the tenth."""

    def command(setting: int, hours: float) -> list[str]:
        folder, out = corpus(bench.data, kind, hours), bench.data / "peer.json"
        return [sys.executable, "-m", "benchmarks.peers", name, str(setting), str(folder), str(out)]

    trials = wall_seconds([command(setting, bench.hours / 10) for setting in range(len(PEERS[name][1]))])
    best = trials.index(min(trials))
    return [command(best, bench.hours / 10), command(best, bench.hours)]


def _fastest(bench: Bench, commands: list[list[str]]) -> list[float]:
    """They take turns, so that a slow spell of the machine hits all alike."""
    return np.reshape(wall_seconds(commands * bench.repeats), (bench.repeats, -1)).min(axis=0).tolist()


def _rates(bench: Bench, *pairs: list[list[str]]) -> list[float]:
    """Seconds for each added hour."""
    times = _fastest(bench, [command for pair in pairs for command in pair])
    return [(whole - tenth) / (0.9 * bench.hours) for tenth, whole in zip(times[::2], times[1::2], strict=True)]


def peers(bench: Bench) -> None:
    header("Input", "Preset", "Peer", "Ours, s/h", "Peer, s/h", "Ratio", "Ours, MB", "Peer, MB", "Results differ by")
    for kind, preset, name in (
        ("flac", "caiman", "dali"),
        ("wav", "caiman", "dali"),
        ("flac", "torchaudio_rnnt", "torchaudio"),
        ("flac", "kaldi", "kaldi.fbank"),
        ("flac", "lhotse", "lhotse"),
    ):
        pairs = _ours(bench, kind, preset), _peer(bench, name, kind)
        ours, theirs = _rates(bench, *pairs)
        off, memory = (
            disagreement(bench.result(), _peer_result(bench)),
            [f"{peak_megabytes(pair[0]):.0f}" for pair in pairs],
        )
        row(kind, preset, name, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}x", *memory, f"{off:.0e}")


def gpu(bench: Bench) -> None:
    """With --device cuda: both of our arrangements, against a script on the same GPU and cores."""
    runs = {
        "torchaudio on the GPU": _peer(bench, "torchaudio on the GPU", "flac"),
        "Ours, front end in the workers": _ours(bench, "flac", "torchaudio_rnnt", "data.frontend_on=workers"),
        "Ours, front end on the GPU": _ours(bench, "flac", "torchaudio_rnnt", "data.frontend_on=device"),
    }
    rates = _rates(bench, *runs.values())
    header("Run", "s/h", "As fast as the script")
    for name, rate in zip(runs, rates, strict=True):
        row(name, f"{rate:.4f}", f"{rates[0] / rate:.2f}x")
    print(f"\nThe results on the GPU differ by {disagreement(bench.result(), _peer_result(bench)):.0e}.")


def stored(bench: Bench) -> None:
    header("Input", "Ours, s/h", "One NumPy sum, s/h", "Our time over NumPy's")
    for kind in ("npy", "safetensors"):
        ours, theirs = _rates(bench, _ours(bench, kind, None), _peer(bench, "numpy", kind))
        disagreement(bench.result(), _peer_result(bench), variances=False)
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


def growth(bench: Bench) -> None:
    runs = {
        "One clip": bench.fit({"path": corpus(bench.data, "flac", 0)}, "caiman"),
        **dict(
            zip((f"{bench.hours / 10:g} hours", f"{bench.hours:g} hours"), _ours(bench, "flac", "caiman"), strict=True)
        ),
        "One 10-hour FLAC": bench.fit({"path": long_recording(bench.data, "flac", 10)}, "caiman"),
        "One 10-hour WAV, resampled": bench.fit({"path": long_recording(bench.data, "wav", 10)}, "hifigan"),
    }
    header("Run", "Wall time, s", "Peak memory, MB")
    for (name, command), wall in zip(runs.items(), bench.fastest(*runs.values()), strict=True):
        row(name, f"{wall:.1f}", f"{peak_megabytes(command):.0f}")


def startup(bench: Bench) -> None:
    one_clip = {"path": corpus(bench.data, "flac", 0)}
    runs = {
        "--help": [sys.executable, "-m", "featstats_pl", "--help"],
        "import lightning": [sys.executable, "-c", "import lightning"],
        "fit on one clip, output.report=false": bench.fit(one_clip, "caiman", "output.report=false"),
        "fit on one clip": bench.fit(one_clip, "caiman"),
    }
    header("Command", "Wall time, s")
    for name, wall in zip(runs, bench.fastest(*runs.values()), strict=True):
        row(name, f"{wall:.2f}")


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
