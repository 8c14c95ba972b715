"""Joining the ranks' tallies, once, at the end."""

import io
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from featstats_pl.cluster.all_reduce import AllReduce
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.stats.exact import DIGIT, ExactSums
from featstats_pl.stats.mean_and_variance import Groups, MeanAndVariance
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.tally import Tally, check_widths

_GROUPS_IN_A_MESSAGE = 1000


class _RowPart(NamedTuple):
    """Of one output's moments, in a rank's row."""

    output: int
    frames: int
    width: int
    place: str  # of one utterance
    sums: list[tuple[int, int]]  # for each: (its lowest place, its number of digits)


def _summed_moments(outputs: list[Tally], ranks: Ranks, all_reduce: AllReduce) -> list[Moments | None]:
    """Each rank writes the digits of its exact sums into its own row of a zeroed buffer, so nothing is rounded."""
    own = {number: moments for number, output in enumerate(outputs) if (moments := output.moments)}
    sums = {number: moments.sums for number, moments in own.items()}
    layout = [
        _RowPart(
            number,
            own[number].count,
            own[number].width,
            outputs[number].example_place,
            [(one.lowest, one.digits.size) for one in both],
        )
        for number, both in sums.items()
    ]
    layouts = ranks.all_gather(layout)
    longest = max(sum(digits for one in of_rank for _, digits in one.sums) for of_rank in layouts)
    rows = np.zeros((ranks.size, max(longest, 1)))
    digits = np.frombuffer(b"".join(one.data for both in sums.values() for one in both), DIGIT)
    rows[ranks.rank, : len(digits)] = digits
    if any(layouts):
        rows = all_reduce(rows)

    totals: list[Moments | None] = [None] * len(outputs)
    widths: dict[int, tuple[int, str]] = {}
    for of_rank, row in zip(layouts, rows, strict=True):
        stream = io.BytesIO(row.astype(DIGIT).tobytes())
        for one in of_rank:
            check_widths(widths.setdefault(one.output, (one.width, one.place)), (one.width, one.place))
            first, second = (ExactSums(one.width, low, stream.read(size * DIGIT.itemsize)) for low, size in one.sums)
            totals[one.output] = Moments.of(one.frames, sums=(first, second)).merged(totals[one.output])
    return totals


def _without_rows(tally: Tally) -> Tally:
    emptied = {kind: kind() if kind in (MeanAndVariance, Groups) else one for kind, one in tally.statistics.items()}
    return replace(tally, statistics=emptied, outputs={name: _without_rows(one) for name, one in tally.outputs.items()})


def reduce_tally(tally: Tally, ranks: Ranks, all_reduce: AllReduce) -> None:
    """Makes rank 0's the whole. Means and variances are all-reduced; the rest is sent to it, groups a few at a time."""
    if ranks.size == 1:
        return
    names = dict.fromkeys(name for names in ranks.all_gather(list(tally.outputs)) for name in names)
    outputs = [tally.outputs.setdefault(name, Tally()) for name in names] or [tally]
    reduced = _summed_moments(outputs, ranks, all_reduce)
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
