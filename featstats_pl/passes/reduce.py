"""Joining the ranks' tallies, once, at the end."""

from dataclasses import replace
from itertools import islice

import numpy as np

from featstats_pl.base.arrays import Int64
from featstats_pl.cluster.all_reduce import AllReduce
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.stats.mean_and_variance import Groups, MeanAndVariance
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.tally import Tally, check_widths

_GROUPS_IN_A_MESSAGE = 1000


def _counts_and_width(output: Tally, ranks: Ranks) -> tuple[Int64, int]:
    """(each rank's frames, the values in a frame). The width is 0 if no rank has a frame."""
    own = output.moments
    shapes = ranks.all_gather((own.count, len(own.mean), output.example_place) if own else (0, 0, ""))
    present = [(width, place) for count, width, place in shapes if count]
    for other in present:
        check_widths(present[0], other)
    return np.array([count for count, _, _ in shapes]), present[0][0] if present else 0


def _pooled_moments(outputs: list[Tally], ranks: Ranks, all_reduce: AllReduce) -> list[Moments | None]:
    """Each rank fills its own row of a zeroed buffer, so the sum rounds nothing. The rows merge in order."""
    shapes = [_counts_and_width(output, ranks) for output in outputs]
    ends = np.cumsum([width for _, width in shapes])
    if not ends[-1]:
        return [None] * len(outputs)
    rows = np.zeros((ranks.size, 2, ends[-1]))  # means and M2, with the outputs side by side
    for output, part in zip(outputs, np.split(rows, ends[:-1], axis=2), strict=True):
        if output.moments:
            part[ranks.rank] = output.moments.mean, output.moments.m2
    parts = np.split(all_reduce(rows), ends[:-1], axis=2)
    return [
        Moments.pooled(counts[counts > 0], part[counts > 0, 0], part[counts > 0, 1]) if width else None
        for (counts, width), part in zip(shapes, parts, strict=True)
    ]


def _without_rows(tally: Tally) -> Tally:
    emptied = {kind: kind() if kind in (MeanAndVariance, Groups) else one for kind, one in tally.statistics.items()}
    return replace(tally, statistics=emptied, outputs={name: _without_rows(one) for name, one in tally.outputs.items()})


def reduce_tally(tally: Tally, ranks: Ranks, all_reduce: AllReduce) -> None:
    """Makes rank 0's the whole. Means and variances are all-reduced; the rest is sent to it, groups a few at a time."""
    if ranks.size == 1:
        return
    names = sorted({name for names in ranks.all_gather(list(tally.outputs)) for name in names})
    outputs = [tally.outputs.setdefault(name, Tally()) for name in names] or [tally]
    reduced = _pooled_moments(outputs, ranks, all_reduce)
    for other in ranks.gather(None if ranks.is_first else _without_rows(tally)):
        if other:
            tally.merge(other)
    for output, moments in zip(outputs, reduced, strict=True):
        if moments:
            output.moments = moments
        own = iter(() if ranks.is_first else output.groups.items())
        for _ in range(0, max(ranks.all_gather(0 if ranks.is_first else len(output.groups))), _GROUPS_IN_A_MESSAGE):
            for groups in ranks.gather(Groups(dict(islice(own, _GROUPS_IN_A_MESSAGE)))):
                output.statistics.setdefault(Groups, Groups()).merge(groups)
