"""An archive's .txt and .json members, joined into the row of an utterance."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem, Unreadable
from featstats_pl.io.blob import Blob
from featstats_pl.sources.archives.samples import split_suffix
from featstats_pl.sources.rows.json_records import Record
from featstats_pl.sources.rows.mapping import RowMapping
from featstats_pl.sources.shard import first_field
from featstats_pl.sources.stores.padding import padding_names
from featstats_pl.sources.stores.sidecars import decoded

DUMP_MARK = "featstats_dump"  # in the .json of a sample that `dump` wrote. Its value is the format version


@dataclass(slots=True)
class Labels:
    text: str | None = None  # empty, where there is one and it is not wanted
    row: Record = field(default_factory=dict)  # a column without a role holds None, since a stream keeps every row
    problem: str | None = None  # makes the utterance a bad item
    from_json: bool = False

    def has(self, name: str, mapping: RowMapping) -> bool:
        roles = mapping.roles(tuple(self.row), False)
        return first_field(self.row, roles.speaker if name == "speaker" else (roles.labels[name],)) is not None

    def is_settled(self, mapping: RowMapping) -> bool:
        """Whether no other member could change what is wanted."""
        wanted = mapping.request.wanted
        if not self.row and (mapping.request.stored or mapping.request.source.columns):
            return False
        return self.text is not None and all(self.has(name, mapping) for name in (wanted.field, *wanted.fields) if name)

    def choice(self, mapping: RowMapping) -> list[object]:
        """The cells that say which samples or frames count."""
        roles = mapping.roles(tuple(self.row), False)
        names = padding_names(mapping.request.source.columns) if mapping.request.stored else ()
        return [self.row.get(name) for name in (roles.offset, roles.end, roles.channel, *names)]


def read_labels(name: str, size: int, load: Callable[[], Blob], mapping: RowMapping) -> Labels:
    """Of one member. A transcript is decoded even if it is not wanted, so that every run judges its item alike."""
    is_json = split_suffix(name)[1] == ".json"
    if size > limits.SIDECAR_BYTES:
        return Labels(problem=f"{name} is over {limits.SIDECAR_BYTES >> 20} MiB", from_json=is_json)
    try:
        content = decoded(bytes(load().data))
        record = json.loads(content) if is_json else None
    except Unreadable:
        raise
    except BadItem as error:
        return Labels(problem=f"{name} is {error}", from_json=is_json)
    except (ValueError, RecursionError):
        return Labels(problem=f"{name} is not valid {'JSON' if is_json else 'UTF-8 or UTF-16 text'}", from_json=is_json)
    request = mapping.request
    columns = request.source.columns
    labels = Labels(None if is_json or (columns and columns.text) else content.rstrip("\r\n"), from_json=is_json)
    if isinstance(record, dict):
        roles = mapping.roles(tuple(record), False)
        kept = {*roles._replace(text=()).columns, *(padding_names(columns) if request.stored else ())}
        kept |= {"id", DUMP_MARK} if DUMP_MARK in record else set()
        labels.row = {name: value if name in kept else None for name, value in record.items()}
        labels.text = first_field(record, roles.text)
    if labels.text and not request.wanted.any_text:
        labels.text = ""
    return labels


def combined(sidecars: Iterable[Labels], mapping: RowMapping) -> Labels:
    """Each label from the first sidecar that has it."""
    found = Labels()
    broken_json = None
    for sidecar in sidecars:
        if sidecar.problem and sidecar.from_json:
            broken_json = broken_json or sidecar.problem
        elif found.text is None:
            found.text = "" if sidecar.problem else sidecar.text
            found.problem = sidecar.problem
        found.row |= {name: value for name, value in sidecar.row.items() if found.row.get(name) is None}
    group = mapping.request.wanted.field
    if broken_json and (found.text is None or mapping.request.stored or (group and not found.has(group, mapping))):
        found.problem = found.problem or broken_json
    return found
