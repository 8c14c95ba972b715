"""The type in which a dump stores each chunk's frames."""

import numpy as np

from featstats_pl.base.arrays import Array
from featstats_pl.base.errors import ConfigError
from featstats_pl.config.schema import Config
from featstats_pl.stats.tokens import as_codes


def as_dumped(frames: Array, config: Config, codebook_sizes: tuple[int, ...]) -> tuple[Array, Array]:
    """(the frames to take statistics of, those to store). Integers stay integers, and the rest become float32."""
    if config.stats.tokens:
        frames = as_codes(frames)
    dtype = "<f4"
    if codebook_sizes:
        dtype = "<i2" if max(codebook_sizes) <= 1 << 15 else "<i4"
    elif frames.dtype.kind in "iu":
        dtype = frames.dtype.newbyteorder("<").str
    with np.errstate(over="ignore"):
        frames = np.ascontiguousarray(frames, dtype)
    return frames, _ids(frames, config) if config.dump.format == "text" else frames


def _ids(frames: Array, config: Config) -> Array:
    """[frames, 1]."""
    if frames.dtype.kind == "f" or frames.min() < 0:
        raise ConfigError(
            f"dump.format: text holds ids, but the frames hold {'real' if frames.dtype.kind == 'f' else 'negative'} "
            "numbers. Give centroids, or use another format. For ids that are stored as floats, set stats.tokens."
        )
    column = config.stats.tokens.chosen_column if config.stats.tokens else None
    check_one_codebook(frames.shape[1], config)
    return frames if column is None else frames[:, column : column + 1]


def check_one_codebook(codebooks: int, config: Config) -> None:
    tokens = config.stats.tokens
    if config.dump.format == "text" and codebooks > 1 and not (tokens and tokens.chosen_column is not None):
        raise ConfigError(
            f"dump.format: text holds one id for each frame, but the codes have {codebooks} codebooks. "
            "Choose one, as in stats.tokens.column: 0, or use another format."
        )
