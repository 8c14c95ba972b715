"""What the fork server imports and loads once for all runs."""

import importlib
import io

import av  # noqa: F401
import numpy as np
import soundfile
import torchaudio  # noqa: F401

from featstats_pl.audio.decode import open_audio
from featstats_pl.audio.stream import AudioFacts
from featstats_pl.audio.waveform import waveform_blocks
from featstats_pl.config.load import load_config
from featstats_pl.frontends.build import build_frontend
from featstats_pl.io.blob import Blob
from featstats_pl.kernels.sums import count_cells, for_kernels
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.sums import FrameSums

for name in ("commands.actions", "passes.fit", "passes.check", "output.report.charts"):
    importlib.import_module(f"featstats_pl.{name}")
frontend = build_frontend(load_config({"data": {"sources": ["unused"]}, "frontend": "caiman"}).frontend)
for container, rate in (("FLAC", 16000), ("WAV", 8000)):
    soundfile.write(file := io.BytesIO(), np.zeros(1600), rate, format=container)
    audio = open_audio(Blob(file.getvalue()))
    blocks = waveform_blocks(audio, AudioFacts(), sample_rate=16000, channel="mix", resampler="dali")
    list(map(frontend.features, frontend.chunks(blocks)))
for values in (np.zeros((1, 1), np.float32), np.zeros((1, 1))):
    FrameSums().add_frames(values, subsampled=True)
    count_cells(for_kernels(values), 1, np.ones(1), np.zeros(1), np.zeros((1, 2), np.int64))
moments = Moments(1, np.zeros(1), np.zeros(1))
moments.merged(moments)
