"""What a result knows of single utterances: their rows, and pictures of a few. It stays on disk, in blocks."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.io.framed_log import frame, read_frame
from featstats_pl.io.staging import PRIVATE
from featstats_pl.stats.utterances import ROW, Rows

FORMAT_VERSION = 2
DETAILS_FILE = f"{PRIVATE}/utterances.rows"


class Block(NamedTuple):
    """A record of a framed log, with its head as JSON."""

    head: dict[str, Any]  # `kind`, `output`, and for rows `count`, `container`, its `name`, `source` and `shard`
    body: bytes = b""

    @classmethod
    def of_rows(cls, rows: Rows, **head: Any) -> "Block":
        names = json.dumps([rows.ids, rows.groups]).encode()
        return cls({**head, "kind": "rows", "count": len(rows.ids)}, rows.values.tobytes() + names)

    @property
    def values(self) -> Array:
        return np.frombuffer(self.body, ROW, self.head["count"])

    def rows(self) -> Rows:
        ids, groups = json.loads(self.body[self.head["count"] * ROW.itemsize :])
        return Rows(ids, groups, self.values)

    def encoded(self) -> bytes:
        head = json.dumps({"format_version": FORMAT_VERSION, **self.head}).encode()
        return frame(head, self.body)


def read_block(file: IO[bytes]) -> Block | None:
    """None at the end, and where the file is cut off or damaged. Whoever needs all rows counts them."""
    found = read_frame(file)
    if found is None:
        return None
    try:
        block = Block(json.loads(found[0]), found[1])
        return block if block.head["format_version"] <= FORMAT_VERSION else None
    except (ValueError, KeyError, TypeError):
        return None


def _of_corpus(block: Block, corpus: int) -> Block:
    if "container" not in block.head:
        return block
    return Block({**block.head, "container": [corpus, *block.head["container"]]}, block.body)


def _sort_key(block: Block) -> tuple[Any, ...]:
    head = block.head
    if head["kind"] == "rows":
        return 0, head["output"], head["container"], block.values["order"][:1].tolist()
    return 1, head["output"], head["id"]


def _repeated(hashes: list[Array]) -> set[int]:
    ordered = np.sort(np.concatenate(hashes))
    return set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())


@dataclass(frozen=True)
class Details:
    files: tuple[tuple[Path, int], ...]  # each with the number of the corpus that it belongs to, in a merge

    def joined(self, other: "Details", corpus: int) -> "Details":
        return Details(self.files + tuple((path, corpus) for path, _ in other.files))

    def _located(self) -> Iterator[tuple[Block, int, int]]:
        """Each with the number of its file, and its offset there."""
        for number, (path, corpus) in enumerate(self.files):
            with open(path, "rb") as file:
                while (offset := file.tell()) >= 0 and (block := read_block(file)):
                    yield _of_corpus(block, corpus), number, offset

    def blocks(self, kind: str, output: str | None) -> Iterator[Block]:
        wanted = kind, output or ""
        return (block for block, _, _ in self._located() if (block.head["kind"], block.head["output"]) == wanted)

    def blocks_in_order(self) -> Iterator[Block]:
        """All of them, in an order that does not depend on which rank or worker finished first."""
        places = sorted((_sort_key(block), number, offset) for block, number, offset in self._located())
        for number, of_file in groupby(places, key=lambda place: place[1]):
            path, corpus = self.files[number]
            with open(path, "rb") as file:
                for _, _, offset in of_file:
                    file.seek(offset)
                    if block := read_block(file):
                        yield _of_corpus(block, corpus)

    def count(self, output: str | None) -> int:
        return sum(block.head["count"] for block in self.blocks("rows", output))

    def naming(self, output: str | None) -> Callable[[Block], list[str]]:
        """What gives a block's ids as `data.exclude` takes them: with container and number where they repeat."""
        ids, qualified = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for block in self.blocks("rows", output):
            ids.append(np.fromiter(map(hash, block.rows().ids), np.int64))
            qualified.append(ids[-1] ^ hash(block.head.get("name")))
        anywhere, in_container = _repeated(ids), _repeated(qualified)

        def names(block: Block) -> list[str]:
            found, _, rows = block.rows()
            container = block.head.get("name")
            for row, name in enumerate(found if anywhere and container else ()):
                if hash(name) ^ hash(container) in in_container:
                    found[row] = f"{container}:{name}#{rows['order'][row]}"
                elif hash(name) in anywhere:
                    found[row] = f"{container}:{name}"
            return found

        return names

    def lines_in_order(
        self, output: str | None, lines_of: Callable[[Block], Iterable[tuple[int, bytes]]]
    ) -> Iterator[bytes]:
        """`lines_of` gives (`order`, a line) for some of a block's rows. SQLite sorts them, on disk."""
        containers = sorted({tuple(block.head["container"]) for block in self.blocks("rows", output)})
        numbers = {container: number << 40 for number, container in enumerate(containers)}
        try:
            with closing(sqlite3.connect("")) as database:
                database.execute("CREATE TABLE lines (place INTEGER, line BLOB)")
                for block in self.blocks("rows", output):
                    first = numbers[tuple(block.head["container"])]
                    found = ((first + order, line) for order, line in lines_of(block))
                    database.executemany("INSERT INTO lines VALUES (?, ?)", found)
                ordered = database.execute("SELECT line FROM lines ORDER BY place")
                while lines := ordered.fetchmany(1024):
                    yield b"".join(line for (line,) in lines)
        except sqlite3.OperationalError as error:
            raise FeatstatsError(f"Cannot sort the utterances: {error}. Set TMPDIR to a folder with room.") from None


class Picture(NamedTuple):
    """The start of an utterance's features, small."""

    values: Array  # float16 [columns, rows], in deviations from the mean
    frames: int  # that it spans

    def block(self, output: str, name: str) -> Block:
        head = {"kind": "picture", "output": output, "id": name, "frames": self.frames, "shape": self.values.shape}
        return Block(head, self.values.astype("<f2").tobytes())

    @classmethod
    def of(cls, block: Block) -> "Picture":
        return cls(np.frombuffer(block.body, "<f2").reshape(block.head["shape"]), block.head["frames"])
