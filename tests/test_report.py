"""The report and its findings, and `check`, on clean and on planted data."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import soxr
import torch
from running import cli, fit, stats, write_config
from samples import encoded, speech, tar_bytes, write, write_clips, write_tar
from test_jobs import token_config

CLEAN = [speech(n) * 0.8 ** (n // 18) for n in range(36)]


def telephone(samples):
    return soxr.resample(soxr.resample(samples, 16000, 8000), 8000, 16000)


FAULTS = {
    "Digital silence": lambda: encoded(np.concatenate([speech(0), np.zeros(16000)])),
    "Narrowband audio": lambda: encoded(telephone(speech(1))),
    "Clipping": lambda: encoded(speech(2) * 4),
    "Mixed sample rates": lambda: encoded(soxr.resample(speech(3), 16000, 44100), rate=44100),
    "Unusual utterances": lambda: encoded(np.random.default_rng(0).uniform(-0.5, 0.5, 30000)),
}


def findings(said):
    return dict(re.findall(r"^Finding: +([^.]+)\. (.*)$", said, re.MULTILINE))


@pytest.fixture
def corpus():
    write_clips("speech", CLEAN)
    write_config("speech", frontend={"preset": "caiman"}, output={"report": True})


@pytest.mark.parametrize("preset", ["caiman", "kaldi", "whisper", "torchaudio_rnnt"])
def test_clean_speech_raises_no_finding(corpus, preset):
    assert not findings(fit(f"frontend.preset={preset}").ok().said)
    assert "No findings." in Path("out/report.html").read_text()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_named(corpus, fault):
    write("speech/planted.flac", FAULTS[fault]())
    found = findings(fit(ranks=2).ok().said)
    assert set(found) - {"Unusual utterances"} <= {fault} and found[fault].endswith("Examples: speech/planted.flac.")
    assert re.search(
        rf"<strong>{fault}\.</strong>.*<code>speech/planted\.flac", Path("out/report.html").read_text(), re.S
    )


def test_constant_bins_are_found(corpus):
    said = fit("frontend.n_mels=256", "output.formats=safetensors").ok().said
    assert said.index("are empty") < said.index("Counted") and findings(said)["Constant bins"].startswith("Bins 0,")


def test_what_the_report_needs_merges_and_resumes(corpus):
    write("speech/planted.flac", FAULTS["Digital silence"]())
    fit("output.dir=whole").ok()
    for part in (0, 1, 1):
        fit("--part", f"{part}/2").ok()
    assert "Digital silence" in findings(cli("merge", "out", "--output", "out").ok().said)
    for key in ("histogram", "lengths", "flat_frames", "extremes"):
        assert stats()["profile"][key] == stats("whole")["profile"][key]
    os.unlink("out/report.html")
    assert "Digital silence" in findings(cli("report", "out").ok().said) and Path("out/report.html").exists()


def only_caimans_files(folder):
    os.mkdir("bare")
    for name in ("melmeans.pt", "melvars.pt", "meln.pt"):
        shutil.copy(f"{folder}/{name}", "bare")


def test_against_gives_the_shift_in_deviations(corpus):
    write_clips("quiet", [clip / 2 for clip in CLEAN])
    fit().ok()
    fit("data.sources=quiet", "output.dir=old", "output.report=false").ok()
    only_caimans_files("old")
    expected = np.mean(np.log(4) / np.sqrt(stats("old")["var"]))
    for other in ("old", "bare"):
        said = cli("report", "out", "--against", other).ok().said
        assert float(re.search(r"shift by ([\d.]+) deviations", said)[1]) == pytest.approx(expected, abs=0.02)
    assert "Against bare" in Path("out/report.html").read_text()
    assert "keep the old statistics" in cli("report", "old", "--against", "bare").ok().said


def test_the_report_of_token_counts():
    token_config()
    fit("output.report=true").ok()
    assert re.findall(r'<img alt="([^"]+)"', Path("out/report.html").read_text()) == [
        "Rank against frequency",
        "Codebook usage",
    ]


def test_in_a_browser_names_stay_text_and_the_charts_show(corpus):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    name = "<img src=x onerror=document.title='ran'><script>document.title='ran'"
    write_tar("a.tar", {name: (np.zeros(16000), ""), f"{name}2": (np.zeros(10), "")})
    fit(f'data.sources=[speech, {{path: a.tar, name: "{name}"}}]').ok()
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = [browser, *flags.split(), "--disable-component-update", f"--user-data-dir={Path('profile').absolute()}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [
        "--window-size=1000,2400",
        Path("out/report.html").absolute().as_uri(),
    ]
    page = subprocess.run([*command, "--dump-dom"], capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>Feature statistics</title>" in page and "<script" not in page and page.count("&lt;script&gt;") >= 3
    assert {source[:22] for source in re.findall(r'<img [^>]*src="([^"]*)"', page)} == {"data:image/png;base64,"}
    subprocess.run(
        [*command, f"--screenshot={Path('page.png').absolute()}"], capture_output=True, timeout=120, check=True
    )
    pixels = matplotlib.image.imread("page.png")[..., :3]
    assert (abs(pixels - np.array([0x1F, 0x6F, 0xB2]) / 255).max(axis=2) < 0.05).sum() > 2000  # the charts' blue


CHECK = ("check", "out", "--config", "stats.yaml")


def test_check_names_what_differs(corpus, shards):
    write_config("speech", "shard-*.tar", frontend={"preset": "caiman"})
    fit().ok()
    cli(*CHECK, "frontend.dither=0.1", "data.seed=5", "data.batch_size=2").ok()
    cli(*CHECK, "frontend.n_mels=64").failed(1, "frontend.n_mels is 80 in out but 64 in the config")
    cli(*CHECK, "data.max_duration=3").failed(1, "data.max_duration is unset in out but 3.0")
    os.rename("shard-1.tar", "shard-3.tar")
    cli(*CHECK).ok()
    os.remove("shard-3.tar")
    write("shard-3.tar", tar_bytes([("new.flac", encoded(speech(1)))]))
    write("speech/new.flac", encoded(speech(0)))
    cli(*CHECK).failed(1, "added: shard-3.tar", "removed: shard-1.tar", "changed: speech")
    fit().ok()
    torch.save(torch.zeros(80), "out/melmeans.pt")
    cli(*CHECK).failed(1, "melmeans.pt")


def test_check_samples_and_so_works_on_caimans_files_alone():
    generator = np.random.default_rng(0)
    write_clips(
        "speech", [speech(n)[generator.integers(9000) :][:8000] * generator.uniform(0.1, 1) for n in range(900)]
    )
    write_config("speech", frontend={"preset": "kaldi"})
    fit().ok()
    only_caimans_files("out")
    assert "within its error" in cli("check", "bare", *CHECK[2:]).ok().said
    cli("check", "bare", *CHECK[2:], "frontend.scale=1").failed(1, "does not normalise")
    cli("check", "bare", *CHECK[2:], "frontend.scale=1", "frontend.log_floor=1e-30").failed(1, "32768")
    cli("check", "bare", *CHECK[2:], "frontend.n_mels=40").failed(1, "80 bins")
