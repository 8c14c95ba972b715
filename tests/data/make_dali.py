"""Writes dali.npz: NVIDIA DALI's features for a signal made here. Needs the bench extra.

From the project's root: PYTHONPATH=.:tests python tests/data/make_dali.py
"""

from pathlib import Path

import numpy as np
from nvidia.dali import __version__, fn, pipeline_def
from samples import on_grid, speech

from benchmarks.peers import dali_features

# Loud speech, digital silence, then the same speech 40 dB down.
SIGNAL = on_grid(np.concatenate([speech(0)[2000:10000], np.zeros(1500), speech(0)[2000:8003] / 100]))


@pipeline_def(batch_size=1, num_threads=1, device_id=None)
def graph():
    return dali_features(fn.external_source(lambda: [SIGNAL]))


features = graph().run()[0].at(0).T
np.savez_compressed(Path(__file__).with_name("dali.npz"), signal=SIGNAL, features=features, version=__version__)
