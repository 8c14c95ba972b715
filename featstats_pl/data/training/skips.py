"""Counting what a loader skips, and stopping where that is too much."""

import logging
import math
from dataclasses import dataclass

from featstats_pl.stats.guards import Losses, check_losses
from featstats_pl.stats.utterance import Skip

log = logging.getLogger(__name__)


@dataclass
class SkipCounter:
    """For one rank in one epoch."""

    name: str  # of the epoch, for messages
    sources: dict[str, Losses]  # with the items that are planned for this rank
    ranks: int
    max_bad_share: float | None
    bad: int = 0

    def add(self, skips: list[Skip]) -> None:
        for skip in (skip for skip in skips if skip.kind != "empty"):
            self.bad += 1
            losses = self.sources[skip.source]
            losses.bad += 1
            losses.example = losses.example or f"{skip.place}: {skip.reason}"
            check_losses(self.sources, self.max_bad_share, ranks=self.ranks)
            if self.bad == 1:
                log.warning("Skipped %s: %s. Further bad utterances are only counted.", skip.place, skip.reason)
            elif self.bad >= 100 and math.log10(self.bad).is_integer():
                log.warning("Skipped %s bad utterances so far in %s.", f"{self.bad:,}", self.name)

    def report(self) -> None:
        if self.bad > 1:
            log.warning(
                "Skipped %s of the %s utterances of %s. `featstats fit` lists bad ones in skipped.jsonl.",
                *(f"{self.bad:,}", f"{sum(one.items for one in self.sources.values()):,}", self.name),
            )
