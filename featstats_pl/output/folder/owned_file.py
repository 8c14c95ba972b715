"""A line of the record of our files."""

from typing import NamedTuple

from featstats_pl.io.staging import PRIVATE

RECORD = f"{PRIVATE}/files.json"
# The roles of files that outlast the result that they came with:
DUMP = "dump"
CENTROIDS = "centroids"
EXPORT = "export"


class OwnedFile(NamedTuple):
    digest: str | None  # SHA-256. For a file from before digests were taken, its `stamp`, or None if it may be edited
    role: str | None = None
