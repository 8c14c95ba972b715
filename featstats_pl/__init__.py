"""Exact feature statistics over a training set, on any number of ranks."""

import importlib
from typing import TYPE_CHECKING, Any

from featstats_pl.base.version import __version__ as __version__

if TYPE_CHECKING:
    from featstats_pl.base.errors import FeatstatsError
    from featstats_pl.data.module import AudioDataModule
    from featstats_pl.output.public_result import Result
    from featstats_pl.passes.compute_stats import compute_stats
    from featstats_pl.passes.fit import fit
    from featstats_pl.passes.module import StatsModule

__all__ = ["AudioDataModule", "FeatstatsError", "Result", "StatsModule", "compute_stats", "fit"]

# Imported on first use, so that commands which need no Lightning start without it.
_HOMES = {
    "AudioDataModule": "data.module",
    "FeatstatsError": "base.errors",
    "Result": "output.public_result",
    "StatsModule": "passes.module",
    "compute_stats": "passes.compute_stats",
    "fit": "passes.fit",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
