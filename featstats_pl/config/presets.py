"""Each toolkit's front end, as values for the one log-mel pipeline. `LogMelOptions` has the defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Sizes = dict[str, int]


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _kaldi_sizes(given: Sizes) -> Sizes:
    """25 ms windows every 10 ms, whatever the rate."""
    window = given.get("win_length", given["sample_rate"] * 25 // 1000)
    return {"win_length": window, "hop_length": given["sample_rate"] // 100, "n_fft": _next_power_of_two(window)}


def _caiman_sizes(given: Sizes) -> Sizes:
    sizes = _kaldi_sizes(given)
    overlap = sizes["win_length"] - given.get("hop_length", sizes["hop_length"])
    return {**sizes, "n_fft": max(512, sizes["n_fft"]), "pad_start": max(0, overlap)}


def _fixed_sizes(n_fft: int, hop_length: int) -> Callable[[Sizes], Sizes]:
    """Sizes in samples, with a window as long as the FFT."""
    return lambda given: {"n_fft": n_fft, "hop_length": hop_length, "win_length": given.get("n_fft", n_fft)}


@dataclass(frozen=True)
class Preset:
    sizes: Callable[[Sizes], Sizes]
    values: dict[str, Any]
    formats: tuple[str, ...] = ()  # of the toolkits with this front end. The first is written by default

    def resolve(self, given: dict[str, Any]) -> dict[str, Any]:
        """The user's options over the preset's, with the sizes that follow from both."""
        options = {**self.values, **{key: value for key, value in given.items() if value is not None}}
        known = {"sample_rate": 16000}
        for key in ("sample_rate", "n_fft", "win_length", "hop_length"):
            try:
                known[key] = int(float(options[key]))
            except (KeyError, TypeError, ValueError, OverflowError):
                continue  # unset, or left for validation to name
        return {**self.sizes(known), **options}


_KALDI = {
    "channel": 0,
    "resampler": "torchaudio",
    "edges": "none",
    "scale": 32768.0,
    "remove_dc": True,
    "preemphasis": 0.97,
    "preemphasis_per_frame": True,
    "window": "povey",
    "window_sampling": "symmetric",
    "mel_scale": "kaldi",
    "mel_norm": False,
    "f_min": 20.0,
    "log_floor": 2.0**-23,
}

PRESETS = {
    "caiman": Preset(
        _caiman_sizes,
        {
            "resampler": "caiman",
            "edges": "none",
            "preemphasis": 0.97,
            "window_sampling": "midpoint",
            "log_floor": 1e-20,
        },
        ("caiman",),
    ),
    "torchaudio_rnnt": Preset(
        _fixed_sizes(400, 160),
        {"resampler": "torchaudio", "mel_scale": "htk", "mel_norm": False, "log": "rnnt"},
        ("torchaudio",),
    ),
    "kaldi": Preset(_kaldi_sizes, _KALDI, ("kaldi", "wenet", "fairseq")),
    "lhotse": Preset(
        _kaldi_sizes, {**_KALDI, "channel": "mix", "edges": "mirror", "scale": 1.0, "f_max": -400.0}, ("lhotse",)
    ),
    "whisper": Preset(_fixed_sizes(400, 160), {"drop_last_frame": True, "log": "whisper"}),
    "espnet": Preset(_fixed_sizes(512, 128), {}, ("espnet", "espnet_stage")),
    "hifigan": Preset(
        _fixed_sizes(1024, 256),
        {"sample_rate": 22050, "edges": "overlap", "spectrum": "magnitude", "f_max": 8000.0, "log_floor": 1e-5},
        ("matcha",),
    ),
    "nemo": Preset(
        _kaldi_sizes,
        {
            "edges": "zeros",
            "drop_last_frame": True,
            "preemphasis": 0.97,
            "window_sampling": "symmetric",
            "log": "ln_plus",
            "log_floor": 2.0**-24,
        },
    ),
    "funasr": Preset(
        _kaldi_sizes,
        {**_KALDI, "channel": "mix", "window": "hamming", "stack_frames": 7, "stack_stride": 6},
        ("funasr",),
    ),
    "hubert_mfcc": Preset(
        _kaldi_sizes, {**_KALDI, "channel": "mix", "scale": 1.0, "n_mels": 23, "cepstra": 13, "deltas": 2}
    ),
    "vocos": Preset(
        _fixed_sizes(1024, 256),
        {
            "sample_rate": 24000,
            "resampler": "torchaudio",
            "n_mels": 100,
            "spectrum": "magnitude",
            "magnitude_offset": 0.0,
            "mel_scale": "htk",
            "mel_norm": False,
            "log_floor": 1e-7,
        },
    ),
}
