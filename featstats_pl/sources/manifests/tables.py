"""CAIMAN's and fairseq's manifests."""

import os
from collections.abc import Iterator

from featstats_pl.io.text import lines
from featstats_pl.sources.addresses import audio_entry, needs_front_end
from featstats_pl.sources.entry import BadLine, Entry, Request, integer, number, string
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.rows.delimited import has_header
from featstats_pl.sources.rows.json_records import records
from featstats_pl.sources.rows.mapping import table_entries
from featstats_pl.sources.shard import first_field


def caiman_entries(manifest: str, request: Request) -> Iterator[Entry]:
    resolve = Resolver(manifest, request.source)
    for line, record in records(manifest, request.share):
        files = record.get("files")
        if not isinstance(files, list) or not files or not isinstance(files[-1], dict):
            raise BadLine(manifest, line, "a CAIMAN entry needs files: a list of objects with fname")
        name = string(files[-1].get("fname"), "fname", manifest, line)
        duration = record.get("original_duration")
        yield Entry(
            name,
            resolve(name, line),
            text=first_field(record, ("transcript",)),
            group=request.wanted.group_in(record),
            duration=None if duration is None else number(duration, "original_duration", manifest, line),
            fields=request.wanted.fields_in(record),
            line=line,
        )


def _fairseq_folder(written: str, root: str | None) -> str:
    """The folder on line 1, unless `root` is given and does not hold it: then the data has moved to `root`."""
    if root and (os.path.isabs(written) or not os.path.isdir(os.path.join(root, written))):
        return ""
    return written


def fairseq_entries(manifest: str, request: Request) -> Iterator[Entry]:
    """The speech-to-text TSV is a table. That of wav2vec and HuBERT starts with a folder."""
    if has_header(manifest, request.source):
        return table_entries(manifest, request)
    if request.stored:
        raise needs_front_end(manifest)
    return _below_a_folder(manifest, request)


def _below_a_folder(manifest: str, request: Request) -> Iterator[Entry]:
    resolve = Resolver(manifest, request.source)
    folder = None
    for line, text in lines(manifest, request.share):
        if folder is None and line == 1:
            if "\t" in text:
                raise BadLine(manifest, line, "a fairseq TSV starts with its root folder, alone on the first line")
            folder = _fairseq_folder(text.strip('"'), resolve.root)
            continue
        if folder is None and "\t" not in text and not text.split()[-1].isdigit():
            folder = _fairseq_folder(text, resolve.root)  # after blank lines
            continue
        folder = folder or ""
        columns = [column.strip().strip('"') for column in (text.split("\t") if "\t" in text else text.rsplit(None, 1))]
        if len(columns) != 2 or not columns[0]:
            raise BadLine(manifest, line, "expected a path, a tab and the number of samples")
        samples = integer(columns[1], "the number of samples", manifest, line)
        entry = audio_entry(columns[0], os.path.join(folder, columns[0]), resolve, line)
        entry.samples, entry.size = samples, 2 * samples
        yield entry
