"""Many utterances' sums to one tally, in a few array operations."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from featstats_pl.arrays import Array, Float64, Int64
from featstats_pl.stats import marks
from featstats_pl.stats.histogram import CELLS, Histogram, grid
from featstats_pl.stats.kernels import count_cells
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.profile import EXTREMES, STEPS_PER_OCTAVE, Profile, outermost
from featstats_pl.stats.sums import FrameSums, for_kernels
from featstats_pl.stats.tally import Tally

SILENT_SHARE = 0.05  # of an utterance's frames
# Telephone audio ends at 4 kHz. In wideband speech the louder frames fall far less than this across that edge.
BELOW_EDGE_HZ, ABOVE_EDGE_HZ, NARROWBAND_DROP_DB = (2400, 3400), (4600, 7000), 35.0


class Summed(NamedTuple):
    id: str
    group: str | None
    sums: FrameSums


def _histogram(summed: list[Summed], low: Float64, high: Float64) -> Histogram:
    (width, first), counts = grid(low, high), np.zeros((len(low), CELLS), np.int64)
    per_width = 1 / width
    for one in summed:
        for rows in one.sums.sampled:
            count_cells(for_kernels(rows), one.sums.stride, per_width, first, counts)
    return Histogram(low, high, counts)


def _narrowband(loud: Float64, axis: dict[str, Any]) -> Array:
    """For each row of loud [utterances, D], whether it falls off a cliff at 4 kHz."""
    hz = np.array(axis["hz"])
    below, above = ((hz >= low) & (hz <= high) for low, high in (BELOW_EDGE_HZ, ABOVE_EDGE_HZ))
    if not below.any() or not above.any():
        return np.zeros(len(loud), bool)
    drop: Array = (loud[:, below].mean(axis=1) - loud[:, above].mean(axis=1)) * axis["decibels"]
    return drop > NARROWBAND_DROP_DB


def _add_profile(tally: Tally, summed: list[Summed], counts: Int64, rows: Float64, axis: dict[str, Any] | None) -> None:
    means, deviations, width = rows[:, 0], np.sqrt(rows[:, 1] / counts[:, None]), rows.shape[2]
    tilts = means[:, width // 2 :].mean(axis=1) - means[:, : max(1, width // 2)].mean(axis=1)
    traits = np.stack([means.mean(axis=1), tilts, deviations.mean(axis=1)], axis=1)
    ends = [{*order[:EXTREMES], *order[-EXTREMES:]} for order in traits.argsort(axis=0).T.tolist()]
    flat = np.array([one.sums.flat_frames for one in summed]) * (width > 1)
    tally.profile = Profile(
        _histogram(summed, rows[:, 2].min(axis=0), rows[:, 3].max(axis=0)),
        Counter(np.floor(STEPS_PER_OCTAVE * np.log2(counts)).astype(int).tolist()),
        int(flat.sum()),
        Moments.pooled(np.ones(len(summed), np.int64), traits, np.zeros_like(traits)),
        [outermost([(float(traits[row, trait]), summed[row].id) for row in end]) for trait, end in enumerate(ends)],
    )
    tally.marks.add(marks.SILENT, [summed[row].id for row in np.flatnonzero(flat >= SILENT_SHARE * counts)])
    if axis:
        loud = np.minimum(means + 1.5 * deviations, rows[:, 3])
        tally.marks.add(marks.NARROWBAND, [summed[row].id for row in np.flatnonzero(_narrowband(loud, axis))])


def pool(summed: list[Summed], witness: str, axis: dict[str, Any] | None) -> Tally:
    """All must have one width. `axis` is the front end's, where it has one."""
    counts, rows = np.array([one.sums.frames for one in summed]), np.array([one.sums.rows for one in summed])
    tally = Tally(
        len(summed), int(counts.sum()), moments=Moments.pooled(counts, rows[:, 0], rows[:, 1]), witness=witness
    )
    members = defaultdict(list)
    for row, one in enumerate(summed):
        if one.group is not None:
            members[one.group].append(row)
    tally.groups = {group: Moments.pooled(counts[at], rows[at, 0], rows[at, 1]) for group, at in members.items()}
    if summed[0].sums.stride:
        _add_profile(tally, summed, counts, rows, axis)
    return tally
