"""How each `dump.format` lays out a shard."""

import hashlib
import io
import re
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from tarfile import BLOCKSIZE
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from featstats_pl.base.arrays import Array
from featstats_pl.io.staging import Written
from featstats_pl.output.result import FORMAT_VERSION
from featstats_pl.passes.dump.pieces import TEXT, Held
from featstats_pl.sources.archives.labels import DUMP_MARK
from featstats_pl.sources.stores.padding import MASK_NAMES

Placing = Generator[Held, None, None]  # gives where each entry lies, once it has written it
_PLAIN_KEY = re.compile(r"[A-Za-z0-9][\w-]{0,79}", re.ASCII)  # a tar holds names of 100 bytes, and a dot ends a key


class ShardFile:
    """Takes the digests of what is written to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = open(path, "wb")  # noqa: SIM115
        self.size = 0
        self.hasher = xxhash.xxh3_128()  # as `Blob.digest`
        self._sha256 = hashlib.sha256()

    def write(self, data: bytes) -> None:
        self.file.write(data)
        self.size += len(data)
        self.hasher.update(data)
        self._sha256.update(data)

    @property
    def written(self) -> Written:
        return Written(self.path, self._sha256.hexdigest())


class Shape(NamedTuple):
    """Of all of a shard's frames."""

    frames: int
    width: int
    dtype: str


class ShardEntry(NamedTuple):
    held: Held
    blocks: Iterable[Array]
    labels: bytes  # a JSON object, for a format that is `labelled`


def _npy_header(shape: Shape) -> bytes:
    header = {"descr": shape.dtype, "fortran_order": False, "shape": (shape.frames, shape.width)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def _npy(file: ShardFile, shape: Shape, entries: Iterable[ShardEntry]) -> Placing:
    file.write(_npy_header(shape))
    for held, blocks, _ in entries:
        start = file.size
        for block in blocks:
            file.write(block.astype(shape.dtype, copy=False).tobytes())
        yield held._replace(stored_as=shape.dtype.encode(), offset=start, size=file.size - start)


def _text(file: ShardFile, shape: Shape, entries: Iterable[ShardEntry]) -> Placing:
    for held, blocks, _ in entries:
        start = file.size
        file.write(" ".join(" ".join(map(str, block[:, 0].tolist())) for block in blocks).encode() + b"\n")
        yield held._replace(stored_as=TEXT, offset=start, size=file.size - start)


def _key(name: str, taken: dict[str, int]) -> str:
    """It follows from the id and not from the place, which would change every later shard when data is added."""
    if not _PLAIN_KEY.fullmatch(name) or name in MASK_NAMES:
        readable = re.sub(r"[^A-Za-z0-9]+", "_", name)[-60:].strip("_")
        name = f"{readable or 'id'}~{xxhash.xxh3_64_hexdigest(name.encode())[:12]}"
    taken[name] = taken.get(name, 0) + 1
    return name if taken[name] == 1 else f"{name}~~{taken[name]}"


def _webdataset(file: ShardFile, shape: Shape, entries: Iterable[ShardEntry]) -> Placing:
    from webdataset import TarWriter

    taken: dict[str, int] = {}
    with TarWriter(file, encoder=False, mtime=1) as writer:  # a fixed time, so that equal shards have equal bytes
        for held, blocks, labels in entries:
            if not held.frames:
                yield held
                continue
            record: dict[str, Any] = orjson.loads(labels)
            record |= {"duration": held.seconds} if held.seconds and "duration" not in record else {}
            record[DUMP_MARK] = FORMAT_VERSION
            header = _npy_header(Shape(held.frames, held.width, held.dtype.decode()))
            array = b"".join([header, *(block.tobytes() for block in blocks)])
            writer.write({"__key__": _key(record["id"], taken), "json": orjson.dumps(record), "npy": array})
            # Members go in by the order of their names, each padded to whole blocks.
            start = writer.tarstream.offset - len(array) - -len(array) % BLOCKSIZE
            yield held._replace(stored_as=held.dtype, offset=start + len(header), size=len(array) - len(header))


class DumpFormat(NamedTuple):
    suffixes: tuple[str, ...]  # of a shard's files. The first holds its frames, and a second their lengths
    write: Callable[[ShardFile, Shape, Iterable[ShardEntry]], Placing]
    labelled: bool = False  # its entries have their ids, so they need neither fixed places nor lines when skipped


DUMP_FORMATS = {
    "npy": DumpFormat((".npy", ".len"), _npy),
    "text": DumpFormat((".km",), _text),
    "webdataset": DumpFormat((".tar",), _webdataset, labelled=True),
}
