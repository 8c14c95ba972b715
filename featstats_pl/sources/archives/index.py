"""Where each utterance and its labels lie in a local tar or zip, so that any of them can be read alone."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.io.archive import open_archive
from featstats_pl.io.tar import Location
from featstats_pl.sources.archives.samples import Contents
from featstats_pl.sources.entry import Request
from featstats_pl.sources.paths import is_companion

_LOCATION = np.dtype([("offset", "i8"), ("size", "i8"), ("stored_size", "i8"), ("zip_method", "i4"), ("crc", "u4")])
NOWHERE = -1


def _edges(lengths: list[int]) -> Int64:
    return np.cumsum([0, *lengths], dtype=np.int64)


@dataclass(frozen=True)
class ArchiveIndex:
    """Arrays only, since it is pickled to every worker: about 50 bytes and the name for each member."""

    version: str | None
    names: bytes  # end to end
    name_edges: Int64  # [members + 1]
    locations: Array  # [members]
    utterances: Array  # [utterances, 2]: its member, and the one that holds its bytes, or NOWHERE
    sidecars: Array  # members, each utterance's after the last one's
    sidecar_edges: Int64  # [utterances + 1]

    def name(self, member: int) -> str:
        return self.names[self.name_edges[member] : self.name_edges[member + 1]].decode(errors="surrogatepass")

    def location(self, member: int) -> Location:
        return Location(*self.locations[member].item())

    def sidecars_of(self, position: int) -> list[int]:
        return list(self.sidecars[self.sidecar_edges[position] : self.sidecar_edges[position + 1]])

    def sizes(self) -> Int64:
        """[utterances]: about their bytes in the file."""
        targets = self.utterances[:, 1]
        return np.where(targets == NOWHERE, 0, self.locations["stored_size"][targets]) + 1


def index_of(place: str, request: Request, shard_name: str) -> ArchiveIndex | None:
    """Reads only headers. None for a stream; raises `BadItem` for damage."""
    contents, locations = Contents(request), []
    with open_archive(place) as archive:
        if not archive.random_access:
            return None
        for member in archive.members:
            if not is_companion(member.name):
                contents.add(member)
                locations.append(tuple(member.location or Location(0, 0, 0)))
    contents.check(shard_name)
    names = [name.encode(errors="surrogatepass") for name in contents.names]
    targets = [NOWHERE if target is None else target for target in map(contents.target, contents.utterances)]
    sidecars = [contents.sidecars(number) for number in contents.utterances]
    return ArchiveIndex(
        archive.version,
        b"".join(names),
        _edges([len(name) for name in names]),
        np.array(locations, _LOCATION),
        np.array([list(contents.utterances), targets], np.int32).T,
        np.fromiter(chain.from_iterable(sidecars), np.int32),
        _edges([len(members) for members in sidecars]),
    )
