"""NeMo's manifests, over files or over a tarred set."""

import os
import re
from collections.abc import Iterator
from functools import cached_property

from featstats_pl.io.remote import is_url
from featstats_pl.sources.entry import BadLine, Entry, Request, integer, string
from featstats_pl.sources.manifests.tables import entries_in
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.rows.json_records import Record
from featstats_pl.sources.rows.mapping import RowMapping
from featstats_pl.sources.rows.roles import Dialect, Roles
from featstats_pl.sources.shard import TEXT_FIELDS

NEMO = Dialect({"id": (), "text": TEXT_FIELDS}, duration="span")
TARRED_SET = ("tarred_audio_manifest.json", "sharded_manifests/manifest_*.json", "bucket*/tarred_audio_manifest.json")
_TAR = re.compile(r"audio.*_(\d+)\D*\.tar")
_SHARD_MANIFEST = re.compile(r"/sharded_manifests/manifest[^/]*_(\d+)[^/]*$")
_FURTHER_SPAN = re.compile(r"-sub\d+(?=(\.\w+)?$)")


class _Tars:
    """The tar files of a manifest: in the source's root, or else beside it or its folder of sharded manifests."""

    def __init__(self, manifest: str, root: str | None) -> None:
        self.manifest = manifest
        path = manifest if is_url(manifest) else os.path.abspath(manifest)
        own = _SHARD_MANIFEST.search(path)
        self.own_number = int(own[1]) if own else None
        self.expected = bool(own) or os.path.basename(path) == TARRED_SET[0]
        self.folder = root or (path[: own.start()] if own else os.path.dirname(path))
        self._found: dict[int, str] | None = None

    def _tar(self, shard: int) -> str | None:
        if is_url(self.folder):
            return os.path.join(self.folder, f"audio_{shard}.tar") if self.expected else None
        if self._found is None:
            names = filter(None, map(_TAR.fullmatch, sorted(os.listdir(self.folder))))
            self._found = {int(name[1]): os.path.abspath(os.path.join(self.folder, name[0])) for name in names}
        if self._found and shard not in self._found:
            return os.path.abspath(os.path.join(self.folder, f"audio_{shard}.tar"))  # reading will name it
        return self._found.get(shard)

    def entry(self, name: str, record: Record, resolve: Resolver, line: int) -> Entry | None:
        """None if the line names a file of its own."""
        shard = record.get("shard_id") if self.own_number is None else self.own_number
        if shard is None or not (tar := self._tar(integer(shard, "shard_id", self.manifest, line))):
            if self.expected and not resolve.exists(name):
                lacks = "this line has no shard_id" if shard is None else f"{self.folder} holds no audio_{shard}.tar"
                raise BadLine(self.manifest, line, f"{lacks}. The source's root says where a tarred set's files are")
            return None
        return Entry(name, tar, member=_FURTHER_SPAN.sub("", name), line=line)


class _NemoRows(RowMapping):
    @cached_property
    def _tars(self) -> _Tars:
        return _Tars(self.path, self.request.source.root)

    def pointer(self, line: int, row: Record, roles: Roles) -> Entry:
        name = row.get(roles.audio)
        may_be_tarred = type(name) is str and "/" not in name and ("shard_id" in row or self._tars.expected)
        entry = self._tars.entry(str(name), row, self.resolve, line) if may_be_tarred else None
        entry = entry or RowMapping.pointer(self, line, row, roles)
        if "text_filepath" in row and "text" not in row:
            written = string(row["text_filepath"], "text_filepath", self.path, line)
            entry.transcript = self.resolve.file(written, line), True
        return entry


def nemo_entries(manifest: str, request: Request) -> Iterator[Entry]:
    return entries_in(manifest, request, NEMO, _NemoRows)
