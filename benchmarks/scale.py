"""Large listings, many speakers and a large dump."""

import io
import json
import os
import shutil
import subprocess
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile

from benchmarks.corpus import RATE, clip, corpus, made_once
from benchmarks.measure import Bench, header, peak_megabytes, row, seconds

_CLIPS = 1000
_TEXT = "a transcript of about the usual length for a clip of some twelve seconds, which is thirty words or so " * 2


def _manifest(bench: Bench, count: int, speakers: int) -> Path:
    """Distinct entries, through links, over a thousand clips of 0.1 s."""

    def write(folder: Path) -> None:
        (folder / "clips").mkdir()
        for number in range(_CLIPS):
            soundfile.write(folder / f"clips/{number}.wav", clip(number % 50)[number * 100 :][:1600], RATE)
        for number in range(-(-count // _CLIPS)):
            (folder / f"book-{number}").symlink_to("clips")
        with open(folder / "train.jsonl", "w") as file:
            for number in range(count):
                name = f"book-{number // _CLIPS}/{number % _CLIPS}.wav"
                entry = {"audio_filepath": name, "duration": 0.1, "text": _TEXT, "speaker": f"s{number % speakers}"}
                print(json.dumps(entry), file=file)

    return made_once(bench.data / f"manifest-{count}", write) / "train.jsonl"


def _shards(bench: Bench, count: int) -> str:
    def write(folder: Path) -> None:
        soundfile.write(folder / "clip.wav", clip(0)[:1600], RATE)
        for number in range(count):
            if number % 10_000:
                os.link(folder / f"{number - 1:06}.tar", folder / f"{number:06}.tar")
                continue
            with tarfile.open(folder / f"{number:06}.tar", "w") as tar:
                tar.add(folder / "clip.wav", "clip.wav")

    return f"{made_once(bench.data / f'tars-{count}', write)}/{{000000..{count - 1:06}}}.tar"


def _until_first_shard(bench: Bench, command: list[str]) -> tuple[float, float, float]:
    """(seconds until a shard is saved, the rank's peak MB, the most MB that a worker holds alone)."""
    shutil.rmtree(bench.out, ignore_errors=True)
    started = time.perf_counter()
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not any(bench.out.glob(".featstats/progress/*/*")):
            time.sleep(0.05)
            if process.poll() is not None:
                raise SystemExit(f"{' '.join(command)} ended early")
        elapsed = time.perf_counter() - started
        time.sleep(1)
        status = Path(f"/proc/{process.pid}/status").read_text()
        worker = max((child.memory_full_info().uss for child in process.children()), default=0)
        process.terminate()
    return elapsed, int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6, worker / 1e6


def listings(bench: Bench) -> None:
    header("Listing", "Until the first shard is saved, s", "Rank's peak, MB", "Each worker's own, MB")
    sources = {f"{count:,} utterances": _manifest(bench, count, count // 50) for count in (5_000, 500_000, 5_000_000)}
    sources |= {f"{count:,} shards": _shards(bench, count) for count in (10_000, 100_000)}
    for name, path in sources.items():
        row(name, *(f"{value:.0f}" for value in _until_first_shard(bench, bench.fit({"path": path}, "caiman"))))
    print()
    header("Listing", "First run, s", "Unchanged rerun, s", "Saved progress, files", "Saved progress, kB")
    for count in (10_000, 100_000):
        command = bench.fit({"path": _shards(bench, count)}, "caiman")
        times = seconds(command), seconds([word for word in command if word != "--recompute"])
        sizes = [file.stat().st_size for file in bench.out.glob(".featstats/progress/*/*")]
        row(f"{count:,} shards", *(f"{value:.0f}" for value in times), len(sizes), sum(sizes) // 1000)


def unchanged(bench: Bench) -> None:
    """`check` on a folder of a million files, each with an inode of its own."""
    count = 1_000_000

    def write(folder: Path) -> None:
        clips = []
        for number in range(_CLIPS):
            soundfile.write(encoded := io.BytesIO(), clip(number % 50)[number * 100 :][:1600], RATE, format="WAV")
            clips.append(encoded.getvalue())
        for number in range(count):
            path = folder / f"{number // _CLIPS}/{number % _CLIPS}.wav"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(clips[number % _CLIPS])

    command = bench.fit({"path": made_once(bench.data / f"files-{count}", write)}, "caiman", "output.report=false")
    first = seconds(command)
    check = [*command[: command.index("fit")], "check", str(bench.out)]
    header("Files", "The pass, s", "check, s")
    row(f"{count:,}", f"{first:.0f}", f"{min(seconds(check) for _ in range(bench.repeats)):.1f}")


def speakers(bench: Bench) -> None:
    header("Run on 100,000 utterances", "Peak memory, MB")
    source = {"path": _manifest(bench, 100_000, 100_000)}
    row("No groups", f"{peak_megabytes(bench.fit(source, 'kaldi')):.0f}")
    peak = peak_megabytes(bench.fit(source, "kaldi", "stats.group_by=speaker", "output.formats=kaldi"))
    row(f"{len(bench.result()['groups']):,} speakers, with Kaldi's table", f"{peak:.0f}")


def dump(bench: Bench) -> None:
    header("One dump shard, GB", "Peak memory, MB")
    for hours in (bench.hours / 10, bench.hours):
        command = bench.fit({"path": corpus(bench.data, "wav", hours)}, "kaldi", "frontend.hop_length=36")
        command[command.index("fit")] = "dump"
        peak = peak_megabytes(command)
        row(f"{np.load(bench.out / '0_1.npy', mmap_mode='r').nbytes / 1e9:.1f}", f"{peak:.0f}")
        shutil.rmtree(bench.out)


def rows(bench: Bench) -> None:
    """Over a dump of one frame for each utterance, in which every hundredth is far out and so goes on a list."""
    header("Utterances", "Peak without rows, MB", "With the table and the lists, MB", "Rows", "Listed")
    for count in (100_000, 1_000_000):

        def write(folder: Path, count: int = count) -> None:
            frames = np.random.default_rng(0).normal(size=(count, 8)).astype(np.float32)
            frames[::100] += 100
            np.save(folder / "0_1.npy", frames)
            (folder / "0_1.len").write_text("1\n" * count)

        source = {"path": made_once(bench.data / f"rows-{count}", write)}
        peaks = [peak_megabytes(bench.fit(source, None, wish)) for wish in ("output.report=false", "output.table=true")]
        lines = [(bench.out / name).read_bytes().count(b"\n") for name in ("utterances.jsonl", "findings/unusual.txt")]
        row(f"{count:,}", *(f"{peak:.0f}" for peak in peaks), *(f"{one:,}" for one in lines))


PARTS = {"rows": rows, "listings": listings, "unchanged": unchanged, "speakers": speakers, "dump": dump}
