"""What the ways of running a pass have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from featstats_pl.formats.writers import Files
from featstats_pl.stats.moments import merge_into
from featstats_pl.stats.tally import Tally


@dataclass
class Outcome:
    """A rank's share while it runs; the whole, on rank 0, once the ranks are joined."""

    tally: Tally = field(default_factory=Tally)
    sample: dict[str, Any] | None = None
    survey: str | None = None  # a digest of what was found before reading, on which the parts of a job must agree
    dump_files: Callable[[], Files] = dict
    after_publishing: Callable[[], None] = lambda: None

    def collect(self, source: str, tally: Tally) -> None:
        """Saved tallies hold no source names, which change when a pattern grows."""
        self.tally.merge(tally)
        if tally.moments:
            merge_into(self.tally.sources, {source: tally.moments})
