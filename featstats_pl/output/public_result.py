"""The result as users get it."""

import os
from collections.abc import Sequence
from pathlib import Path

from featstats_pl.base.errors import ConfigError
from featstats_pl.output.folder.publish import save
from featstats_pl.output.result import StoredResult


class Result(StoredResult):
    """The statistics of a pass.

    Example:
        >>> from featstats_pl import Result
        >>> result = Result.load("stats")
        >>> result.utterances, result.mean.shape, result.std.dtype
        (18, (80,), dtype('float64'))
        >>> result.save("for-wenet", ["wenet"])

    Public are `mean`, `var`, `std`, `min`, `max`, `covariance`, `frames`, `utterances`, `groups`, `outputs`,
    `frontend`, `load` and `save`.
    """

    def save(self, folder: str | os.PathLike[str], formats: Sequence[str] = ("caiman",)) -> None:
        """Write stats.json and these formats, as `fit` does."""
        if "://" in os.fspath(folder):
            raise ConfigError("Result.save takes a local folder, not a URL.")
        save(self, Path(folder), [formats] if isinstance(formats, str) else list(formats))
