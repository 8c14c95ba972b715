"""Every source type. A new one is a reader and a row here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from featstats_pl.config.source import SourceConfig
from featstats_pl.sources.archives.parquet import ParquetShard
from featstats_pl.sources.archives.webdataset import ArchiveShard
from featstats_pl.sources.entry import Entry, Request
from featstats_pl.sources.manifests import corpora, files, kaldi, lhotse, lhotse_features, nemo
from featstats_pl.sources.manifests import tables as manifests
from featstats_pl.sources.paths import AUDIO_SUFFIXES
from featstats_pl.sources.rows import mapping as tabular
from featstats_pl.sources.shard import Shard
from featstats_pl.sources.stores.segments import PastEnd

_PATHS = ("root", "allow_pipes")
_AUDIO = (*_PATHS, "sample_rate")
_ARRAYS = ("key", "feature_axis")
_SHAR = ("cuts.[0-9]*.jsonl*", "cuts.jsonl*")


@dataclass(frozen=True)
class SourceType:
    """Exactly one of the first three is set."""

    manifest: Callable[[str, Request], Iterator[Entry]] | None = None  # each path is listed on its own
    files: Callable[[list[str], Request], Iterator[Entry]] | None = None  # all paths make one listing
    shard: Callable[[SourceConfig, dict[str, Any]], Shard] | None = None  # each path is one shard
    options: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()
    stored: bool = False  # features, not audio
    either: bool = False  # features if the config has no front end, and audio if it has
    by_line: bool = False  # its reader passes `Request.share` on, so processes can list a long manifest together
    in_folder: tuple[str, ...] = ()  # patterns for the manifests of a folder; the first that matches counts
    past_end: PastEnd = "refuse"
    formats: tuple[str, ...] = ()  # written by default


SOURCES = {
    "files": SourceType(files=files.audio_entries, options=(*_AUDIO, "columns"), suffixes=AUDIO_SUFFIXES),
    "webdataset": SourceType(
        shard=lambda source, fields: ArchiveShard(source_config=source, **fields),
        options=(*_PATHS, "column"),
        suffixes=(".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip"),
    ),
    "parquet": SourceType(
        shard=lambda source, fields: ParquetShard(source_config=source, **fields),
        options=("root", "column"),
        suffixes=(".parquet", ".arrow"),
    ),
    "table": SourceType(
        tabular.table_entries,
        options=(*_AUDIO, "columns", *_ARRAYS),
        either=True,
        by_line=True,
        in_folder=("metadata.csv", "metadata.jsonl"),
    ),
    "caiman": SourceType(manifests.caiman_entries, options=_AUDIO, by_line=True),
    "nemo": SourceType(nemo.nemo_entries, options=_AUDIO, by_line=True, in_folder=nemo.TARRED_SET, past_end="cut"),
    "fairseq": SourceType(
        manifests.fairseq_entries, options=(*_AUDIO, "columns"), suffixes=(".tsv", ".tsv.gz"), either=True, by_line=True
    ),
    "lhotse": SourceType(
        lhotse.lhotse_entries, options=(*_PATHS, "key"), by_line=True, in_folder=_SHAR, past_end="pad"
    ),
    "kaldi": SourceType(kaldi.kaldi_entries, options=_AUDIO, suffixes=("wav.scp",)),
    "librispeech": SourceType(corpora.librispeech_entries, options=("subsets",)),
    "tedlium": SourceType(corpora.tedlium_entries, options=("subsets",)),
    "mustc": SourceType(corpora.mustc_entries, options=("subsets", "pair")),
    "safetensors": SourceType(
        files=files.SAFETENSORS.entries,
        options=("root", *_ARRAYS),
        suffixes=files.SAFETENSORS.suffixes,
        stored=True,
        formats=("safetensors",),
    ),
    "npy": SourceType(files=files.npy_entries, options=(*_PATHS, *_ARRAYS), suffixes=files.NPY.suffixes, stored=True),
    "torch": SourceType(
        files=files.TORCH.entries, options=("root", *_ARRAYS), suffixes=files.TORCH.suffixes, stored=True
    ),
    "hdf5": SourceType(files=files.HDF5.entries, options=("root", *_ARRAYS), suffixes=files.HDF5.suffixes, stored=True),
    "kaldi_features": SourceType(
        kaldi.kaldi_feature_entries, options=(*_PATHS, *_ARRAYS), suffixes=("feats.scp",), stored=True
    ),
    "lhotse_features": SourceType(
        lhotse_features.lhotse_feature_entries, options=(*_PATHS, "key"), stored=True, by_line=True, in_folder=_SHAR
    ),
}
