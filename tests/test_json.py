"""With --json, standard output holds one object, however the command ends."""

import json
import os
import signal
from pathlib import Path

import pytest
from running import Running, rank_environments, stats, together, visible_files, wait_for, write_config
from samples import speech, write_clips

NOISY = """
import ctypes, os, sys, time, torch
print("on import")

class Front(torch.nn.Module):
    def forward(self, samples):
        print("from Python")
        ctypes.CDLL(None).puts(b"from C")
        os.system("echo from a child")
        return samples[:, : samples.shape[1] // 80 * 80].reshape(len(samples), -1, 80)

class Ending(Front):
    def __init__(self):
        super().__init__()
        open("started", "w").close()
        exec(os.environ["ENDING"])
"""


def _with_stdout_apart(*words):
    import sys

    from featstats_pl.cli import main

    sys.path.insert(0, os.getcwd())
    os.dup2(os.open("stdout", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    return main(words)


def start(*words, env=None):
    return Running(_with_stdout_apart, [*words, "--json"], env)


def answer(*running):
    """(the object, what went to standard error)."""
    finished = together(running)
    text = Path("stdout").read_text()
    os.unlink("stdout")
    found = json.loads(text, parse_constant=pytest.fail)
    assert found.get("status", 0) == finished.status and ("error" in found) == bool(finished.status), finished.said
    return found, finished.said


def run(*words, env=None):
    return answer(start(*words, env=env))[0]


def configure(name=None):
    write_clips("speech", [speech(0), speech(1).clip(-0.01, 0.01) * 100])
    Path("noisy.py").write_text(NOISY)
    frontend = {"class_path": f"noisy.{name}", "sample_rate": 16000} if name else "kaldi"
    write_config("speech", frontend=frontend, data={"num_workers": 0})
    return "--config", "stats.yaml"


def test_each_command_answers():
    config = configure()
    assert run("fit", *config, "--dry-run") == {"dry_run": True, "files": []}
    module = "frontend={class_path: a.B, sample_rate: 16000, init_args: {top: .inf, password: hunter22}}"
    shown = run("fit", "https://user:hunter22@host/a.tar", *config, module, "--print-config")
    assert shown["config"]["frontend"]["init_args"] == {"top": "inf"} and "hunter22" not in str(shown)
    part = run("fit", *config, "--part", "0/1", "output.report=true")
    assert part["part"] == [0, 1] and "out/parts/0_1/stats.json" in part["files"]
    merged = run("merge", "out", "--output", "out")
    assert all(merged[key] == stats()[key] for key in ("utterances", "frames", "skipped", "filtered"))
    assert [(one["title"], one["examples"]) for one in merged["findings"]][:1] == [("Clipping", ["speech/u01.flac"])]
    assert "out/melmeans.pt" in merged["files"] and all(map(os.path.exists, merged["files"]))
    assert run("export", "out", "--formats", "fairseq") == {"files": ["out/gcmvn.npz"]}
    assert run("check", "out") == {"fits": True, "reasons": []}
    unfit = run("check", "out", "--preset", "caiman")
    assert unfit["fits"] is False and "frontend.preset is kaldi in out but caiman in the config" in unfit["reasons"]
    assert run("compare", "out/gcmvn.npz", "out", "--max-shift", "0")["max_shift"] > 0


def test_a_dump_that_is_still_current_lists_its_files_again():
    config = configure()
    for _ in range(2):
        assert set(run("dump", *config)["files"]) == {f"out/{name}" for name in visible_files()}


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["fit", "--part", "https://user:hunter22@host"],
        ["export", "a"],
        ["fit", "--token=hunter22"],
        ["compare", "a", "https://user:hunter22@host/stats.json"],
        ["fit", "a", "--output", "s3://bucket/stats"],
    ],
)
def test_bad_usage(words):
    found, said = answer(start(*words))
    assert found["status"] == 2 and "usage:" in said and "hunter22" not in said + found["error"]


def test_a_name_that_is_not_utf8():
    run("check", os.fsdecode(b"\xff"))["error"].encode()


def test_what_the_users_code_prints_on_any_rank_goes_to_standard_error():
    config = configure("Front")
    ranks = [start("fit", *config, "data.num_workers=1", env=env) for env in rank_environments(2)]
    found, said = answer(*ranks)
    assert found["utterances"] == 2 and all(f"from {one}" in said for one in ("Python", "a child"))


def test_only_the_first_rank_prints_a_failure():
    config = configure()
    Path("speech/bad.flac").write_bytes(Path("speech/u00.flac").read_bytes()[:3000])
    assert "bad.flac" in answer(*(start("fit", *config, env=env) for env in rank_environments(2)))[0]["error"]


@pytest.mark.parametrize("ending", ["sys.exit(0)", "raise KeyError('https://user:hunter22@host/a')"])
def test_an_unexpected_end(ending):
    found = run("fit", *configure("Ending"), env={"ENDING": ending})
    assert found["status"] in (1, 2) and "hunter22" not in found["error"]


def test_a_signal():
    running = start("fit", *configure("Ending"), env={"ENDING": "time.sleep(100)"})
    wait_for(Path("started").exists)
    os.kill(running.pid, signal.SIGTERM)
    assert answer(running)[0] == {"error": "Stopped by SIGTERM.", "status": 143}
