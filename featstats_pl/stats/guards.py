"""Two ways in which utterances go missing unnoticed. The pass and training judge them by these same rules."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from featstats_pl.base.errors import FeatstatsError, counted, first_few

USUAL_BAD_SHARE = 0.1  # of a source
USUAL_BAD_ITEMS = 20  # so that a small source may lose a few


@dataclass
class Losses:
    """Of one source."""

    items: int = 0  # that the filters keep, good or bad, in the shards that could be read
    bad: int = 0
    shards: int = 0
    lost_shards: int = 0
    example: str = ""

    def share(self) -> float:
        """How many utterances a lost shard held is not known, so it counts as its share of the shards."""
        lost = self.lost_shards / max(self.shards, self.lost_shards, 1)
        return lost + (1 - lost) * self.bad / max(self.items, 1)

    def estimated_bad(self) -> float:
        if not self.lost_shards:
            return self.bad
        whole_shards = self.shards - self.lost_shards
        return self.bad + self.lost_shards * self.items / whole_shards if whole_shards > 0 else math.inf


def _together(sources: Iterable[Losses]) -> Losses:
    whole = Losses()
    for source in sources:
        whole.items += source.items
        whole.bad += source.bad
        whole.shards += source.shards
        whole.lost_shards += source.lost_shards
        whole.example = whole.example or source.example
    return whole


def check_losses(sources: Mapping[str, Losses], max_bad_share: float | None, *, ranks: int = 1) -> None:
    """`max_bad_share` is of all the data. With `ranks`, these are one rank's, which by chance may hold more."""
    if max_bad_share is None:
        judged = {f"the source {name}" if name else "the data": one for name, one in sources.items()}
        limit, fewest = USUAL_BAD_SHARE, USUAL_BAD_ITEMS
    else:
        judged = {"the data": _together(sources.values())}
        limit, fewest = max_bad_share, 0
    for name, losses in judged.items():
        by_chance = 4 * math.sqrt(limit * (1 - 1 / ranks) / max(losses.items, 1))
        if losses.share() <= min(limit * ranks, limit + by_chance) or losses.estimated_bad() <= fewest:
            continue
        shards = f" and {counted(losses.lost_shards, 'whole shard')}" if losses.lost_shards else ""
        rule = f"{limit:.0%}" if max_bad_share is None else f"data.max_bad_share ({limit:g})"
        remedy = " Restore them, or set data.max_bad_share to the share that you accept." * (max_bad_share is None)
        raise FeatstatsError(
            f"{losses.share():.1%} of {name} is bad, over {rule}: {losses.bad:,} of {losses.items:,} "
            f"utterances{shards}. One is {losses.example}.{remedy}"
        )


def exclusion_match(line: str, container: str, number: int, place: str) -> str:
    """That a line of `data.exclude` named an utterance, as text. `place` is empty if a filter drops it anyway."""
    return "\t".join((line, container, str(number), place))


def matched_lines(matches: Iterable[str]) -> set[str]:
    """Of some `exclusion_match`es. A line must name one utterance, though a manifest may repeat that."""
    lines = set()
    first_match: dict[str, tuple[str, str, str]] = {}
    for match in sorted(matches):
        line, container, number, place = match.rsplit("\t", 3)
        lines.add(line)
        if not place:
            continue
        first_container, first_number, first_place = first_match.setdefault(line, (container, number, place))
        if (first_container, first_place) == (container, place):
            continue
        name = line.removeprefix(f"{container}:")
        choices = [f"{first_container}:{name}", f"{container}:{name}"]
        if first_container == container:
            choices = [f"{container}:{name}#{one}" for one in (first_number, number)]
        raise FeatstatsError(
            f"data.exclude: the id {line} names several utterances. Name one as in {first_few(choices)}."
        )
    return lines
