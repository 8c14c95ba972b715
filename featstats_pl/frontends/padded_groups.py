"""Sorting a batch's utterances into groups of a few padded lengths."""

from typing import NamedTuple


class PaddedGroup(NamedTuple):
    members: list[int]  # places in the batch
    size: int  # what each is padded to


def _rounded_up(size: int) -> int:
    """To one of four sizes in each octave, since a GPU library plans its kernels anew for each shape."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


def padded_groups(sizes: list[int], *, longest: int, capacity: int, most_padding: int) -> list[PaddedGroup]:
    """No group is padded beyond `longest`, or holds more than `capacity` with its padding, unless it has one member.

    A shorter utterance joins a group as long as that adds no more than `most_padding` to what rounding would.
    """
    groups: list[PaddedGroup] = []
    padding = 0
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        size = min(_rounded_up(sizes[place]), longest)
        if groups:
            members, padded = groups[-1]
            padding += padded - size
            if padding <= most_padding and (len(members) + 1) * padded <= capacity:
                members.append(place)
                continue
        groups.append(PaddedGroup([place], size))
        padding = 0
    return groups
