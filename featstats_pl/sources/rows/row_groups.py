"""Parquet and Arrow files, as groups of rows that can each be read alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.base.errors import BadItem, FeatstatsError
from featstats_pl.base.imports import optional
from featstats_pl.io.fetch import open_place

_BATCH_ROWS = 16
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def arrow(module: str = "pyarrow") -> Any:
    return optional(module, "Reading Parquet or Arrow")


@contextmanager
def naming_damage() -> Iterator[None]:
    try:
        yield
    except (arrow().ArrowException, OSError, UnicodeError) as error:
        raise BadItem(f"truncated, damaged or not Parquet or Arrow ({str(error).strip()})") from None


def as_array(cell: Any) -> Array:
    """Of a cell that holds a tensor, a list of numbers, or lists of equal lists."""
    shape = getattr(cell.type, "shape", None)
    if getattr(cell.type, "permutation", None):
        return np.asarray(cell.to_numpy())
    values = getattr(cell.value if isinstance(cell, arrow().ExtensionScalar) else cell, "values", None)
    if values is None:
        raise BadItem(f"its array is of type {cell.type}, and not a list")
    sizes = [len(values)]
    while "list<" in str(values.type) and not values.null_count:
        lengths = arrow("pyarrow.compute").list_value_length(values).unique().to_pylist()
        if len(lengths) > 1:
            raise BadItem("its array's rows or channels differ in length")
        sizes += lengths or [1]
        values = values.flatten()
    if values.null_count:
        raise BadItem("its array has values missing")
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape if shape and len(sizes) == 1 else sizes)


@dataclass(frozen=True)
class RowGroups:
    """Each array is [groups]."""

    rows: Int64
    sizes: Int64  # in bytes
    handles: Int64  # what a file's `group` takes

    @classmethod
    def of(cls, groups: list[tuple[int, int, int]]) -> "RowGroups":
        return cls(*np.array(groups, np.int64).reshape(-1, 3).T)


class ParquetFile:
    def __init__(self, file: Any) -> None:
        options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
        self._file = arrow("pyarrow.parquet").ParquetFile(file, **options)
        self.schema = self._file.schema_arrow

    def groups(self) -> RowGroups | None:
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        return RowGroups.of([(group.num_rows, group.total_byte_size, number) for number, group in enumerate(groups)])

    def group(self, handle: int, columns: list[str]) -> Iterator[Any]:
        yield from self._file.iter_batches(_BATCH_ROWS, [handle], columns=columns, use_threads=False)

    def batches(self, columns: list[str]) -> Iterator[tuple[Any, float]]:
        """Each with the share of the file that ends with it."""
        rows, total = 0, self._file.metadata.num_rows
        for batch in self._file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            rows += len(batch)
            yield batch, rows / max(total, 1)
        if rows != total:
            raise BadItem(f"damaged: its footer gives {total:,} rows, and {rows:,} are there")


def _checked(batch: Any, columns: list[str]) -> Any:
    """Arrow trusts a file's offsets, and would read outside its memory for damaged ones."""
    batch.validate()
    batch = batch.select(columns)
    batch.validate(full=True)
    return batch


def _one_thread() -> Any:
    return arrow().ipc.IpcReadOptions(use_threads=False)


class ArrowFile:
    """The format with a footer, also called Feather."""

    def __init__(self, file: Any) -> None:
        self._reader = arrow().ipc.open_file(file, options=_one_thread())
        self.schema = self._reader.schema

    def groups(self) -> RowGroups | None:
        batches = map(self._reader.get_batch, range(self._reader.num_record_batches))
        return RowGroups.of(
            [(len(batch), batch.get_total_buffer_size(), number) for number, batch in enumerate(batches)]
        )

    def group(self, handle: int, columns: list[str]) -> Iterator[Any]:
        yield _checked(self._reader.get_batch(handle), columns)

    def batches(self, columns: list[str]) -> Iterator[tuple[Any, float]]:
        for number in range(count := self._reader.num_record_batches):
            yield next(self.group(number, columns)), (number + 1) / count


class ArrowStream:
    """What Hugging Face's save_to_disk writes. A group's handle is its offset."""

    def __init__(self, file: Any) -> None:
        file.seek(0, os.SEEK_END)
        self._file, self._size = file, file.tell()
        file.seek(max(0, self._size - len(_END_OF_STREAM)))
        if file.read(len(_END_OF_STREAM)) != _END_OF_STREAM:  # Arrow stops silently at a cut between batches
            raise BadItem("truncated: it ends without Arrow's end marker")
        file.seek(0)
        self._reader = arrow().ipc.open_stream(file, options=_one_thread())
        self.schema = self._reader.schema

    def _rest(self) -> Iterator[tuple[Any, int]]:
        """Each batch with the offset of its end."""
        end = self._file.tell()
        for batch in self._reader:
            yield batch, (end := self._file.tell())
        if end + len(_END_OF_STREAM) != self._size:
            raise BadItem("damaged, or files were joined: more follows Arrow's end marker")

    def groups(self) -> RowGroups | None:
        if any("dictionary<" in str(field.type) for field in self.schema):  # a batch then depends on earlier ones
            return None
        groups, start = [], self._file.tell()
        for batch, end in self._rest():
            groups.append((len(batch), end - start, start))
            start = end
        return RowGroups.of(groups)

    def group(self, handle: int, columns: list[str]) -> Iterator[Any]:
        self._file.seek(handle)
        yield _checked(self._reader.read_next_batch(), columns)

    def batches(self, columns: list[str]) -> Iterator[tuple[Any, float]]:
        return ((_checked(batch, columns), end / self._size) for batch, end in self._rest())


RowFile = ParquetFile | ArrowFile | ArrowStream


def open_rows(file: IO[bytes]) -> RowFile:
    """By its first bytes."""
    head = file.read(6)
    file.seek(0)
    if head.startswith(_END_OF_STREAM[:4]):
        return ArrowStream(file)
    return ArrowFile(file) if head == b"ARROW1" else ParquetFile(file)


def all_rows(path: str) -> Iterator[dict[str, Any]]:
    """Of a file that is listed like a manifest."""
    try:
        with open_place(path) as file, naming_damage():
            rows = open_rows(file)
            for batch, _ in rows.batches(rows.schema.names):
                yield from batch.to_pylist()
    except BadItem as error:
        raise FeatstatsError(f"{path}: {error}.") from None
