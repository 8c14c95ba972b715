"""Any split merges to the whole."""

import numpy as np
import pytest

from featstats_pl.errors import BadItem
from featstats_pl.results.encoding import decode, encode
from featstats_pl.stats.pooling import Summed, pool
from featstats_pl.stats.sums import FrameSums
from featstats_pl.stats.tally import Tally


def summed(number, values, generator):
    sums = FrameSums(subsampled=True)
    for block in np.split(values, np.unique(generator.integers(1, len(values), 3)) if len(values) > 1 else []):
        sums.add(block)
    return Summed(f"u{number}", f"speaker {number % 3}", sums)


def merged_at_random(utterances, generator):
    """In random groups and order, with some going through the saved form."""
    order = generator.permutation(len(utterances))
    groups = [group for group in np.split(order, np.sort(generator.integers(0, len(order), 6))) if len(group)]
    tallies = [pool([summed(n, utterances[n], generator) for n in group], "place", None) for group in groups]
    tallies.append(Tally())
    while len(tallies) > 1:
        taken = tallies.pop(generator.integers(len(tallies)))
        taken = Tally.from_record(decode(encode(taken.record()))) if generator.random() < 0.5 else taken
        tallies[generator.integers(len(tallies))].merge(taken)
    return tallies[0]


@pytest.mark.parametrize("seed", range(30))
def test_any_split_merges_to_the_whole(seed):
    generator, dtype = np.random.default_rng(seed), (np.float16, np.float32, np.float64, np.int32)[seed % 4]
    offset, width = generator.choice([0, 300, 3e4]), generator.integers(1, 20)
    sizes, scales = generator.integers(1, 300, 25), generator.uniform(20, 200, 25)
    utterances = [
        generator.normal(offset, scale, (n, width)).astype(dtype) for n, scale in zip(sizes, scales, strict=True)
    ]
    tally, frames = merged_at_random(utterances, generator), np.concatenate(utterances).astype(np.float64)

    assert (tally.utterances, tally.frames, tally.moments.count) == (25, len(frames), len(frames))
    np.testing.assert_allclose(tally.moments.mean, frames.mean(axis=0), rtol=1e-12, atol=1e-11)
    np.testing.assert_allclose(tally.moments.var, frames.var(axis=0), rtol=1e-11)
    speaker = np.concatenate(utterances[1::3]).astype(np.float64)
    np.testing.assert_allclose(tally.groups["speaker 1"].var, speaker.var(axis=0), rtol=1e-11)

    histogram, sampled = tally.profile.histogram, np.concatenate([one[7::32] for one in utterances]).astype(np.float64)
    np.testing.assert_array_equal([histogram.low, histogram.high], [frames.min(axis=0), frames.max(axis=0)])
    for column, edges, counts in zip(sampled.T, histogram.edges(), histogram.counts, strict=True):
        np.testing.assert_array_equal(counts, 32 * np.histogram(column, edges)[0])
    levels = sorted((one.astype(np.float64).mean(), f"u{n}") for n, one in enumerate(utterances))
    assert [name for _, name in tally.profile.extremes[0]] == [name for _, name in levels[:5] + levels[-5:]]


def test_a_huge_offset_costs_no_precision():
    generator = np.random.default_rng(0)
    noise = [np.round(generator.normal(size=(1000, 4)), 3) for _ in range(10)]
    tally = merged_at_random([1e9 + one for one in noise], generator)
    np.testing.assert_allclose(tally.moments.var, np.concatenate(noise).var(axis=0), rtol=1e-7)


def test_a_constant_has_exactly_zero_variance():
    utterances = [np.full((size, 3), -46.0517, np.float32) for size in range(3, 40)]
    assert not merged_at_random(utterances, np.random.default_rng(0)).moments.var.any()


def test_a_long_utterance_keeps_a_bounded_subsample():
    sums, block = FrameSums(subsampled=True), np.random.default_rng(0).normal(size=(5000, 512)).astype(np.float32)
    for _ in range(60):
        sums.add(block)
    assert sum(rows.size for rows in sums.sampled) <= 1 << 20
    assert pool([Summed("", None, sums)], "", None).profile.histogram.counts[0].sum() == pytest.approx(300000, rel=0.01)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("frames", [1, 5])
def test_values_that_are_not_finite_are_refused(value, frames):
    values = np.ones((frames, 3), np.float32)
    values[-1, 1] = value
    with pytest.raises(BadItem, match="not finite"):
        FrameSums(subsampled=False).add(values)
