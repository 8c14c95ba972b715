"""Refusing data that two sources, manifests or archives both reach, unless the config asks for that."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import ConfigError, counted

log = logging.getLogger(__name__)

SKETCH_SIZE = 512


class Reach(NamedTuple):
    """What one manifest, folder or list of archives reaches. It may repeat its own lines."""

    name: str
    is_weighed: bool  # its source has a `weight` or a `repeat`
    locations: Array  # uint64, a hash for each utterance or archive
    inodes: Array  # the same by inode where that is known, which shows hard links too
    name_at: Callable[[int], str]  # of a location


def _shared(columns: list[Array]) -> Array:
    values = np.sort(np.concatenate([np.unique(column) for column in columns]))
    repeats: Array = values[1:][values[1:] == values[:-1]]
    return repeats


def _refuse_shared(reaches: list[Reach], columns: list[Array], *, named: bool) -> None:
    if len(reaches) < 2 or not len(shared := _shared(columns)):
        return
    holds = [column == shared[0] for column in columns]
    first, second, *_ = (number for number, found in enumerate(holds) if found.any())
    example = f"such as {reaches[second].name_at(int(holds[second].argmax()))}" if named else "through hard links"
    raise ConfigError(
        f"{reaches[first].name} and {reaches[second].name} overlap, so some data would count twice: "
        f"{counted(len(shared), 'item')}, {example}. Leave one out. If training is meant to see that data again, "
        "say so with repeat: 1 on one of the sources."
    )


def _mention_repeats(reach: Reach) -> None:
    ordered = np.sort(reach.locations)
    if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        example = reach.name_at(int((reach.locations == repeats[0]).argmax()))
        log.warning("%d lines of %s are repeated, such as %s. Each line counts.", len(repeats), reach.name, example)


def refuse_overlap(reaches: list[Reach]) -> None:
    for reach in reaches:
        _mention_repeats(reach)
    plain = [reach for reach in reaches if not reach.is_weighed]
    _refuse_shared(plain, [reach.locations for reach in plain], named=True)
    _refuse_shared(plain, [reach.inodes for reach in plain], named=False)


def sketch(reaches: list[Reach]) -> list[str]:
    """The smallest hashes. Two corpora that share a fair part of their utterances share some of these."""
    parts = [reach.locations for reach in reaches]
    few = [np.partition(part, SKETCH_SIZE)[:SKETCH_SIZE] if len(part) > SKETCH_SIZE else part for part in parts]
    return [f"{value:016x}" for value in np.unique(np.concatenate(few))[:SKETCH_SIZE].tolist()]
