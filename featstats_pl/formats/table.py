"""Every output format. A new one is a writer and a row here."""

from collections.abc import Callable

from featstats_pl.errors import suggest
from featstats_pl.formats import writers
from featstats_pl.stats.moments import Moments

FORMATS: dict[str, Callable[[Moments, writers.Groups], writers.Files]] = {
    "caiman": writers.caiman,
    "torchaudio": writers.torchaudio,
    "safetensors": writers.safetensors,
    "kaldi": writers.kaldi,
    "wenet": writers.wenet,
    "espnet": writers.espnet,
    "fairseq": writers.fairseq,
    "lhotse": writers.lhotse,
    "speechbrain": writers.speechbrain,
    "matcha": writers.matcha,
}


def check_format_names(names: list[str]) -> None:
    for name in names:
        if name not in FORMATS:
            raise ValueError(f"unknown format '{name}'. {suggest(name, FORMATS)}")
