"""The commands without a config file, and with another toolkit's statistics."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
from running import Running, cli, exec_cli, fit, stats, visible_files, write_config
from samples import assert_caiman, encoded, speech, write

CPU = "trainer.accelerator=cpu"


def test_from_a_folder_to_statistics_that_remember_their_config(clips):
    os.rename("speech", odd := "my ${speech}, 'a=b'")
    write(f"{odd}/notes.pdf", "")
    cli("fit", odd).failed(2, "--preset", "caiman", "whisper")
    assert "1 .pdf" in cli("fit", odd, "--preset", "caiman", "--output", "out", CPU, "output.report=false").ok().said
    assert_caiman(stats(), clips)
    cli("fit", "--config", "out", "--output", "again").ok()
    assert_caiman(stats("again"), clips)
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    cli("check", "../out").ok()
    cli("check", "../out", "--preset", "kaldi").failed(1, "frontend.preset is caiman in ../out but kaldi")
    cli("fit", "--config", "../out").failed(2, "Run the command from there")
    os.unlink(f"../{odd}/u00.flac")
    cli("check", "../out").failed(1, "inputs were changed")


def test_paths_and_flags_replace_a_configs_values(clips, shards):
    write_config("speech", frontend={"preset": "kaldi", "n_mels": 40})
    fit("shard-0.tar", "shard-1.tar", "--preset", "caiman", "--output", "other").ok()
    assert (stats("other")["utterances"], len(stats("other")["sources"])) == (8, 1)
    assert (stats("other")["frontend"]["preset"], stats("other")["frontend"]["n_mels"]) == ("caiman", 40)
    cli("fit").failed(2, "corpus/ --preset")


def test_another_toolkits_statistics_are_converted_and_checked(clips):
    write_config("speech", output={"formats": ["wenet", "fairseq"]})
    fit().ok()
    for name in ("global_cmvn", "gcmvn.npz"):
        shutil.copy(f"out/{name}", name)
    cli("export", "global_cmvn", "--formats", "torchaudio", "--output", "converted").ok()
    np.testing.assert_allclose(json.loads(Path("converted/global_stats.json").read_text())["mean"], stats()["mean"])
    cli("export", "gcmvn.npz", "--formats", "kaldi", "--output", "converted").failed(1, "number of frames")
    cli("export", "gcmvn.npz", "--formats", "torchaudio", "--output", "out").failed(2, "another result")
    cli("check", "global_cmvn", "speech", "--preset", "caiman").ok()
    cli("check", "global_cmvn", "speech", "--preset", "kaldi").failed(1, "does not normalise")


def test_names_from_the_data_cannot_steer_the_terminal(clips):
    write("speech/\x1b[2J\x07.flac", encoded(speech(0))[:3000])
    write_config("speech")
    assert "\x1b" not in fit().failed(1, "[2J").said


def fit_without_jinja():
    import sys

    from featstats_pl.cli import main

    sys.modules["jinja2"] = None
    return main(["fit", "--config", "stats.yaml", "output.report=true"])


def test_a_failing_report_does_not_cost_the_statistics(clips):
    write_config("speech")
    assert "The report failed" in Running(fit_without_jinja, []).wait().ok().said
    assert_caiman(stats(), clips)
    assert "report.html" not in visible_files()


def test_a_first_run_blames_no_stage_for_compiling(clips):
    arguments = ["fit", "speech", "--preset", "caiman", "--output", "out", CPU, "output.report=false"]
    said = exec_cli(*arguments, env={"NUMBA_CACHE_DIR": os.path.abspath("kernels")}).ok().said
    assert "Compiling the kernel" in said and "Most of it went on compiling" in said
    assert "The limit was" not in said
    assert_caiman(stats(), clips)


def test_a_copied_project_is_judged_and_rewritten_and_not_its_original(clips):
    os.renames("speech", "original/speech")
    os.chdir("original")
    write_config("speech", output={"dir": os.path.abspath("exp/out")})
    fit().ok()
    before = visible_files("exp/out")
    os.chdir("..")
    shutil.copytree("original", "copy")
    os.unlink("copy/speech/u10.flac")
    cli("check", "copy/exp/out").failed(1, "do not fit")
    cli("check", "original/exp/out").ok()
    os.chdir("copy")
    cli("fit", "--config", "exp/out").ok()
    assert_caiman(stats("exp/out"), clips[:10])
    assert visible_files("../original/exp/out") == before
    shutil.copytree("../original/exp/out", "../model")  # the result alone
    cli("check", "../model").ok()
