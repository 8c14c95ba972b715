"""How often training sees each source. The loader draws by this, and the pass weighs by it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from featstats_pl.stats.tally import Tally


class SourceSize(NamedTuple):
    """In training's plan: after the filters, and without the items that cannot be opened."""

    utterances: float
    length: float  # seconds, or frames where no source has durations


@dataclass(frozen=True)
class Mixture:
    by: Literal["weight", "repeat", "temperature"]
    values: dict[str, float]  # by the source's name

    @classmethod
    def of(cls, sources: Mapping[str, Any], temperature: float | None) -> "Mixture | None":
        """`sources` are the configs by name. None if every utterance is simply seen once."""
        if temperature is not None:
            return cls("temperature", dict.fromkeys(sources, temperature))
        if any(source.weight for source in sources.values()):
            return cls("weight", {name: source.weight for name, source in sources.items()})
        if any(source.repeat for source in sources.values()):
            return cls("repeat", {name: source.repeat or 1.0 for name, source in sources.items()})
        return None

    def times_seen(self, sizes: Mapping[str, SourceSize]) -> dict[str, float]:
        """How often an epoch holds each utterance, for the sources that have any.

        With weights an epoch has as many utterances as the corpus, and with a temperature as many hours.
        """
        present = {name: size for name, size in sizes.items() if size.utterances and size.length}
        if self.by == "repeat":
            return {name: self.values[name] for name in present}
        amounts = {name: size.utterances if self.by == "weight" else size.length for name, size in present.items()}
        total = sum(amounts.values())
        shares = {
            name: self.values[name] if self.by == "weight" else (amount / total) ** self.values[name]
            for name, amount in amounts.items()
        }
        return {name: share / sum(shares.values()) * total / amounts[name] for name, share in shares.items()}


def times_seen_in(
    sources: Mapping[str, Tally], mixture: Mixture | None, stands_for: Mapping[str, float]
) -> dict[str, float]:
    """How much each counted frame weighs. In a sample, each utterance of a source `stands_for` so many."""
    scales = {name: stands_for.get(name, 1.0) for name in sources}
    if mixture is None:
        return scales
    timed = all(tally.seconds for tally in sources.values() if tally.frames)
    sizes = {}
    for name, tally in sources.items():
        length = tally.planned_length if timed else tally.frames
        sizes[name] = SourceSize(tally.planned_utterances * scales[name], length * scales[name])
    return {name: seen * scales[name] for name, seen in mixture.times_seen(sizes).items()}
