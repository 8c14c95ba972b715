"""Joining the ranks' tallies, once, at the end."""

from dataclasses import replace
from itertools import islice

import numpy as np

from featstats_pl.ranks import Ranks
from featstats_pl.stats.moments import Moments, merge_into
from featstats_pl.stats.tally import Tally, check_widths

_GROUPS_IN_A_MESSAGE = 2000


def _all_reduce(tally: Tally, ranks: Ranks) -> Moments | None:
    """Each rank fills its own row of a zeroed buffer, so the sum rounds nothing. The rows merge in order."""
    own = tally.moments
    shapes = ranks.all_gather((own.count, len(own.mean), tally.witness) if own else (0, 0, ""))
    present = [rank for rank, (count, _, _) in enumerate(shapes) if count]
    if not present:
        return None
    for rank in present:
        check_widths(shapes[present[0]][1:], shapes[rank][1:])
    rows = np.zeros((ranks.size, 2, shapes[present[0]][1]))
    if own:
        rows[ranks.rank] = own.mean, own.m2
    ranks.sum(rows)
    return Moments.pooled(np.array([shapes[rank][0] for rank in present]), rows[present, 0], rows[present, 1])


def reduce_tally(tally: Tally, ranks: Ranks) -> Tally:
    """Rank 0 gets the whole. Keyed data goes to it one rank at a time, and groups a few thousand at a time."""
    if ranks.size == 1:
        return tally
    moments = _all_reduce(tally, ranks)
    if ranks.is_first:
        for rank in range(1, ranks.size):
            tally.merge(ranks.receive_from(rank))
            while groups := ranks.receive_from(rank):
                merge_into(tally.groups, groups)
    else:
        ranks.send_to_first(replace(tally, moments=None, groups={}))
        pairs = iter(tally.groups.items())
        while groups := dict(islice(pairs, _GROUPS_IN_A_MESSAGE)):
            ranks.send_to_first(groups)
        ranks.send_to_first({})
    tally.moments = moments
    return tally
