"""NeMo's manifests, over files or over a tarred set."""

import os
import re
from collections.abc import Iterator

from featstats_pl.io.remote import is_url
from featstats_pl.sources.addresses import audio_entry
from featstats_pl.sources.entry import BadLine, Entry, Request, integer, number, string
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.rows.json_records import Record, records
from featstats_pl.sources.shard import TEXT_FIELDS, first_field
from featstats_pl.sources.stores.segments import ROUNDED

TARRED_SET = ("tarred_audio_manifest.json", "sharded_manifests/manifest_*.json", "bucket*/tarred_audio_manifest.json")
_TAR = re.compile(r"audio.*_(\d+)\D*\.tar")
_SHARD_MANIFEST = re.compile(r"/sharded_manifests/manifest[^/]*_(\d+)[^/]*$")
_FURTHER_SPAN = re.compile(r"-sub\d+(?=(\.\w+)?$)")


class _Tars:
    """The tar files of a manifest: in the source's root, or else beside it or its folder of sharded manifests."""

    def __init__(self, manifest: str, root: str | None) -> None:
        self.manifest, path = manifest, os.path.abspath(manifest)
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
        if "/" in name:
            return None
        shard = record.get("shard_id") if self.own_number is None else self.own_number
        if shard is None or not (tar := self._tar(integer(shard, "shard_id", self.manifest, line))):
            if self.expected and not resolve.exists(name):
                lacks = "this line has no shard_id" if shard is None else f"{self.folder} holds no audio_{shard}.tar"
                raise BadLine(self.manifest, line, f"{lacks}. The source's root says where a tarred set's files are")
            return None
        return Entry(name, tar, member=_FURTHER_SPAN.sub("", name), line=line)


def _audio(record: Record, resolve: Resolver, tars: _Tars, line: int) -> Entry:
    written = record.get("audio_filepath") or record.get("audio_filename")
    if written and type(written) is list:
        files = [string(path, "audio_filepath", resolve.manifest, line) for path in written]
        return audio_entry(files[0], files, resolve, line)
    name = string(written, "audio_filepath", resolve.manifest, line)
    tarred = (tars.expected or "shard_id" in record) and tars.entry(name, record, resolve, line)
    return tarred or audio_entry(name, name, resolve, line)


def nemo_entries(manifest: str, request: Request) -> Iterator[Entry]:
    resolve, tars, wanted = Resolver(manifest, request.source), _Tars(manifest, request.source.root), request.wanted
    any_text, any_labels = wanted.any_text, wanted.field or wanted.fields
    for line, record in records(manifest, request.share):
        if record.get("_skipme"):
            continue
        name = record.get("audio_filepath")
        if type(name) is str and "/" in name and "\0" not in name:  # the usual line, without the detours
            entry = audio_entry(name, name, resolve, line)
        else:
            entry = _audio(record, resolve, tars, line)
        if "text_filepath" in record and "text" not in record:
            entry.transcript = (
                resolve.file(string(record["text_filepath"], "text_filepath", manifest, line), line),
                True,
            )
        elif any_text:
            entry.text = first_field(record, TEXT_FIELDS)
        if any_labels:
            entry.group, entry.fields = wanted.group_in(record), wanted.fields_in(record)
        if (duration := record.get("duration")) is not None:
            entry.start, entry.key = 0.0, ROUNDED
            entry.duration = entry.length = number(duration, "duration", manifest, line) or None  # 0 is all of it
        if (offset := record.get("offset")) is not None and offset != "":
            entry.start, entry.key = number(offset, "offset", manifest, line), None
            entry.id = f"{entry.id}@{entry.start}"
        yield entry
