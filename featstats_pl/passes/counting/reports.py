"""What counting reports of its tasks, from a worker or from the rank's device."""

from dataclasses import dataclass
from typing import NamedTuple

from featstats_pl.stats.tally import Tally
from featstats_pl.stats.utterances import Rows


@dataclass
class Timing:
    """Seconds, added over processes."""

    reading: float = 0.0
    decoding: float = 0.0
    computing: float = 0.0
    compiling: float = 0.0  # the most in one task, since workers wait for the same kernel side by side

    def add(self, other: "Timing") -> None:
        self.reading += other.reading
        self.decoding += other.decoding
        self.computing += other.computing
        self.compiling = max(self.compiling, other.compiling)


class Tick(NamedTuple):
    """A task is still going."""

    number: int
    progress: float
    seconds: float
    rows: list[tuple[str, Rows]]  # by output, since the last message


class Done(NamedTuple):
    number: int
    tally: Tally
    timing: Timing
    rows: list[tuple[str, Rows]]


class Counted:
    """A batch of reports. It is no tuple or dataclass, so Lightning neither casts nor copies what is in it."""

    def __init__(self, *reports: Tick | Done) -> None:
        self.reports = reports
        self.ends_task = any(isinstance(report, Done) for report in reports)
