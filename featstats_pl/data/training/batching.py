"""Draws to batches of similar length, for each rank and step. Only lengths are used: nothing is read.

Neighbouring draws form a pool, which is sorted by length and cut into batches. Loose files can be read in any order, so
their batches are simply dealt round. Archives and segmented recordings are read in runs, so there each rank has lanes,
one for each worker, which take turns with the steps and each read a stretch of the epoch of their own. At last, batches
of about the same padded size are put into the same step, so that no rank waits for another.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Int64
from featstats_pl.data.training.draws import Draws

POOL_BATCHES = 24
FEWEST_POOL_BATCHES = 12
POOL_BATCHES_BY_DURATION = 64  # pads clips of 1 to 12 s by 2 to 3%
MOST_HELD_SECONDS = 3 * 3600  # a streamed pool is held in a worker's memory
OPEN_SEEKABLE_RUNS = 64  # read in turn, so that a pool mixes them
_ROUNDING = 1 + 1e-6  # of float32 lengths: ten clips of 1.2 s fit in 12 s


class BatchLayout(NamedTuple):
    """With the draws, this decides the batches."""

    ranks: int
    lanes: int  # in each rank
    batch_size: int | None
    batch_duration: float | None
    open_streams: int = 4  # how many runs that can only be streamed are read in turn


class PackingRules(NamedTuple):
    """A saved position is one in the plan that its own rules gave."""

    pool_batches: int = POOL_BATCHES
    even_steps: bool = True


class PackedEpoch(NamedTuple):
    batches: list[list[Int64]]  # by rank and step: the numbers of the draws
    reading_order: Int64  # the numbers of the draws, as streams come to them
    needed: int  # batches, before any were split to fill the steps
    fits: bool  # if not, there are no `batches`


def fewest_steps(draws: Draws, chosen: Int64, layout: BatchLayout) -> int:
    """Exact for batches by size, and a lower bound for batches by duration."""
    batches = len(chosen) / (layout.batch_size or math.inf)
    if cap := layout.batch_duration:
        batches = max(batches, np.minimum(draws.length[chosen], cap).sum() / cap / _ROUNDING)
    return math.ceil(batches / layout.ranks)


def _interleaved(draws: Draws, stretch: Int64, open_streams: int) -> Int64:
    """The same draws, with each stream's visits taken a few at a time and their draws in turn."""
    mixed = stretch.copy()
    for stream in np.unique(draws.stream[stretch]):
        slots = np.flatnonzero(draws.stream[stretch] == stream)
        starts = np.flatnonzero(np.diff(draws.visit[stretch[slots]], prepend=-1))
        sizes = np.diff(starts, append=len(slots))
        visit = np.repeat(np.arange(len(starts)), sizes)
        progress = (np.arange(len(slots)) - starts[visit] + 0.5) / sizes[visit]
        room = open_streams * OPEN_SEEKABLE_RUNS
        taken = np.where(draws.seekable[stretch[slots[starts]]], open_streams, OPEN_SEEKABLE_RUNS)
        turn = (np.cumsum(taken) - taken) // room
        mixed[slots] = stretch[slots][np.lexsort((progress, turn[visit]))]
    return mixed


def _cut(values: Int64, ends: Int64 | list[int]) -> list[Int64]:
    return [values[start:stop] for start, stop in pairwise(ends)]


def _pools_by_size(draws: Draws, stretch: Int64, count: int, pool_batches: int) -> list[list[Int64]]:
    """Exactly `count` batches, whose sizes differ by one at most."""
    ends, pools = np.arange(count + 1) * len(stretch) // count, []
    for first in range(0, count, pool_batches):
        own = ends[first : first + pool_batches + 1]
        pool = stretch[own[0] : own[-1]]
        pools.append(_cut(pool[np.argsort(draws.length[pool], kind="stable")], own - own[0]))
    return pools


