"""Parquet and Arrow files, whose column holds encoded audio, samples, arrays or paths."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from typing import IO, Any

import numpy as np

from featstats_pl.audio.stream import Audio, block_rows
from featstats_pl.base import limits
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, ConfigError, Unreadable
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import open_place
from featstats_pl.io.stretches import CHANGED, cut, is_local_file, is_worth_cutting, local_version
from featstats_pl.sources.addresses import needs_front_end
from featstats_pl.sources.archives.rows import HeldRow, RowShard
from featstats_pl.sources.entry import Entry, Request
from featstats_pl.sources.rows.json_records import Record
from featstats_pl.sources.rows.mapping import RowMapping
from featstats_pl.sources.rows.roles import ABSENT, Dialect, Roles, column_name, payload_names
from featstats_pl.sources.rows.row_groups import RowFile, RowGroups, arrow, as_array, naming_damage, open_rows
from featstats_pl.sources.shard import TEXT_FIELDS, first_field
from featstats_pl.sources.stores.padding import padding_names
from featstats_pl.sources.stores.sidecars import decoded

# The payload is found by its type, and no path is a command.
PARQUET = Dialect({"audio": (), "id": ("id",), "text": TEXT_FIELDS}, runs_commands=False)
_RATE_FIELDS = ("sampling_rate", "sample_rate", "sr")
_READ_AS_A_TABLE = "Set type: table to read those, or columns: {offset: none} to read whole files."
_DECLARED_RATE = "the rate in the metadata"
_MOST_CHANNELS = 64


def _parts(cell: Any) -> Record:
    """A cell's `bytes`, `path`, `array` and other fields, as far as it has them. `array` stays an Arrow scalar."""
    if not cell.is_valid:
        return {}
    if isinstance(cell, arrow().StructScalar):
        named = {name: part for name, part in cell.items() if part.is_valid}
    else:
        named = {{"text": "path", "bytes": "bytes"}.get(_kind(str(cell.type)), "array"): cell}
    return {name: part if name == "array" else part.as_py() for name, part in named.items()}


def _kind(arrow_type: str) -> str:
    """What a column of that type could hold."""
    if arrow_type.startswith("struct"):
        return (
            "bytes" if "binary" in arrow_type else "object" if "array:" in arrow_type or "path:" in arrow_type else ""
        )
    if "list<" in arrow_type or arrow_type.startswith("extension"):
        return "" if "string" in arrow_type or "binary" in arrow_type or "struct" in arrow_type else "numbers"
    return "bytes" if "binary" in arrow_type else "text" if "string" in arrow_type else ""


def _decoded_audio(cell: Any, rate: Any) -> Audio:
    """From a list of samples, or a list of lists, where the shorter axis is the channels."""
    if rate is None:
        raise BadItem(f"its row holds samples, but none of {', '.join(_RATE_FIELDS)}")
    if not isinstance(rate, int | float) or rate % 1 or int(rate) not in limits.SAMPLE_RATES:
        raise BadItem(f"its row gives a sampling rate of {rate!r}")
    given = as_array(cell)
    given = given[:, None] if given.ndim == 1 else given.T if given.shape[0] < given.shape[1] else given
    is_sound = given.dtype.kind in "fi" and given.dtype.itemsize > 1 and given.ndim == 2
    if not is_sound or not 0 < given.shape[1] <= _MOST_CHANNELS:
        raise BadItem(f"its array holds {given.dtype} of shape {list(given.shape)}, not sound")
    samples: Array = np.array(given, np.float32 if given.dtype.kind == "f" else np.int16, order="C")
    if given.dtype.kind == "i" and not np.array_equal(samples, given):
        raise BadItem("its array holds integers beyond 16 bits, whose full scale is not known")
    step = block_rows(samples.shape[1])

    def blocks_from(first: int) -> Iterator[Array]:
        return (samples[start : start + step] for start in range(first, len(samples), step))

    return Audio(int(rate), len(samples), partial(blocks_from, 0), blocks_from)


def _declared_rate(schema: Any, column: str) -> Any:
    """The rate in Hugging Face's description of the column."""
    with suppress(KeyError, TypeError, ValueError):
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["sampling_rate"]
    return None


def _entry(mapping: RowMapping, position: int, row: Record, parts: Record, roles: Roles) -> Entry:
    """`parts` are those of the payload's cell."""
    stored = mapping.request.stored
    entry = Entry(first_field(parts, ("path",)) or f"row {position}", mapping.path, line=position)
    if isinstance(parts.get("bytes"), bytes):
        entry.held = partial(Blob, parts["bytes"])
        if stored:
            entry.store = "array"
            entry.key = mapping.request.source.key
    elif "array" in parts and stored:
        entry.store = "values"
        entry.held = partial(as_array, parts["array"])
    elif "array" in parts:
        rate = next((row[name] for name in (*_RATE_FIELDS, _DECLARED_RATE) if row.get(name) is not None), None)
        entry.store = "samples"
        entry.held = partial(_decoded_audio, parts["array"], rate)
    elif isinstance(parts.get("path"), str) and parts["path"].strip() and "\0" not in parts["path"]:
        entry = mapping.pointer(position, parts, roles._replace(audio="path"))
    else:
        entry.problem = f"its row holds no {'array' if stored else 'audio'}"
    text_column = next((name for name in roles.text if row.get(name) is not None), ABSENT)
    if isinstance(row.get(text_column), bytes):
        try:
            row[text_column] = decoded(row[text_column])
        except UnicodeError:
            row[text_column] = None
            entry.problem = "its transcript is not UTF-8 or UTF-16 text"
    return mapping.described(entry, row, roles)


