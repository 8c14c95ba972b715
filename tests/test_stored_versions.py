"""What a release stored still opens. Each folder data/format-N holds that version's files for the bundled speech."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from running import TESTS, cli

from featstats_pl import Result
from featstats_pl.migrations.progress import earlier_records
from featstats_pl.output.encoding import encode
from featstats_pl.stats.tally import Tally


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_result_and_its_saved_progress_open_whole(version):
    shutil.copytree(TESTS / f"data/format-{version}", "old")
    stored, result = json.loads(Path("old/stats.json").read_text()), Result.load("old")
    again = json.loads(encode(result.record()))
    for key in ("utterances", "frames", "skips", "marks", "mean", "frontend", "settings"):
        assert again[key] == stored[key]
    assert again["inputs"]["earlier"]["inputs"] == stored["inputs"]
    assert again["profile"]["histogram"] == stored["profile"]["histogram"] and list(again["groups"]) == list(
        stored["groups"]
    )
    np.testing.assert_allclose(result.var, stored["var"], rtol=1e-15)
    cli("export", "old", "--formats", "kaldi").ok()
    cli("report", "old").ok()

    total = Tally()
    for record in earlier_records(Path("old/progress.units")):
        total.merge(Tally.from_record(record["tally"]))
    assert total.frames == stored["frames"]
    np.testing.assert_allclose(total.moments.var, stored["var"], rtol=1e-12)
