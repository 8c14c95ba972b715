"""Hugging Face audio data sets: Parquet or Arrow files with a column of encoded audio, paths or samples."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import IO, Any

import numpy as np

from featstats_pl.audio.decode import open_audio
from featstats_pl.audio.stream import Audio, block_rows
from featstats_pl.base import limits
from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import BadItem, ConfigError, Unreadable
from featstats_pl.base.redaction.secrets import redact
from featstats_pl.io.blob import Blob
from featstats_pl.io.fetch import fetch, open_place
from featstats_pl.io.remote import is_url
from featstats_pl.io.stretches import CHANGED, cut, is_local_file, is_worth_cutting, local_version
from featstats_pl.sources.rows.row_groups import RowFile, RowGroups, arrow, open_rows
from featstats_pl.sources.shard import SPEAKER_FIELDS, TEXT_FIELDS, FileShard, Item, NeededLabels, first_field
from featstats_pl.sources.stores.sidecars import decoded

_RATE_FIELDS = ("sampling_rate", "sample_rate", "sr")
_MOST_CHANNELS = 64


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (arrow().ArrowException, OSError, UnicodeError) as error:
        raise BadItem(f"truncated, damaged or not Parquet or Arrow ({str(error).strip()})") from None


def _parts(cell: Any) -> dict[str, Any]:
    """A cell's `bytes`, `path`, `array` and rate, as far as it has them. `array` stays an Arrow array."""
    if not cell.is_valid:
        return {}
    if isinstance(cell, arrow().StructScalar):
        named = {name: part for name, part in cell.items() if part.is_valid}
    else:
        named = {"array" if hasattr(cell, "values") else "path" if "string" in str(cell.type) else "bytes": cell}
    return {name: getattr(part, "values", None) if name == "array" else part.as_py() for name, part in named.items()}


def _samples(values: Any) -> Array:
    """[samples, channels], from a list or a list of lists. The shorter axis is the channels."""
    if "list" not in str(values.type):
        samples = values.to_numpy(zero_copy_only=False)[:, None]
    elif values.null_count or len(set(arrow("pyarrow.compute").list_value_length(values).to_pylist())) != 1:
        raise BadItem("its array's channels differ in length")
    else:
        samples = values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), -1)
        samples = samples.T if len(samples) < samples.shape[1] else samples
    if samples.dtype.kind not in "fi" or samples.dtype.itemsize < 2 or not 0 < samples.shape[1] <= _MOST_CHANNELS:
        raise BadItem(f"its array holds {samples.dtype} of shape {list(samples.shape)}, not sound")
    converted: Array = np.array(samples, np.float32 if samples.dtype.kind == "f" else np.int16, order="C")
    if samples.dtype.kind == "i" and not np.array_equal(converted, samples):
        raise BadItem("its array holds integers beyond 16 bits, whose full scale is not known")
    return converted


def _decoded_audio(values: Any, rate: Any) -> Audio:
    if rate is None:
        raise BadItem(f"its row holds samples, but none of {', '.join(_RATE_FIELDS)}")
    if not isinstance(rate, int | float) or rate % 1 or int(rate) not in limits.SAMPLE_RATES:
        raise BadItem(f"its row gives a sampling rate of {rate!r}")
    samples = _samples(values)
    step = block_rows(samples.shape[1])

    def blocks_from(first: int) -> Iterator[Array]:
        return (samples[start : start + step] for start in range(first, len(samples), step))

    return Audio(int(rate), len(samples), partial(blocks_from, 0), blocks_from)


def _declared_rate(schema: Any, column: str) -> Any:
    """The rate in Hugging Face's description of the column."""
    with suppress(KeyError, TypeError, ValueError):
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["sampling_rate"]
    return None


def _transcript(row: dict[str, Any]) -> tuple[str | None, str | None]:
    """(the text, why it cannot be read)."""
    found = next((row[name] for name in TEXT_FIELDS if row.get(name) is not None), None)
    if not isinstance(found, bytes):
        return None if found is None else str(found), None
    try:
        return decoded(found), None
    except UnicodeError:
        return None, "its transcript is not UTF-8 or UTF-16 text"