def _filled(draws: Draws, pool: Int64, layout: BatchLayout, generator: np.random.Generator | None) -> list[Int64]:
    """As few batches as the limits allow, from the longest down."""
    assert layout.batch_duration
    jitter = generator.uniform(1, 1.02, len(pool)) if generator else 1  # or a small corpus would never regroup
    pool = pool[np.argsort(-draws.length[pool] * jitter, kind="stable")]
    longest_left = np.maximum.accumulate(draws.length[pool][::-1])[::-1]
    room = np.clip(layout.batch_duration * _ROUNDING // longest_left, 1, layout.batch_size or len(pool))
    ends = [0]
    while ends[-1] < len(pool):
        ends.append(min(len(pool), ends[-1] + int(room[ends[-1]])))
    if len(ends) > 2:  # the last two share alike, so that none is tiny
        ends[-2] = min(ends[-2], (ends[-3] + ends[-1] + 1) // 2)
    return _cut(pool, ends)


def _pools_by_duration(
    draws: Draws, stretch: Int64, layout: BatchLayout, streamed: bool, generator: np.random.Generator | None
) -> list[list[Int64]]:
    assert layout.batch_duration
    batches = fewest_steps(draws, stretch, layout._replace(ranks=1))
    held = MOST_HELD_SECONDS / layout.batch_duration if streamed else math.inf
    count = math.ceil(batches / np.clip(held, FEWEST_POOL_BATCHES, POOL_BATCHES_BY_DURATION))
    return [_filled(draws, pool, layout, generator) for pool in np.array_split(stretch, count)] if count else []


def _split_to(batches: list[Int64], count: int) -> list[Int64]:
    """Halves the largest until there are `count`. With fewer draws than that, the last batches are empty."""
    while len(batches) < count:
        sizes = np.array([len(batch) for batch in batches], np.int64)
        halved = {at for at in np.argsort(-sizes, kind="stable")[: count - len(batches)].tolist() if sizes[at] > 1}
        if not halved:
            return batches + [np.empty(0, np.int64)] * (count - len(batches))
        batches = [part for at, batch in enumerate(batches) for part in np.array_split(batch, 1 + (at in halved))]
    return batches


def _stretches(draws: Draws, chosen: Int64, layout: BatchLayout, counts: list[int]) -> list[Int64]:
    """One for each lane, with work in proportion to its `counts` of batches."""
    batches_before = np.cumsum([0, *counts])
    if not layout.batch_duration:
        return _cut(chosen, batches_before * len(chosen) // batches_before[-1])
    work = np.clip(draws.length[chosen] / layout.batch_duration, 1 / (layout.batch_size or math.inf), 1)
    return _cut(chosen, np.searchsorted(np.cumsum(work) - work / 2, batches_before / batches_before[-1] * work.sum()))


def _by_work(draws: Draws, batches: list[Int64]) -> list[Int64]:
    return sorted(batches, key=lambda batch: len(batch) * draws.length[batch].max(initial=0))


def _dealt_evenly(draws: Draws, batches: list[Int64], ranks: int, generator: np.random.Generator) -> list[Int64]:
    """Each `ranks` batches in a row are alike in work. None moves far, so a mixture stays even through the epoch."""
    steps = len(batches) // ranks
    windows = math.ceil(steps / POOL_BATCHES_BY_DURATION)
    dealt = []
    for start, stop in pairwise(np.arange(windows + 1) * steps // windows):
        ordered = _by_work(draws, batches[start * ranks : stop * ranks])
        for step in generator.permutation(stop - start):
            dealt += [ordered[step * ranks + rank] for rank in generator.permutation(ranks)]
    return dealt


def _matched(
    draws: Draws, of_ranks: list[list[Int64]], window: int, generator: np.random.Generator
) -> list[list[Int64]]:
    """Each rank keeps its batches. Within a window, all take their largest in one step, and so on down."""
    matched: list[list[Int64]] = [[] for _ in of_ranks]
    for start in range(0, len(of_ranks[0]), window):
        ordered = [_by_work(draws, batches[start : start + window]) for batches in of_ranks]
        order = generator.permutation(len(ordered[0]))
        for batches, own in zip(matched, ordered, strict=True):
            batches += [own[place] for place in order]
    return matched


def pack(
    draws: Draws,
    chosen: Int64,
    layout: BatchLayout,
    steps: int,
    *,
    streamed: bool,
    generator: np.random.Generator | None,
    rules: PackingRules,
) -> PackedEpoch:
    """The `chosen` draws in exactly `steps` batches for each rank. Without a `generator`, nothing is shuffled."""
    if not steps:
        return PackedEpoch([[] for _ in range(layout.ranks)], chosen, 0, not len(chosen))
    lanes = min(layout.lanes, steps)
    counts = [len(range(lane, steps, lanes)) for lane in range(lanes)] * layout.ranks
    counts = counts if streamed else [sum(counts)]
    stretches = _stretches(draws, chosen, layout, counts)
    if streamed and generator:
        stretches = [_interleaved(draws, stretch, layout.open_streams) for stretch in stretches]
    of_lanes = []
    for stretch, count in zip(stretches, counts, strict=True):
        if layout.batch_duration:
            pools = _pools_by_duration(draws, stretch, layout, streamed, generator)
        else:
            pools = _pools_by_size(draws, stretch, count, rules.pool_batches)
        of_lanes.append(
            [pool[at] for pool in pools for at in (generator.permutation(len(pool)) if generator else range(len(pool)))]
        )
    reading_order, needed = np.concatenate(stretches), sum(map(len, of_lanes))
    if any(len(batches) > count for batches, count in zip(of_lanes, counts, strict=True)):
        return PackedEpoch([], reading_order, needed, False)
    of_lanes = [_split_to(batches, count) for batches, count in zip(of_lanes, counts, strict=True)]
    if generator and rules.even_steps and layout.ranks > 1:
        if streamed:
            window = FEWEST_POOL_BATCHES if layout.batch_duration else rules.pool_batches
            for lane in range(lanes):
                of_lanes[lane::lanes] = _matched(draws, of_lanes[lane::lanes], window, generator)
        else:
            of_lanes = [_dealt_evenly(draws, of_lanes[0], layout.ranks, generator)]
    of_ranks = [
        [of_lanes[rank * lanes + step % lanes][step // lanes] for step in range(steps)]
        if streamed
        else of_lanes[0][rank :: layout.ranks]
        for rank in range(layout.ranks)
    ]
    return PackedEpoch(of_ranks, reading_order, needed, True)
