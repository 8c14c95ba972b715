"""Manifests with one utterance in each row: plain tables, and CAIMAN's and fairseq's."""

import os
from collections.abc import Iterator

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.io.text import lines
from featstats_pl.sources.addresses import audio_entry, needs_front_end
from featstats_pl.sources.entry import BadLine, Entry, Request, integer
from featstats_pl.sources.paths import format_of
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.rows import delimited
from featstats_pl.sources.rows.json_records import Record, is_empty, is_json, records, shared_out
from featstats_pl.sources.rows.mapping import RowMapping
from featstats_pl.sources.rows.nested import json_records, unnested
from featstats_pl.sources.rows.roles import Dialect
from featstats_pl.sources.rows.row_groups import all_rows

TABLE = Dialect(has_notes=False, subfolders=("clips", "wavs"))  # of Common Voice and LJ Speech
CAIMAN = Dialect({"audio": ("fname",), "id": (), "text": ("transcript",), "duration": ("original_duration",)}, "label")


def entries_in(
    path: str, request: Request, dialect: Dialect, mapping: type[RowMapping] = RowMapping
) -> Iterator[Entry]:
    """Of any container, told by its content."""
    is_arrow = format_of(path) == "parquet"
    if not is_arrow and is_empty(path):
        return iter(())
    if is_arrow or is_json(path):
        found = shared_out(enumerate(all_rows(path), 1), request.share) if is_arrow else json_records(path, request)
        return mapping(path, request, dialect).entries(unnested(found, path, request, dialect))
    if delimited.holds_tokens(path, request):
        return mapping(path, request, dialect).entries(delimited.token_rows(path, request))
    layout = delimited.find_layout(path, request)
    if layout is None:
        raise FeatstatsError(
            f"{path}: no line names a column of audio, such as path or wav. Set the source's columns: {{audio: NAME}}."
        )
    table = mapping(path, request, dialect, layout.delimiter)
    names = delimited.names_of(layout, path, request)
    roles = table.roles(tuple(names), True)
    rows = delimited.delimited_rows(layout, names, roles, table.resolve, request)
    return (table.described(table.pointer(line, row, roles), row, roles) for line, row in rows)


def table_entries(path: str, request: Request) -> Iterator[Entry]:
    return entries_in(path, request, TABLE)


def caiman_entries(manifest: str, request: Request) -> Iterator[Entry]:
    def rows() -> Iterator[tuple[int, Record]]:
        for line, record in records(manifest, request.share):
            files = record.get("files")
            if not isinstance(files, list) or not files or not isinstance(files[-1], dict):
                raise BadLine(manifest, line, "a CAIMAN entry needs files: a list of objects with fname")
            record["fname"] = files[-1].get("fname")
            yield line, record

    return RowMapping(manifest, request, CAIMAN).entries(rows())


def _fairseq_folder(written: str, root: str | None) -> str:
    """The folder on line 1, unless `root` is given and does not hold it: then the data has moved to `root`."""
    if root and (os.path.isabs(written) or not os.path.isdir(os.path.join(root, written))):
        return ""
    return written


def fairseq_entries(manifest: str, request: Request) -> Iterator[Entry]:
    """The speech-to-text TSV is a table. That of wav2vec and HuBERT starts with a folder."""
    if delimited.has_columns(manifest, request):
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
