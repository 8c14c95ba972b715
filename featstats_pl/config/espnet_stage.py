"""What the format `espnet_stage` asks of a config."""

from featstats_pl.base.errors import ConfigError
from featstats_pl.config.schema import Config

ESPNET_STAGE = "espnet_stage"


def wants_stage(config: Config) -> bool:
    return ESPNET_STAGE in (config.output.formats or ())


def bpe_model(config: Config) -> str | None:
    """`data.tokenizer`, if it is SentencePiece's."""
    spec = config.data.tokenizer
    return spec if isinstance(spec, str) and spec.endswith(".model") else None


def token_type(config: Config) -> str | None:
    """None where no text shapes are asked for."""
    return config.output.token_type or ("bpe" if bpe_model(config) else None)


def check_stage(config: Config, *, whole_fit: bool) -> None:
    """`whole_fit` is false for a part, and for k-means."""
    data, output, stats, kind = config.data, config.output, config.stats, token_type(config)
    if not wants_stage(config):
        return
    problems = {
        "needs data.sources: your own data module has no ids to list": not data.sources,
        "needs data.val_sources, for valid/. The format espnet is feats_stats.npz alone": not data.val_sources,
        "needs one `featstats fit` over all the data, without --part. It may have several ranks": not whole_fit,
        "lists every utterance, so it cannot go with stats.max_utterances or stats.tolerance": (
            stats.max_utterances or stats.tolerance
        ),
        "needs output.token_type beside output.token_list: bpe, char or word": output.token_list and not kind,
        "needs data.tokenizer for the token type bpe: the recipe's bpe.model": kind == "bpe" and not data.tokenizer,
        "needs output.token_list: the recipe's tokens.txt": (
            kind and not output.token_list and not (kind == "bpe" and bpe_model(config))
        ),
    }
    for problem, is_found in problems.items():
        if is_found:
            raise ConfigError(f"The format {ESPNET_STAGE} {problem}.")
