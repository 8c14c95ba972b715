"""What the pieces know: which values each task gave, and where each of those lies."""

from pathlib import Path

import numpy as np

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.passes.dump.pieces import (
    ALL_POSITIONS,
    DATA,
    HELD,
    INDEX,
    NO_PIECE,
    WHERE,
    read_index,
    remove_piece,
    without_frames,
)


class Holdings:
    """For one output: the pieces in `folder`, and the finished `shards`, each with the path of its index.

    A shard that names another `progress` was made under other settings. Only its values are of use.
    """

    def __init__(self, folder: Path, shards: dict[Path, Path], progress: str) -> None:
        found = []
        indexes = {**{piece: piece.with_suffix(INDEX) for piece in folder.glob(f"*{DATA}")}, **shards}
        for piece, index in indexes.items():
            held, notes = read_index(index)
            if notes.get("progress", progress) != progress:
                held["task"] = 0
            held["size"][held["offset"] + held["size"] > piece.stat().st_size] = 0
            if len(held):
                found.append((index.stat().st_mtime_ns, piece, held))
            elif piece not in shards:  # of a task that was cut short
                remove_piece(piece)
        # A task that is done again need not turn out alike, and it is the newest that was counted.
        found.sort(key=lambda one: -one[0])
        self.pieces = [piece for _, piece, _ in found]
        self._held = held = np.concatenate([np.empty(0, HELD), *(held for *_, held in found)])
        self._sources = np.repeat(np.arange(len(found)), [len(held) for *_, held in found])
        self._by_task = held["task"].argsort(kind="stable")
        self._tasks = held["task"][self._by_task]
        is_rounded = (held["stored_as"] == b"<f4") & (held["dtype"] != b"<f4")
        present = np.flatnonzero((held["size"] > 0) & ~is_rounded)
        self.values, first = np.unique(held["values"][present], return_index=True)  # the digests, sorted
        self._by_values = present[first]

    def of_task(self, tag: int, positions: Int64) -> tuple[Array, Int64] | None:
        """(HELD [positions], which piece has the frames of each). None unless all are there."""
        task = np.uint64(tag)
        held = self._held[self._by_task[self._tasks.searchsorted(task) : self._tasks.searchsorted(task, "right")]]
        if len(held) and held[0]["position"] == ALL_POSITIONS:
            held = np.array([without_frames(position)._replace(task=tag) for position in positions.tolist()], HELD)
        known, first = np.unique(held["position"], return_index=True)
        if (chosen := _places_in(known, positions)) is None:
            return None
        held = held[first[chosen]]
        has_frames = held["frames"] > 0
        if (chosen := _places_in(self.values, held["values"][has_frames])) is None:
            return None
        sources = np.full(len(held), NO_PIECE)
        sources[has_frames] = self._sources[self._by_values[chosen]]
        for column in WHERE:
            held[column][has_frames] = self._held[column][self._by_values[chosen]]
        return held, sources


def _places_in(in_order: Array, wanted: Array) -> Array | None:
    """None if one is missing."""
    places = in_order.searchsorted(wanted)
    return places if (places < len(in_order)).all() and (in_order[places] == wanted).all() else None
