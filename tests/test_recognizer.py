"""examples/recognizer.py in real processes: two ranks, a kill, a resume, and an error rate counted here again."""

import re
import runpy
import shutil
import sys
import tarfile
from pathlib import Path

import soundfile
import torch
from running import ROOT, Running, rank_environments, stats, together, wait_for

SCRIPT = ROOT / "examples/recognizer.py"
ARGUMENTS = ["train", "test", "--devices", "2", "--save-every", "1", "--output", "run"]
OVERRIDES = ["data.num_workers=0", "output.report=false", "data.batch_size=1"]


def run_script(epochs):
    sys.path.insert(0, str(SCRIPT.parent))
    sys.argv = [str(SCRIPT), *ARGUMENTS, "--epochs", str(epochs), *OVERRIDES]
    runpy.run_path(str(SCRIPT), run_name="__main__")


def start(epochs):
    return [Running(run_script, [epochs], {**env, "CUDA_VISIBLE_DEVICES": ""}) for env in rank_environments(2)]


def checkpoints():
    return sorted(Path("run").glob("step=*.ckpt"))


def edit_distance(said, meant):
    row = list(range(len(meant) + 1))
    for letter in said:
        above = row
        row = [above[0] + 1]
        for place, other in enumerate(meant):
            row.append(min(above[place] + (letter != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def errors_and_letters(checkpoint, clip):
    example = runpy.run_path(str(SCRIPT))
    model = example["Recognizer"]().eval()
    model.load_state_dict(torch.load(checkpoint, weights_only=False)["state_dict"])
    samples = torch.from_numpy(soundfile.read(clip, dtype="float32")[0])
    scores, _ = model(samples[None], torch.tensor([len(samples)]))
    said = "".join(example["LETTERS"][token] for token in scores[0].argmax(-1).unique_consecutive()).replace("_", "")
    meant = clip.with_suffix(".txt").read_text()
    return edit_distance(said, meant), len(meant)


def test_it_is_killed_resumes_and_scores_each_utterance_once():
    assert len(SCRIPT.read_text().splitlines()) < 100
    with tarfile.open(ROOT / "examples/speech/synthetic-002.tar") as tar:
        tar.extractall("train")
    Path("test").mkdir()
    for number in (12, 13, 14, 15, 16):  # an odd number, so one rank fills its last step with a repeat
        for suffix in ("flac", "txt"):
            shutil.copy(f"train/synthetic-{number}.{suffix}", "test")

    ranks = start(epochs=10_000)
    try:
        wait_for(lambda: checkpoints() or ranks[0].status is not None)
    finally:
        for rank in ranks:
            rank.kill()
    killed = [rank.wait() for rank in ranks]
    assert killed[0].status == -9, killed[0].said
    assert stats("run/stats")["utterances"] == 6
    resumed_from = checkpoints()[-1]

    epochs = torch.load(resumed_from, weights_only=False)["epoch"] + 25
    said = together(start(epochs)).ok().said
    assert re.search(rf"Restored all states .*{resumed_from.name}", said), said
    counts = [errors_and_letters(checkpoints()[-1], clip) for clip in Path("test").glob("*.flac")]
    errors, letters = map(sum, zip(*counts, strict=True))
    assert 0 < errors < letters, "only a model that is partly right can show an utterance that counts twice"
    assert f"Character error rate: {errors / letters:.2%}" in said
