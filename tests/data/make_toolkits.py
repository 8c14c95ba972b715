"""Writes toolkits.npz: what NeMo's, FunASR's and Vocos's own front ends give for the signal in dali.npz.

Needs nemo_toolkit[asr], funasr and vocos. From the project's root: python tests/data/make_toolkits.py
"""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from funasr.frontends.wav_frontend import WavFrontend
from nemo.collections.asr.parts.preprocessing.features import FilterbankFeatures
from vocos.feature_extractors import MelSpectrogramFeatures

SIGNAL = torch.from_numpy(np.load(Path(__file__).with_name("dali.npz"))["signal"])[None]
LENGTHS = torch.tensor([SIGNAL.shape[1]])


def nemo(rate):
    """With 25 ms windows and 80 bins, as in its models' configs. It dithers only in training."""
    sizes = {"n_window_size": rate // 40, "n_window_stride": rate // 100}
    features, lengths = FilterbankFeatures(rate, nfilt=80, normalize=None, **sizes).eval()(SIGNAL.clone(), LENGTHS)
    return features[0, :, : lengths[0]].T


def funasr():
    """As in Paraformer's config, but without dither."""
    return WavFrontend(lfr_m=7, lfr_n=6, dither=0.0)(SIGNAL.clone(), LENGTHS)[0][0]


features = {
    "nemo": nemo(16000),
    "nemo_8000": nemo(8000),
    "funasr": funasr(),
    "vocos": MelSpectrogramFeatures()(SIGNAL)[0].T,
}
np.savez_compressed(
    Path(__file__).with_name("toolkits.npz"),
    versions=[f"{name} {version(name)}" for name in ("nemo_toolkit", "funasr", "vocos")],
    **{name: values.numpy() for name, values in features.items()},
)
