"""How often each code or token occurs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from featstats_pl.base.arrays import Array, Int64
from featstats_pl.base.errors import BadItem, ConfigError, FeatstatsError
from featstats_pl.stats.statistic import Options, Statistic

if TYPE_CHECKING:
    from featstats_pl.config.augment import ClassSpec
    from featstats_pl.config.schema import Config

TOKENIZER_KEY = "stats.tokens.tokenizer"
_CODE_ERROR = 0.05  # lilcom stores whole numbers inexactly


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


@dataclass(eq=False)
class TokenCounts(Statistic):
    counts: Counter[int] = field(default_factory=Counter)
    width: int = 0  # of every utterance's codes. 0 if it is not known, or may vary
    _codes: list[Int64] = field(default_factory=list)  # of the utterance that is being seen
    needs_frames: ClassVar[bool] = True
    when_absent: ClassVar[dict[str, Any]] = {"tokens": {}}

    @classmethod
    def is_chosen(cls, config: "Config") -> bool:
        return config.stats.tokens is not None

    def see(self, frames: Array, options: Options) -> None:
        assert options.config.stats.tokens
        column = options.config.stats.tokens.column
        if column >= frames.shape[1]:
            raise FeatstatsError(
                f"stats.tokens.column is {column}, from 0, but the codes have {frames.shape[1]} columns."
            )
        sources = options.config.data.sources
        if not sources or not all(source.gives_axis for source in sources):
            self.width = frames.shape[1]
        codes = frames[:, column]
        if codes.dtype.kind == "f":
            if not (np.isfinite(codes).all() and abs(codes - np.rint(codes)).max() <= _CODE_ERROR):
                raise BadItem("its values are not whole numbers, so they are not codes")
            codes = np.rint(codes)
        self._codes.append(codes.astype(np.int64))

    def end_utterance(self, options: Options) -> None:
        assert options.config.stats.tokens
        tokens, self._codes = np.concatenate(self._codes), []
        if spec := options.config.stats.tokens.tokenizer:
            if TOKENIZER_KEY not in options.built:
                options.built[TOKENIZER_KEY] = _built(spec)
            tokens = _tokenized(tokens, options.built[TOKENIZER_KEY])
        ids, counts = np.unique(tokens, return_counts=True)
        self.counts.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))

    def merge(self, other: "TokenCounts") -> None:
        if self.width and other.width and self.width != other.width:
            raise FeatstatsError(
                f"Codes differ in width: some have {self.width} columns and others {other.width}, so their last axis "
                "may be time. Set each source's feature_axis to the axis of the codebooks, or for your own loader, "
                "its layout."
            )
        self.width = self.width or other.width
        self.counts.update(other.counts)

    def record(self) -> dict[str, Any]:
        tokens = {str(token): count for token, count in sorted(self.counts.items())}
        return {"tokens": tokens, "code_width": self.width} if self.width else {"tokens": tokens}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TokenCounts":
        counts = Counter({int(token): count for token, count in record.get("tokens", {}).items()})
        return cls(counts, record.get("code_width", 0))
