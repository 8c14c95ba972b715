"""Every format. A new one is a writer, a reader and a row here."""

from collections.abc import Callable
from dataclasses import dataclass

from featstats_pl.output.formats import readers, writers
from featstats_pl.stats.moments import Moments


@dataclass(frozen=True)
class Format:
    """Calling it writes it."""

    write: Callable[[Moments, writers.Groups], writers.Files]
    read: Callable[[readers.Fields], readers.Statistics]
    file: str  # its usual name
    fields: tuple[str, ...]  # by which it is known under any name
    needs_count: bool = False  # it stores the number of frames
    per_bin: bool = True
    companions: tuple[str, ...] = ()  # the files that it may write beside `file`

    @property
    def files(self) -> tuple[str, ...]:
        return (self.file, *self.companions)

    def __call__(self, moments: Moments, groups: writers.Groups) -> writers.Files:
        return self.write(moments, groups)


FORMATS = {
    "caiman": Format(
        writers.caiman,
        readers.caiman,
        "melmeans.pt",
        ("melmeans", "melvars"),
        needs_count=True,
        companions=("melvars.pt", "meln.pt"),
    ),
    "torchaudio": Format(writers.torchaudio, readers.torchaudio, "global_stats.json", ("mean", "invstddev")),
    "safetensors": Format(writers.safetensors, readers.mean_and_std, "stats.safetensors", ("mean", "std")),
    "kaldi": Format(
        writers.kaldi, readers.kaldi, "cmvn.mat", ("kaldi matrix",), needs_count=True, companions=("cmvn.ark",)
    ),
    "wenet": Format(
        writers.wenet, readers.wenet, "global_cmvn", ("mean_stat", "var_stat", "frame_num"), needs_count=True
    ),
    "espnet": Format(
        writers.espnet, readers.espnet, "feats_stats.npz", ("sum", "sum_square", "count"), needs_count=True
    ),
    "fairseq": Format(writers.fairseq, readers.mean_and_std, "gcmvn.npz", ("mean", "std")),
    "lhotse": Format(writers.lhotse, readers.lhotse, "global_mvn.pt", ("norm_means", "norm_stds")),
    "speechbrain": Format(
        writers.speechbrain, readers.speechbrain, "normalizer.ckpt", ("glob_mean", "glob_std"), needs_count=True
    ),
    "matcha": Format(writers.matcha, readers.matcha, "data_statistics.json", ("mel_mean", "mel_std"), per_bin=False),
    "funasr": Format(writers.funasr, readers.funasr, "am.mvn", ("<AddShift>", "<Rescale>")),
    "diffusers": Format(writers.diffusers, readers.diffusers, "latents_config.json", ("latents_mean", "latents_std")),
}

# These take more than a result, so the pass that has it writes them. Each has the reason why `export` cannot.
BEYOND_MOMENTS = {
    "espnet_stage": "it lists the utterances, so only `featstats fit` writes it",
    "sklearn": "only `featstats kmeans` writes it",
}


def needs_count(name: str) -> bool:
    """Whether the format stores the number of frames, which statistics from another toolkit may lack."""
    return FORMATS[name].needs_count
