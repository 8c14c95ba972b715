"""What a shard's .txt and .json members say about an utterance."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem, Unreadable
from featstats_pl.io.blob import Blob
from featstats_pl.sources.archives.samples import split_suffix
from featstats_pl.sources.shard import TEXT_FIELDS, NeededLabels, first_field
from featstats_pl.sources.stores.sidecars import decoded


@dataclass(slots=True)
class Labels:
    text: str | None = None  # empty, where there is one and it is not wanted
    group: str | None = None
    fields: dict[str, Any] | None = None
    problem: str | None = None  # makes the utterance a bad item
    from_json: bool = False

    def is_settled(self, wanted: NeededLabels) -> bool:
        """Whether no other member could change them."""
        has_fields = all(name in (self.fields or ()) for name in wanted.fields)
        return self.text is not None and has_fields and (not wanted.field or self.group is not None)


def read_labels(name: str, size: int, load: Callable[[], Blob], wanted: NeededLabels) -> Labels:
    """Of one member. A transcript is decoded even if it is not wanted, so that every run judges its item alike."""
    is_json = split_suffix(name)[1] == ".json"
    if size > limits.SIDECAR_BYTES:
        return Labels(problem=f"{name} is over {limits.SIDECAR_BYTES >> 20} MiB", from_json=is_json)
    try:
        text = decoded(bytes(load().data))
        record = json.loads(text) if is_json else {"text": text.rstrip("\r\n")}
    except Unreadable:
        raise
    except BadItem as error:
        return Labels(problem=f"{name} is {error}", from_json=is_json)
    except (ValueError, RecursionError):
        return Labels(problem=f"{name} is not valid {'JSON' if is_json else 'UTF-8 or UTF-16 text'}", from_json=is_json)
    record = record if isinstance(record, dict) else {}
    transcript = first_field(record, TEXT_FIELDS)
    labels = Labels(transcript if wanted.any_text or transcript is None else "", from_json=is_json)
    if is_json:
        labels.group, labels.fields = wanted.group_in(record), wanted.fields_in(record)
    return labels


def combined(sidecars: Iterable[Labels], wanted: NeededLabels) -> Labels:
    """Each label from the first sidecar that has it. Later ones are not read once all are found."""
    found, broken_json = Labels(fields=wanted.fields_in({})), None
    for sidecar in sidecars:
        if sidecar.problem and sidecar.from_json:
            broken_json = broken_json or sidecar.problem
        elif found.text is None:
            found.text, found.problem = "" if sidecar.problem else sidecar.text, sidecar.problem
            found.from_json = sidecar.from_json
        if found.group is None:
            found.group = sidecar.group
        if sidecar.fields:
            found.fields = sidecar.fields | (found.fields or {})
        if found.is_settled(wanted):
            break
    if found.text is None or (wanted.field and found.group is None):
        found.problem = found.problem or broken_json
    return found
