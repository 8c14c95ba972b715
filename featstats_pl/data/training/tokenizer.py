"""`data.tokenizer`: a transcript to its targets."""

import os
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Int64
from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.base.imports import optional, user_instance, user_object
from featstats_pl.config.augment import ClassSpec
from featstats_pl.sources.shard import Item
from featstats_pl.stats.utterance import Utterance

_KEY = "data.tokenizer"


def _loaded(name: str) -> Any:
    """From a file, a folder or the Hub."""
    try:
        if name.endswith(".model"):
            return optional("sentencepiece", _KEY).SentencePieceProcessor(model_file=name)
        if name.endswith(".json"):
            return optional("tokenizers", _KEY).Tokenizer.from_file(name)
        return optional("transformers", _KEY).AutoTokenizer.from_pretrained(name)
    except FeatstatsError:
        raise
    except Exception as error:  # tokenizers raises no narrower one
        raise ConfigError(f"{_KEY}: cannot load {name}: {error}") from None


def _built(spec: str | ClassSpec) -> Any:
    if isinstance(spec, ClassSpec):
        return user_instance(spec.class_path, spec.init_args, _KEY)
    is_dotted = "." in spec and all(part.isidentifier() for part in spec.split("."))
    if not is_dotted or spec.endswith((".model", ".json")) or os.path.exists(spec):
        return _loaded(spec)
    found = user_object(spec, _KEY)
    return user_instance(spec, {}, _KEY) if isinstance(found, type) else found


class Tokenizer:
    def __init__(self, spec: str | ClassSpec) -> None:
        built = _built(spec)
        self._encode = getattr(built, "encode", built)
        if not callable(self._encode):
            raise ConfigError(f"{_KEY} must be a function, or have an `encode` method.")
        # Hugging Face's would add [CLS] and the like, which no sound stands for.
        self._arguments = {"add_special_tokens": False} if hasattr(built, "add_special_tokens") else {}

    def __call__(self, utterance: Utterance | Item) -> Int64:
        """[U]. Empty without a transcript."""
        if not utterance.text:
            return np.empty(0, np.int64)
        try:
            given = self._encode(utterance.text, **self._arguments)
            targets = np.asarray(getattr(given, "ids", given))
        except Exception as error:
            raise FeatstatsError(
                f"{_KEY} raised {type(error).__name__} on the transcript of {utterance.place}: {error}"
            ) from error
        if targets.ndim != 1 or (targets.size and targets.dtype.kind not in "iu"):
            raise ConfigError(f"{_KEY} must return a list of integer ids, but gave {given!r:.80}.")
        return targets.astype(np.int64)
