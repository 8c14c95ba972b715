"""How many utterances had some property, with a few of their ids."""

from dataclasses import dataclass, field
from typing import Any

EXAMPLES = 5

FILTERED = "filtered:"  # followed by the filter's name
EXCLUDED = f"{FILTERED}exclude"  # keeps every `exclusion_match`, to tell which lines matched nothing or too much
RATE = "rate:"  # followed by the sample rate in Hz
RESAMPLED = "resampled"
MIXED = "mixed_down"
CLIPPED = "clipped"
SILENT = "digital_silence"
NARROWBAND = "narrowband"
OTHER_LENGTH = "other_length"
UNGROUPED = "ungrouped"
UNTRANSCRIBED = "untranscribed"


@dataclass
class Marks:
    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, label: str, ids: list[str], count: int | None = None) -> None:
        """The examples are the first by name, so that they do not depend on the order of the work."""
        if count := len(ids) if count is None else count:
            self.counts[label] = self.counts.get(label, 0) + count
            self.examples[label] = sorted({*self.examples.get(label, ()), *ids})[
                : None if label == EXCLUDED else EXAMPLES
            ]

    def merge(self, other: "Marks") -> None:
        for label, count in other.counts.items():
            self.add(label, other.examples[label], count)

    def count(self, label: str) -> int:
        return self.counts.get(label, 0)

    def under(self, prefix: str) -> dict[str, int]:
        """The counts of the labels that start so, by the rest of the label."""
        return {label.removeprefix(prefix): n for label, n in sorted(self.counts.items()) if label.startswith(prefix)}

    def record(self) -> dict[str, Any]:
        return {
            label: {"count": count, "examples": self.examples[label]} for label, count in sorted(self.counts.items())
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Marks":
        marks = cls()
        for label, mark in record.items():
            marks.add(label, mark["examples"], mark["count"])
        return marks
