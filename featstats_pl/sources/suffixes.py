"""The types of source whose files hold the data themselves, by suffix. It loads no reader, so it is quick to import."""

from featstats_pl.sources.paths import AUDIO_SUFFIXES

DATA_SUFFIXES = {
    "files": AUDIO_SUFFIXES,
    "webdataset": (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip"),
    "parquet": (".parquet", ".arrow"),
    "safetensors": (".safetensors",),
    "npy": (".npy",),
    "torch": (".pt", ".pth"),
    "hdf5": (".h5", ".hdf5"),
}
