"""Earlier releases took no digests, so a file is trusted if it has not changed since they wrote what they did."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.base.user_code import code_files, named_files
from featstats_pl.data.prepared import PreparedData
from featstats_pl.io.fetch import is_command
from featstats_pl.io.remote import is_url
from featstats_pl.sources.archives.rows import RowShard
from featstats_pl.sources.entry import Request
from featstats_pl.sources.listing.shards import ListedShard
from featstats_pl.sources.shard import NeededLabels, Shard
from featstats_pl.sources.stores.opening import STORES, OpenStore


def _are_older(paths: Iterable[str | os.PathLike[str]], written: list[int]) -> bool:
    """`mv` and `cp -p` keep a file's time of change, but not that of its inode."""
    statuses = (os.stat(path) for path in set(paths) if os.path.exists(path))
    return all(status.st_mtime_ns <= written[0] and status.st_ctime_ns <= written[1] for status in statuses)


def _is_read_otherwise(shard: Shard) -> bool:
    """Those releases ignored padding masks, and times in a shard's rows. The first utterance stands for all."""
    with suppress(FeatstatsError):  # reading will name it
        if isinstance(shard, RowShard) and not shard.runs_commands():
            rows = shard.rows(Request(shard.source_config, NeededLabels()))
            return any(row.entry.start is not None or row.entry.channels for row in islice(rows, 1))
        if isinstance(shard, ListedShard):
            (entry,) = shard.entries([0])
            if STORES[entry.store].array and not is_command(entry.path):
                with OpenStore(shard.reading) as store:
                    padding = store.padding(entry, store.array(entry))
                return padding is not None and padding[0] == "mask"
    return False


def is_unchanged(shard: Shard, written: list[int]) -> bool | None:
    """For one whose old fingerprint is the same. None if that cannot be told."""
    if _is_read_otherwise(shard):
        return False
    if not isinstance(shard, ListedShard):  # its own time was in the fingerprint, but not those of files that rows name
        return None if shard.source_type == "parquet" or shard.runs_commands() else True
    places = list(shard.places())
    if not _are_older(places, written):
        return False
    return None if any(is_command(place) or is_url(place) for place in places) else True


def code_is_unchanged(prepared: PreparedData, written: list[int]) -> bool:
    given = prepared.user_code.values()
    return all(
        _are_older([*code_files(code, arguments), *named_files(arguments)], written) for code, arguments in given
    )
