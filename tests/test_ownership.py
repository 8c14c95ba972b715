"""No command loses a file, and each format's file is held to the result beside it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from running import TESTS, cli, fit, stats, visible_files, write_config
from samples import encoded, speech, write
from test_formats import FRAMES, result_of

from featstats_pl import FeatstatsError, Result
from featstats_pl.output.folder.verify import file_problems
from featstats_pl.output.formats.table import FORMATS
from featstats_pl.output.reference import load_statistics
from featstats_pl.stats.mean_and_variance import Groups


def test_another_tools_files_stop_a_run_before_it_reads(clips):
    write("wav.scp", "u touch was-read; cat speech/u00.flac |")
    write_config({"path": "wav.scp", "allow_pipes": True})
    write("out/stats.json", '{"wer": 4.2}')
    for name in ("melmeans.pt", "melvars.pt"):
        torch.save(torch.ones(80), f"out/{name}")
    before = visible_files()
    for flags in ([], ["--dry-run"]):
        fit(*flags).failed(1, "stats.json, melmeans.pt, melvars.pt", "did not write")
    with pytest.raises(FeatstatsError, match="did not write"):
        result_of(FRAMES).save("out")
    result_of(FRAMES).save("other", [])
    cli("export", "other", "--formats", "wenet,caiman", "--output", "out").failed(1, "melmeans.pt")
    cli("merge", "other", "--output", "out").failed(1, "stats.json")
    assert visible_files() == before and not Path("was-read").exists()
    assert load_statistics("out").mean.tolist() == [1] * 80


def test_a_file_that_appears_during_the_run_costs_neither_itself_nor_the_result(clips):
    write("wav.scp", "u echo mine > out/melvars.pt; cat speech/u00.flac |")
    write_config({"path": "wav.scp", "allow_pipes": True})
    assert "kept as melvars.pt.kept-1" in fit().ok().said
    assert Path("out/melvars.pt.kept-1").read_text() == "mine\n"
    np.testing.assert_allclose(torch.load("out/melvars.pt"), stats()["var"], rtol=1e-6)


def test_exports_are_written_again_and_edited_files_are_kept():
    result_of(FRAMES).save("out", ["kaldi", "fairseq", "espnet"])
    cli("export", "out", "--formats", "wenet,torchaudio").ok()
    write("out/cmvn.mat", "edited, and written again")
    write("out/gcmvn.npz", "edited, and outdated")
    result_of(FRAMES + 1).save("out", ["kaldi"])
    exported = visible_files()["global_stats.json"]
    np.testing.assert_allclose(json.loads(exported)["mean"], FRAMES.mean(0) + 1)
    result_of(FRAMES * [1, 0, 1]).save("out", ["kaldi"])  # which torchaudio's format cannot hold
    files = visible_files()
    assert files.pop("cmvn.mat.kept-1") == b"edited, and written again"
    assert files.pop("gcmvn.npz") == b"edited, and outdated"
    assert files.pop("global_stats.json.kept-1") == exported
    assert sorted(files) == ["cmvn.mat", "global_cmvn", "skipped.jsonl", "stats.json"]
    assert json.loads(files["global_cmvn"])["var_stat"][1] == 0


def test_an_edited_list_stays_where_it_is(clips):
    write("speech/a.flac", encoded(speech(2) * 4))
    write_config("speech", output={"report": True})
    fit().ok()
    write("out/findings/clipping.txt", "chosen by ear\n")
    assert "clipping-2.txt" in cli("report", "out").ok().said
    assert Path("out/findings/clipping-2.txt").read_text() == "speech/a.flac\n"
    os.unlink("speech/a.flac")
    fit("output.report=false").ok()
    assert visible_files("out/findings") == {"clipping.txt": b"chosen by ear\n"}


def test_a_runs_own_inputs_never_move(clips):
    rows = "".join(json.dumps({"audio_filepath": f"speech/u{n:02}.flac", "duration": 1}) + "\n" for n in range(2))
    write_config("speech", output={"table": True})
    fit().ok()
    write("out/utterances.jsonl", rows)
    fit("data.sources=out/utter*.jsonl").failed(1, "utterances.jsonl is an input")
    shutil.copy("stats.yaml", "out/skipped.jsonl")
    cli("fit", "--config", "out/skipped.jsonl").failed(1, "skipped.jsonl is an input")
    fit("data.sources=out/utter*.jsonl", "output.table=false").ok()
    assert Path("out/utterances.jsonl").read_text() == rows


def test_a_dump_never_lies_beside_another_front_ends_statistics(clips):
    write_config("speech")
    fit("frontend=kaldi", "output.dir=kaldi").ok()
    fit("--part", "0/2", "output.dir=kaldi", command="dump").failed(1, "statistics of another front end")
    fit("--part", "0/2", command="dump").ok()
    fit("--part", "1/2", "frontend=kaldi", command="dump").failed(1, "holds a dump (0_2.len, 0_2.npy)")
    cli("export", "kaldi", "--formats", "wenet", "--output", "out").failed(1, "holds a dump")
    fit("dump.shards=2", command="dump").ok()
    before = visible_files()
    fit("frontend=kaldi").failed(1, "holds a dump", "frontend.preset")
    with pytest.raises(FeatstatsError, match="holds a dump"):
        Result.load("kaldi").save("out")
    assert visible_files() == before
    fit("dump.shards=2", "frontend=kaldi", command="dump").ok()
    assert visible_files().keys() == {*before, "cmvn.mat"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_of_an_earlier_releases_folder_loses_nothing(order):
    shutil.copytree(TESTS / "data/release-1/mixed", "out", copy_function=shutil.copyfile)
    torch.save(torch.zeros(80), "out/melmeans.pt")
    write("out/findings/clipping.txt", "chosen by ear\n")
    ledger = json.loads(Path("out/.featstats/files.json").read_text())
    write("out/.featstats/files.json", json.dumps({**ledger, "files": [*ledger["files"], "findings/clipping.txt"]}))
    os.utime("out/.featstats/files.json", (0, os.stat("out").st_mtime + 100 * order))
    before = visible_files()
    result_of(FRAMES).save("out")
    assert visible_files()["melmeans.pt.kept-1"] == before["melmeans.pt"]
    assert visible_files()["findings/clipping.txt"] == before["findings/clipping.txt"]
    assert not any(file_problems(Result.load("out"), Path("out")))


def grouped(frames):
    result = result_of(frames)
    result.tally.statistics[Groups] = Groups({"a b": result_of(frames[:99]).moments})
    return result


@pytest.mark.parametrize("name", FORMATS)
def test_each_formats_file_is_verified(name):
    grouped(FRAMES).save("out", [name])
    grouped(FRAMES * (1 + 1e-9)).save("rounded", [name])
    grouped(FRAMES[1:]).save("other", [name])
    result = Result.load("out")
    assert not any(file_problems(result, Path("rounded")))
    for file in FORMATS[name].files:
        right = Path("out", file).read_bytes()
        for content in (Path("other", file).read_bytes(), right[: len(right) // 2], None):
            write(f"out/{file}", content) if content else os.unlink(f"out/{file}")
            (problem,) = file_problems(result, Path("out"))
            assert problem.startswith(file)
        write(f"out/{file}", right)
    result.formats = []
    assert any(file_problems(result, Path("other"))) and not any(file_problems(result, Path("nothing")))


def test_a_named_outputs_exports_are_verified_and_written_again():
    whole = result_of(FRAMES)
    whole.tally = type(whole.tally)(outputs={name: result_of(FRAMES + n).tally for n, name in enumerate("ab")})
    whole.save("out", ["wenet"])
    cli("export", "out/b", "--formats", "kaldi").ok()
    whole.save("out", ["wenet"])
    assert Path("out/b/cmvn.mat").exists() and not Path("out/a/cmvn.mat").exists()
    shutil.copy("out/b/cmvn.mat", "out/a")
    assert [problem.split()[0] for problem in file_problems(Result.load("out"), Path("out"))] == ["a/cmvn.mat"]