@dataclass
class _Cell:
    """One row's audio: its bytes, its samples, or a path that starts at `folder`."""

    parts: dict[str, Any]
    rate: Any
    folder: str
    problem: str | None = None  # makes it a bad item

    @property
    def _is_decoded(self) -> bool:
        return not isinstance(self.parts.get("bytes"), bytes) and self.parts.get("array") is not None

    @property
    def names_a_file(self) -> bool:
        return not isinstance(self.parts.get("bytes"), bytes) and not self._is_decoded

    @cached_property
    def _encoded(self) -> Blob:
        if not self.names_a_file:
            return Blob(self.parts["bytes"])
        path = self.parts.get("path")
        if not path or not isinstance(path, str) or "\0" in path:
            raise BadItem("its row holds no audio")
        return fetch(path if is_url(path) else os.path.join(self.folder, path))

    @cached_property
    def _decoded(self) -> Audio:
        return _decoded_audio(self.parts["array"], self.rate)

    def open(self) -> Audio:
        if self.problem:
            raise BadItem(self.problem)
        return self._decoded if self._is_decoded else open_audio(self._encoded)

    def digest(self) -> bytes:
        if not self._is_decoded:
            return self._encoded.digest()
        blocks = (Blob(block.tobytes()).digest() for block in self._decoded.blocks())
        return b"".join([str(self.rate).encode(), *blocks])


@dataclass(eq=False, kw_only=True)
class ParquetShard(FileShard):
    _index: tuple[str, RowGroups | None] | None = field(default=None, init=False, repr=False)  # with the file's version

    def _audio_column(self, schema: Any) -> str:
        types = {field.name: str(field.type) for field in schema}
        encoded = [name for name, kind in types.items() if "binary" in kind and "list" not in kind]
        others = [
            name for name, kind in types.items() if kind.startswith("struct") and ("array:" in kind or "path:" in kind)
        ]
        likely = encoded or others
        column = self.source_config.column or (likely[0] if len(likely) == 1 else "audio")
        kind = types.get(column, "")
        if column not in (*encoded, *others) and not kind.removeprefix("large_").startswith(
            ("string", "list", "fixed_size_list")
        ):
            raise ConfigError(
                f"{self.name} has no column '{column}' of audio. Set the source's column. "
                f"Likely columns: {', '.join(likely) or 'none'}. All columns: {', '.join(schema.names)}."
            )
        starts = types.keys() & {"start", "offset", "start_time", "begin_time"}
        if kind.endswith("string") and starts:
            raise ConfigError(
                f"{self.name} names files, and has a column {min(starts)} that may choose part of each. Segments are "
                "read from CSV or JSON, so save it as one of those. To read whole files, drop that column."
            )
        return column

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
            with suppress(BadItem), open_place(self.place) as file, _naming_damage():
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

    def items(self, wanted: NeededLabels, positions: Collection[int] | None = None) -> Iterator[Item]:
        chosen = None if positions is None else set(positions)
        folder = self.source_config.root or os.path.dirname(self.place)
        with open_place(self.place) as file, _naming_damage():
            rows = open_rows(file)
            column = self._audio_column(rows.schema)
            declared_rate = _declared_rate(rows.schema, column)
            known = {"id", wanted.field, *wanted.fields, *TEXT_FIELDS, *SPEAKER_FIELDS, *_RATE_FIELDS}
            labels = [name for name in rows.schema.names if name in known and name != column]
            in_order = None if chosen is None else np.array(sorted(chosen), np.int64)
            for first, batch, progress in self._batches(file, rows, [column, *labels], in_order):
                cells, values = batch.column(column), {name: batch.column(name).to_pylist() for name in labels}
                for position in range(first, first + len(batch)):
                    if chosen is not None and position not in chosen:
                        continue
                    parts = _parts(cells[position - first])
                    row = {name: values[name][position - first] for name in labels}
                    rates = (record.get(name) for record in (parts, row) for name in _RATE_FIELDS)
                    rate = next((rate for rate in rates if rate is not None), declared_rate)
                    cell = _Cell(parts, rate, folder)
                    text, cell.problem = _transcript(row)
                    yield Item(
                        position,
                        redact(first_field(row, ("id",)) or first_field(parts, ("path",)) or f"row {position}"),
                        f"{self.name}, row {position}",
                        cell.open,
                        progress,
                        text,
                        None if text is None else len(text),
                        wanted.group_in(row),
                        fields=wanted.fields_in(row),
                        audio_digest=cell.digest,
                        lies_outside=cell.names_a_file,
                    )