@dataclass(eq=False, kw_only=True)
class ParquetShard(RowShard):
    _index: tuple[str, RowGroups | None] | None = field(default=None, init=False, repr=False)  # with the file's version

    def _payload_column(self, schema: Any, request: Request) -> str:
        kinds = {field.name: _kind(str(field.type)) for field in schema}
        for name in padding_names(request.source.columns):
            kinds.pop(name, None)
        usual = [name for wish in payload_names(request) for name in kinds if column_name(name) == wish and kinds[name]]
        encoded = [name for name in kinds if kinds[name] == "bytes" and name not in TEXT_FIELDS]
        likely = encoded or [name for name in kinds if kinds[name] == "object"]
        given = request.source.payload_column
        if given:
            likely = (
                [given] if kinds.get(given) else usual if not given.isdigit() else schema.names[int(given) - 1 :][:1]
            )
        elif self.stored and any("struct" in str(schema.field(name).type) for name in likely):
            raise needs_front_end(self.name)
        elif self.stored:
            likely = [name for name in kinds if kinds[name] in ("numbers", "bytes") or name in usual[:1]]
            if likely == ["audio"] and kinds["audio"] == "numbers":
                raise needs_front_end(self.name)
        elif len(likely) != 1:
            likely = ["audio"] if "audio" in usual else likely or usual[:1]
        if len(likely) != 1:
            what = "arrays" if self.stored else "audio"
            problem = f"has no column '{given}' of" if given else "does not show which column holds the"
            raise ConfigError(
                f"{self.name} {problem} {what}. Set the source's column. "
                f"Likely columns: {', '.join(likely) or 'none'}. All columns: {', '.join(schema.names)}."
            )
        return str(likely[0])

    def _groups(self, file: IO[bytes]) -> RowGroups | None:
        """Of a local file. Mapping it lets Arrow count rows without reading them."""
        version = local_version(file.fileno())
        if self._index is None:
            with arrow().memory_map(self.place) as mapped:
                self._index = version, open_rows(mapped).groups()
        if self._index[0] != version:
            raise Unreadable(CHANGED)
        return self._index[1]

    def stretches(self) -> list[tuple[range, float]]:
        if is_worth_cutting(self.place, self.weight):
            with suppress(BadItem), open_place(self.place) as file, naming_damage():
                return cut(groups.rows, groups.sizes) if (groups := self._groups(file)) else []
        return []

    def _batches(
        self, file: IO[bytes], rows: RowFile, columns: list[str], chosen: Array | None
    ) -> Iterator[tuple[int, Any, float]]:
        """(its first position, batch, progress), for at least the chosen positions."""
        groups = self._groups(file) if chosen is not None and is_local_file(self.place) else None
        if chosen is None or groups is None:
            first = 0
            for batch, progress in rows.batches(columns):
                yield first, batch, progress
                first += len(batch)
            return
        ends = np.cumsum(groups.rows)
        for number in np.unique(np.searchsorted(ends, chosen[chosen < groups.rows.sum()], "right")):
            first = int(ends[number] - groups.rows[number])
            for batch in rows.group(int(groups.handles[number]), columns):
                yield first, batch, int(np.searchsorted(chosen, first + len(batch))) / len(chosen)
                first += len(batch)
            if first != ends[number]:
                raise BadItem("damaged: a group does not hold the rows that its footer gives")

    def _rows(self, request: Request, positions: Collection[int] | None) -> Iterator[HeldRow]:
        chosen = None if positions is None else set(positions)
        in_order = None if chosen is None else np.array(sorted(chosen), np.int64)
        mapping = RowMapping(self.place, request, PARQUET)
        with open_place(self.place) as file, naming_damage():
            rows = open_rows(file)
            column = self._payload_column(rows.schema, request)
            cell_type = rows.schema.field(column).type
            inner = [part.name for part in cell_type] if arrow().types.is_struct(cell_type) else []
            roles = mapping.roles(tuple(dict.fromkeys(rows.schema.names + inner)), True)
            if request.wanted.other_fields:  # which are labels, and no more audio or arrays
                held = {field.name for field in rows.schema if _kind(str(field.type)) in ("bytes", "object")}
                others = roles.labels.keys() - held - {column} - {"bytes", "array"}
                roles = roles._replace(labels={name: one for name, one in roles.labels.items() if name in others})
            needed = {*roles.columns, *_RATE_FIELDS, *(padding_names(request.source.columns) if self.stored else ())}
            labels = [name for name in rows.schema.names if name in needed and name != column]
            has_segments = "segments" in rows.schema.names and roles.offset == ABSENT and not mapping.names_span
            declared = {_DECLARED_RATE: _declared_rate(rows.schema, column)}
            for first, batch, progress in self._batches(file, rows, [column, *labels], in_order):
                cells = batch.column(column)
                values = {name: batch.column(name).to_pylist() for name in labels}
                for at, position in enumerate(range(first, first + len(batch))):
                    if chosen is None or position in chosen:
                        parts = _parts(cells[at])
                        if has_segments and parts.keys() == {"path"}:
                            raise ConfigError(f"{self.name} lists segments of files. {_READ_AS_A_TABLE}")
                        row = declared | {name: values[name][at] for name in labels} | parts
                        yield HeldRow(
                            _entry(mapping, position, row, parts, roles), position, f"row {position}", progress
                        )

    def rows(self, request: Request, positions: Collection[int] | None = None) -> Iterator[HeldRow]:
        """Each knows the next, so that a recording is decoded once for segments that follow one another."""
        for row, following in pairwise(chain(self._rows(request, positions), [None])):
            assert row is not None
            yield row._replace(following=following.entry) if following and not row.entry.held else row
