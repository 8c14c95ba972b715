"""How many tokens ESPnet makes of a transcript, and how many kinds of token it has."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from featstats_pl.base.errors import ConfigError
from featstats_pl.base.imports import optional
from featstats_pl.config.espnet_stage import bpe_model, token_type
from featstats_pl.config.schema import Config
from featstats_pl.data.training.tokenizer import Tokenizer
from featstats_pl.io.text import raw_lines
from featstats_pl.sources.shard import Item

_ADDED_BY_ESPNET = {"<blank>", "<unk>", "<space>", "<sos/eos>"}


class TextShapes(NamedTuple):
    token_type: str
    vocabulary: int
    length_of: Callable[[Item], int]


def _token_list(path: str) -> list[str]:
    tokens = [line.rstrip() for _, line in raw_lines(path)]
    if not any(tokens):
        raise ConfigError(f"output.token_list: {path} holds no tokens.")
    return tokens


def _character_pattern(tokens: list[str]) -> re.Pattern[str]:
    """The list's longer tokens are the recipe's non-linguistic symbols, such as <noise>, which ESPnet keeps whole."""
    symbols = sorted({token for token in tokens if len(token) > 1} - _ADDED_BY_ESPNET, key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, symbols), "."]), re.DOTALL)


def _bpe_vocabulary(model: str) -> int:
    """A recipe keeps its list beside the model. It swaps three pieces for three of its own, so the sizes are equal."""
    beside = os.path.join(os.path.dirname(model), "tokens.txt")
    if os.path.isfile(beside):
        return len(_token_list(beside))
    return len(optional("sentencepiece", "data.tokenizer").SentencePieceProcessor(model_file=model))


def text_shapes_of(config: Config) -> TextShapes | None:
    """For a config that `check_stage` has passed."""
    kind = token_type(config)
    tokens = _token_list(config.output.token_list) if config.output.token_list else []
    if kind == "char":
        pattern = _character_pattern(tokens)
        return TextShapes(kind, len(tokens), lambda item: len(pattern.findall(item.text or "")))
    if kind == "word":
        return TextShapes(kind, len(tokens), lambda item: len((item.text or "").split()))
    if kind and config.data.tokenizer:
        tokenizer = Tokenizer(config.data.tokenizer)
        vocabulary = len(tokens) or _bpe_vocabulary(bpe_model(config) or "")
        return TextShapes(kind, vocabulary, lambda item: len(tokenizer(item)))
    return None
