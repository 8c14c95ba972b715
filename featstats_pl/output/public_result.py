"""The result as users get it."""

import os
from collections.abc import Sequence
from pathlib import Path

from featstats_pl.output.folder.publish import save
from featstats_pl.output.result import StoredResult


class Result(StoredResult):
    """The statistics of a pass. Example::

        result = Result.load("stats")
        result.mean, result.std            # float64 [D]
        result.groups["speaker-1"].mean    # with stats.group_by
        result.outputs["pitch"].mean       # with a front end that names its outputs

    Public are `mean`, `var`, `std`, `covariance`, `frames`, `utterances`, `groups`, `outputs`, `frontend`, `load`
    and `save`.
    """

    def save(self, folder: str | os.PathLike[str], formats: Sequence[str] = ("caiman",)) -> None:
        """Write stats.json and these formats, as `fit` does."""
        save(self, Path(folder), [formats] if isinstance(formats, str) else list(formats))
