"""Any split merges to the whole."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from featstats_pl.audio.stream import AudioFacts
from featstats_pl.base.errors import BadItem
from featstats_pl.output.encoding import decode, encode
from featstats_pl.stats.covariance import Covariance
from featstats_pl.stats.device_sums import BatchSums
from featstats_pl.stats.mean_and_variance import Groups, MeanAndVariance
from featstats_pl.stats.min_and_max import MinAndMax
from featstats_pl.stats.profile import Profile
from featstats_pl.stats.statistic import Options, SummedBatch
from featstats_pl.stats.sums import FrameSums
from featstats_pl.stats.table import STATISTICS
from featstats_pl.stats.tally import Tally
from featstats_pl.stats.tokens import TokenCounts
from featstats_pl.stats.utterances import UtteranceRows

TOKENS = SimpleNamespace(column=0, tokenizer=None)
OPTIONS = Options(SimpleNamespace(stats=SimpleNamespace(tokens=TOKENS), data=SimpleNamespace(sources=[])), None)


def tally_of(utterances):
    """With every statistic of the table. `utterances` are by number."""
    tally, sums = Tally(len(utterances), sum(map(len, utterances.values()))), []
    tally.statistics = {kind: kind() for kind in STATISTICS}
    for number, values in utterances.items():
        cuts = np.random.default_rng(number).integers(1, len(values), 3) if len(values) > 1 else np.empty(0, int)
        blocks = np.split(values, np.unique(cuts))
        sums.append(FrameSums())
        for block in blocks:
            sums[-1].add_frames(block, subsampled=True)
        for kind in (kind for kind in STATISTICS if kind.needs_frames):
            own = kind()
            for block in blocks:
                own.see(np.rint(block) if kind is TokenCounts else block, OPTIONS)
            own.end_utterance(OPTIONS)
            tally.statistics[kind].merge(own)
    named = [
        SimpleNamespace(position=number, seconds=0, facts=AudioFacts(), id=f"u{number}", group=f"speaker {number % 3}")
        for number in utterances
    ]
    frames, rows = np.array([one.frames for one in sums]), np.array([one.rows for one in sums])
    for statistic in tally.statistics.values():
        statistic.update(SummedBatch(named, sums, frames, rows, tally.marks), OPTIONS)
    return tally


def merged_at_random(utterances, generator):
    """In random groups and order, with some going through the saved form."""
    order = generator.permutation(len(utterances))
    groups = [group for group in np.split(order, np.sort(generator.integers(0, len(order), 6))) if len(group)]
    tallies = [tally_of({n: utterances[n] for n in group}) for group in groups]
    tallies.append(Tally())
    while len(tallies) > 1:
        taken = tallies.pop(generator.integers(len(tallies)))
        taken = Tally.from_record(decode(encode(taken.record()))) if generator.random() < 0.5 else taken
        tallies[generator.integers(len(tallies))].merge(taken)
    return tallies[0]


def test_the_next_test_knows_every_statistic():
    assert set(STATISTICS) == {MeanAndVariance, MinAndMax, Groups, Profile, Covariance, TokenCounts, UtteranceRows}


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

    covariance = np.cov(frames.T, bias=True).reshape(width, width)
    np.testing.assert_allclose(tally.get(Covariance).matrix, covariance, rtol=0, atol=1e-11 * covariance.max())
    assert tally.get(TokenCounts).counts == Counter(np.rint(frames[:, 0]).tolist())

    histogram = tally.get(Profile).histogram
    sampled = np.concatenate([one[7::32] for one in utterances]).astype(np.float64)
    np.testing.assert_array_equal([histogram.low, histogram.high], [frames.min(axis=0), frames.max(axis=0)])
    for column, edges, counts in zip(sampled.T, histogram.edges(), histogram.counts, strict=True):
        np.testing.assert_array_equal(counts, 32 * np.histogram(column, edges)[0])
    levels = sorted((one.astype(np.float64).mean(), f"u{n}") for n, one in enumerate(utterances))
    assert [name for _, name in tally.get(Profile).extremes[0]] == [name for _, name in levels[:5] + levels[-5:]]


def test_a_huge_offset_costs_no_precision():
    generator = np.random.default_rng(0)
    noise = [np.round(generator.normal(size=(1000, 4)), 3) for _ in range(10)]
    tally = merged_at_random([1e9 + one for one in noise], generator)
    np.testing.assert_allclose(tally.moments.var, np.concatenate(noise).var(axis=0), rtol=1e-7)


def test_a_constant_has_exactly_zero_variance():
    utterances = [np.full((size, 3), -46.0517, np.float32) for size in range(3, 40)]
    assert not merged_at_random(utterances, np.random.default_rng(0)).moments.var.any()


def test_a_long_utterance_keeps_a_bounded_subsample():
    sums, block = FrameSums(), np.random.default_rng(0).normal(size=(5000, 512)).astype(np.float32)
    for _ in range(60):
        sums.add_frames(block, subsampled=True)
    assert sum(rows.size for rows in sums.sampled) <= 1 << 20
    assert sum(map(len, sums.sampled)) * sums.stride == pytest.approx(300000, rel=0.01)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_devices_sums_are_numpys(dtype):
    generator, lengths = np.random.default_rng(0), [1, 7, 8, 300, 40, 39]
    chunks = [(3e4 + 50 * generator.normal(size=(length, 5))).astype(dtype) for length in lengths]
    chunks[3][10:20] = 4
    found = list(BatchSums.of(torch.from_numpy(np.concatenate(chunks)), lengths, subsampled=True).chunks())
    assert [(one.frames, one.flat_frames, one.finite) for one in found] == [(n, 10 * (n == 300), True) for n in lengths]
    for one, chunk in zip(found, (chunk.astype(np.float64) for chunk in chunks), strict=True):
        expected = [chunk.mean(axis=0), chunk.var(axis=0) * len(chunk), chunk.min(axis=0), chunk.max(axis=0)]
        np.testing.assert_allclose(one.rows, expected, rtol=1e-12)
        np.testing.assert_array_equal(one.sampled[0], chunk[7::32])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200])
@pytest.mark.parametrize("frames", [1, 5])
def test_values_that_are_not_finite_or_would_overflow_are_refused(value, frames):
    values = np.ones((frames, 3), np.float64 if value == 1e200 else np.float32)
    values[-1, 1] = value
    with pytest.raises(BadItem, match="not finite"):
        FrameSums().add_frames(values, subsampled=False)
    on_device = BatchSums.of(torch.from_numpy(np.concatenate([np.ones_like(values), values])), [frames] * 2, False)
    assert [one.finite for one in on_device.chunks()] == [True, False]
