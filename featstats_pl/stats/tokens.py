"""How often each code or token occurs."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.base.errors import BadItem, ConfigError, FeatstatsError
from featstats_pl.stats.statistic import Options, Statistic

if TYPE_CHECKING:
    from featstats_pl.config.augment import ClassSpec
    from featstats_pl.config.schema import Config

TOKENIZER_KEY = "stats.tokens.tokenizer"
CODEBOOK = "codebook"  # with its number, the output that `column: all` gives for each
_CODE_ERROR = 0.05  # lilcom stores whole numbers inexactly
_MOST_WAITING = 1 << 16  # tokens. Counting them an utterance at a time takes several times as long


def as_codes(values: Array) -> Array:
    if values.dtype.kind != "f":
        return values
    if not (np.isfinite(values).all() and abs(values - np.rint(values)).max() <= _CODE_ERROR):
        raise BadItem("its values are not whole numbers, so they are not codes")
    codes: Int64 = np.rint(values).astype(np.int64)
    return codes


def _built(spec: "str | ClassSpec") -> Callable[[Int64], Any]:
    from featstats_pl.base.imports import user_instance, user_object  # opening a result needs only NumPy

    path, arguments = (spec, {}) if isinstance(spec, str) else (spec.class_path, spec.init_args)
    built = user_object(path, TOKENIZER_KEY)
    if isinstance(built, type) or not isinstance(spec, str):
        built = user_instance(path, arguments, TOKENIZER_KEY)
    if not callable(built):
        raise ConfigError(f"{TOKENIZER_KEY} must be a function, or a class with __call__.")
    tokenizer: Callable[[Int64], Any] = built
    return tokenizer


def _tokenized(codes: Int64, tokenizer: Callable[[Int64], Any]) -> Array:
    try:
        given = tokenizer(codes)
        tokens = np.asarray(given if hasattr(given, "__len__") else list(given))
    except Exception as error:
        raise BadItem(f"the tokenizer raised {type(error).__name__}: {error}") from None
    if tokens.size and tokens.dtype.kind not in "iu":
        raise FeatstatsError(f"{TOKENIZER_KEY} must return integer ids, but gave {given!r:.80}.")
    return tokens


class TokenCounts(Statistic):
    needs_frames: ClassVar[bool] = True
    when_absent: ClassVar[dict[str, Any]] = {"tokens": {}}

    def __init__(self, column: int = 0, size: int = 0) -> None:
        self.column = column  # of the frames that it is shown
        self.size = size  # of the codebook. 0 if it is not known
        self.width = 0  # of every utterance's codes. 0 if it is not known, or may vary
        self._codes: list[Int64] = []  # of the utterance that is being seen
        self._counts = Counter[int]()
        self._waiting: list[Array] = []  # tokens that are not yet in the counts
        self._waiting_tokens = 0

    @property
    def counts(self) -> Counter[int]:
        self._count_waiting()
        return self._counts

    def _count_waiting(self) -> None:
        if self._waiting:
            ids, counts = np.unique(np.concatenate(self._waiting), return_counts=True)
            self._counts.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
            self._waiting = []
            self._waiting_tokens = 0

    def __getstate__(self) -> dict[str, Any]:
        self._count_waiting()  # in the worker, and not in the rank that all workers wait for
        return vars(self)

    @classmethod
    def is_chosen(cls, config: "Config") -> bool:
        return config.stats.tokens is not None

    def see(self, frames: Array, options: Options) -> None:
        if self.column >= frames.shape[1]:
            raise FeatstatsError(
                f"stats.tokens.column is {self.column}, from 0, but the codes have {frames.shape[1]} columns."
            )
        sources = options.config.data.sources
        if not sources or not all(source.gives_axis for source in sources):
            self.width = frames.shape[1]
        self._codes.append(as_codes(frames[:, self.column]).astype(np.int64))

    def end_utterance(self, options: Options) -> None:
        assert options.config.stats.tokens
        tokens, self._codes = np.concatenate(self._codes), []
        if spec := options.config.stats.tokens.tokenizer:
            if TOKENIZER_KEY not in options.built:
                options.built[TOKENIZER_KEY] = _built(spec)
            tokens = _tokenized(tokens, options.built[TOKENIZER_KEY])
        if self.size and tokens.size and (tokens.min() < 0 or tokens.max() >= self.size):
            # No bad item to skip: the size may be what is wrong.
            outside = tokens.min() if tokens.min() < 0 else tokens.max()
            raise FeatstatsError(
                f"column {self.column} gives the id {outside}, but a codebook of {self.size} has 0 to {self.size - 1}. "
                "Correct stats.tokens.size, or if that id is padding, name its mask in the source's columns."
            )
        self._waiting.append(tokens.astype(np.int64, copy=False).reshape(-1))
        self._waiting_tokens += tokens.size

    def merge(self, other: "TokenCounts") -> None:
        if self.width and other.width and self.width != other.width:
            raise FeatstatsError(
                f"Codes differ in width: some have {self.width} columns and others {other.width}, so their last axis "
                "may be time. Set each source's feature_axis to the axis of the codebooks, or for your own loader, "
                "its layout."
            )
        self.width = self.width or other.width
        self.size = max(self.size, other.size)
        if other._counts:
            self._counts.update(other._counts)
        self._waiting += other._waiting
        self._waiting_tokens += other._waiting_tokens
        if self._waiting_tokens > _MOST_WAITING:
            self._count_waiting()

    def record(self) -> dict[str, Any]:
        tokens = {str(token): count for token, count in sorted(self.counts.items())}
        known = {"code_width": self.width, "codebook_size": self.size}
        return {"tokens": tokens} | {key: value for key, value in known.items() if value}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TokenCounts":
        found = cls(size=record.get("codebook_size", 0))
        found.width = record.get("code_width", 0)
        found._counts.update({int(token): count for token, count in record.get("tokens", {}).items()})
        return found
