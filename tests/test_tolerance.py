"""Sampling until the answer is known."""

import os

import numpy as np
import pytest
from running import cli, fit, stats, write_config
from samples import assert_caiman, assert_same, speech, write, write_tar

from benchmarks.sampling import as_units, one_run, utterances
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.sampling import FIRST_ARCHIVES, FIRST_CLIPS, _student_quantile


@pytest.mark.parametrize("order", ["speaker", "loudness"])
@pytest.mark.parametrize(("size", "first_round"), [(1, FIRST_CLIPS), (50, FIRST_ARCHIVES)])
def test_the_true_values_fall_inside_in_95_percent_of_runs(order, size, first_round):
    rows = utterances(60_000, order, bins=8)
    units, truth = as_units(rows, size), Moments.pooled(*rows)
    inside, read = np.mean([one_run(units, truth, first_round, 0.05, seed) for seed in range(200)], axis=0)
    assert inside >= 0.93 and read < (0.05 if size == 1 else 0.6)  # 0.93 is 95% less the simulation's own error


def test_a_loose_tolerance_does_not_stop_before_rare_extreme_clips_are_met():
    rows = utterances(120_000, "speaker", bins=8, silent_share=0.002)
    units, truth = as_units(rows, 1), Moments.pooled(*rows)
    inside, read = np.mean([one_run(units, truth, FIRST_CLIPS, 0.05, seed) for seed in range(200)], axis=0)
    assert inside >= 0.93 and read < 0.1


@pytest.mark.parametrize("degrees", [15, 23, 200])
def test_students_quantile(degrees):
    from scipy.stats import t

    for tail in (0.0125, 0.05 / 320, 0.001 / 320):
        assert _student_quantile(tail, degrees) == pytest.approx(t.isf(tail, degrees), rel=0.01)


def write_dump(name, count, offset):
    """Utterances of 20 frames, sorted by level."""
    generator = np.random.default_rng(count)
    values = generator.normal(size=(count, 20, 4)) + np.sort(generator.normal(offset, 0.5, count))[:, None, None]
    os.mkdir(name)
    np.save(f"{name}/0_1.npy", values.reshape(-1, 4))
    write(f"{name}/0_1.len", "20\n" * count)
    return values.reshape(-1, 4)


def test_a_sample_is_marked_weighted_by_source_and_the_same_on_any_ranks():
    frames = np.concatenate([write_dump("large", 20000, 0), write_dump("small", 400, 3)])
    write_config("large", "small", frontend=None, stats={"tolerance": 0.05})
    assert "A sample:" in fit("output.report=true").ok().said
    result, sample = stats(), stats()["sample"]
    assert result["utterances"] == sample["drawn"] < 0.2 * sample["of"]
    assert max(sample["mean_error"] + sample["std_error"]) <= 0.05
    assert (abs(result["mean"] - frames.mean(0)) / frames.std(0) <= sample["mean_error"]).all()
    assert (abs(np.sqrt(result["var"] / frames.var(0)) - 1) <= sample["std_error"]).all()
    fit("output.dir=ranks", ranks=2).ok()
    assert_same(result, stats("ranks"))
    cli("check", "out", "--config", "stats.yaml").ok()


def test_it_is_exact_if_the_data_runs_out(clips):
    more = [speech(n)[n * 100 :][:6000] for n in range(40)]
    for number, clip in enumerate(more):
        write_tar(f"shards/{number}.tar", {"u": (clip, "")})
    write_config("speech", "shards", stats={"tolerance": 0.001})
    fit(ranks=2).ok()
    assert_caiman(stats(), clips + more)
    assert stats()["sample"] is None


def test_it_is_refused_with_parts_dumps_and_tokens():
    write_config("speech", stats={"tolerance": 0.01})
    fit("--part", "0/2").failed(2, "tolerance", "--part")
    fit(command="dump").failed(2, "tolerance", "dump")
    fit("stats.tokens.column=0").failed(2, "tolerance", "tokens")
