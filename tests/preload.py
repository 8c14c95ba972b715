"""What the fork server imports once for all runs."""

import av  # noqa: F401
import torchaudio  # noqa: F401

import featstats_pl.commands
import featstats_pl.report.charts
import featstats_pl.run.launch  # noqa: F401
from featstats_pl.config.load import load_config
from featstats_pl.data.pipeline import Pipeline
from featstats_pl.run.warm_up import load_kernels

load_kernels(Pipeline(load_config({"data": {"sources": ["unused"]}, "frontend": "caiman"})))
