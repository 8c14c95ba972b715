"""Every source type. A new one is a reader and a row here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from featstats_pl.config.source import Columns
from featstats_pl.sources.archives.parquet import ParquetShard
from featstats_pl.sources.archives.rows import RowShard
from featstats_pl.sources.archives.webdataset import ArchiveShard
from featstats_pl.sources.entry import Entry, Request
from featstats_pl.sources.manifests import corpora, files, kaldi, lhotse, lhotse_features, nemo, tables
from featstats_pl.sources.rows.delimited import TOKEN_SUFFIXES
from featstats_pl.sources.stores import padding
from featstats_pl.sources.stores.segments import PastEnd
from featstats_pl.sources.suffixes import DATA_SUFFIXES

_PATHS = ("root", "allow_pipes", "columns")
_AUDIO = (*_PATHS, "sample_rate")
_ARRAYS = ("key", "feature_axis")
_TABLES = (*_AUDIO, "column", "subsets", *_ARRAYS)
_ARRAY_FILES = ("root", "columns", *_ARRAYS)
_LABELS = ("text", "speaker")
_SHAR = ("cuts.[0-9]*.jsonl*", "cuts.jsonl*")


@dataclass(frozen=True)
class SourceType:
    """Exactly one of the first three is set."""

    manifest: Callable[[str, Request], Iterator[Entry]] | None = None  # each path is listed on its own
    files: Callable[[list[str], Request], Iterator[Entry]] | None = None  # all paths make one listing
    shard: type[RowShard] | None = None  # each path is one shard
    options: tuple[str, ...] = ()
    roles: tuple[str, ...] = tuple(Columns.model_fields)  # that `columns` may give
    is_local: bool = False  # its paths cannot be URLs
    suffixes: tuple[str, ...] = ()
    stored: bool = False  # features, not audio
    either: bool = False  # features if the config has no front end, and audio if it has
    by_line: bool = False  # its reader passes `Request.share` on, so processes can list a long manifest together
    in_folder: tuple[str, ...] = ()  # patterns for the manifests of a folder; the first that matches counts
    past_end: PastEnd = "refuse"
    formats: tuple[str, ...] = ()  # written by default


def _array_files(kind: files.ArrayKind, **more: Any) -> SourceType:
    usual = SourceType(files=kind.entries, options=_ARRAY_FILES, roles=padding.ROLES, suffixes=kind.suffixes)
    return replace(usual, stored=True, is_local=True, **more)


SOURCES = {
    "files": SourceType(files=files.audio_entries, options=_AUDIO, suffixes=DATA_SUFFIXES["files"]),
    "webdataset": SourceType(
        shard=ArchiveShard,
        options=(*_PATHS, "column", *_ARRAYS),
        suffixes=DATA_SUFFIXES["webdataset"],
        either=True,
    ),
    "parquet": SourceType(
        shard=ParquetShard,
        options=("root", "columns", "column", *_ARRAYS),
        suffixes=DATA_SUFFIXES["parquet"],
        either=True,
    ),
    "table": SourceType(
        tables.table_entries,
        options=_TABLES,
        suffixes=TOKEN_SUFFIXES,
        either=True,
        by_line=True,
        in_folder=("metadata.csv", "metadata.jsonl", "*.km"),
    ),
    "caiman": SourceType(tables.caiman_entries, options=_AUDIO, by_line=True),
    "nemo": SourceType(nemo.nemo_entries, options=_AUDIO, by_line=True, in_folder=nemo.TARRED_SET, past_end="cut"),
    "fairseq": SourceType(
        tables.fairseq_entries, options=_TABLES, suffixes=(".tsv", ".tsv.gz"), either=True, by_line=True
    ),
    "lhotse": SourceType(
        lhotse.lhotse_entries, options=(*_PATHS, "key"), roles=_LABELS, by_line=True, in_folder=_SHAR, past_end="pad"
    ),
    "kaldi": SourceType(kaldi.kaldi_entries, options=_AUDIO, roles=_LABELS, is_local=True, suffixes=("wav.scp",)),
    "librispeech": SourceType(corpora.librispeech_entries, options=("subsets",), is_local=True),
    "tedlium": SourceType(corpora.tedlium_entries, options=("subsets",), is_local=True),
    "mustc": SourceType(corpora.mustc_entries, options=("subsets", "pair"), is_local=True),
    "safetensors": _array_files(files.SAFETENSORS, formats=("safetensors",)),
    "npy": _array_files(files.NPY, files=files.npy_entries, options=(*_PATHS, *_ARRAYS)),
    "torch": _array_files(files.TORCH),
    "hdf5": _array_files(files.HDF5),
    "kaldi_features": SourceType(
        kaldi.kaldi_feature_entries,
        options=(*_PATHS, *_ARRAYS),
        roles=(*_LABELS, *padding.ROLES),
        is_local=True,
        suffixes=("feats.scp",),
        stored=True,
    ),
    "lhotse_features": SourceType(
        lhotse_features.lhotse_feature_entries,
        options=(*_PATHS, "key"),
        roles=_LABELS,
        stored=True,
        by_line=True,
        in_folder=_SHAR,
    ),
}
