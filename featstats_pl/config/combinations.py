"""Keys that make no sense together. Ignoring one of them would give a result that the user did not ask for."""

from featstats_pl.base.errors import ConfigError
from featstats_pl.config.schema import Config

_OWN_MODULE_KEYS = ("init_args", "stats_args", "batch", "allow_random", "allow_repeats")


def _refuse(problem: object, message: str) -> None:
    if problem:
        raise ConfigError(message)


def check_combinations(config: Config) -> None:
    data, stats = config.data, config.stats
    _refuse(data.sources and data.class_path, "data.sources and data.class_path are both given. Keep one.")
    own_loader = data.class_path or (data.batch and not data.sources)  # StatsCallback can take it from the Trainer
    _refuse(not data.sources and not own_loader, "data.sources is empty. List the data, or give data.class_path.")
    _refuse(data.max_bad_share is not None and data.on_error != "skip", "data.max_bad_share needs data.on_error: skip.")
    _refuse(stats.tolerance and stats.max_utterances, "stats.tolerance and stats.max_utterances both sample. Keep one.")
    _refuse(stats.tolerance and stats.tokens, "stats.tolerance cannot go with stats.tokens: counts must be exact.")
    _refuse(stats.tokens and stats.group_by, "stats.group_by groups means and variances, which stats.tokens replaces.")
    _refuse(
        stats.tokens and config.output.formats, "output.formats hold means and variances, which stats.tokens replaces."
    )
    weighted = [source.weight is not None for source in data.sources]
    _refuse(any(weighted) and not all(weighted), "data.sources: give a weight to every source, or to none.")
    _refuse(
        any(weighted) + any(source.repeat for source in data.sources) + (data.temperature is not None) > 1,
        "weight, repeat and data.temperature each set the mixture. Keep one.",
    )
    _refuse(stats.tokens and stats.covariance, "stats.covariance is of values, and stats.tokens counts codes.")
    if own_loader:
        check_own_loader(config)
    else:
        for key in _OWN_MODULE_KEYS:
            _refuse(
                getattr(data, key), f"data.{key} belongs to your own data module, but data.class_path is not given."
            )


def check_own_loader(config: Config) -> None:
    batch = config.data.batch
    if batch is None:
        raise ConfigError("data.batch must say where the values are, as in {values: audio, lengths: lens, layout: BT}.")
    _refuse(
        batch.layout == "BT" and not config.frontend and config.stats.of_values,
        "data.batch.layout BT is waveforms, which need a frontend, such as {preset: caiman}.",
    )
    _refuse(
        batch.layout != "BT" and config.frontend,
        f"data.batch.layout {batch.layout} is finished features. Leave frontend out.",
    )
    _refuse(config.data.temperature is not None, "data.temperature mixes data.sources. Mix inside your data module.")
    for key in [*config.data.filters, *["exclude"] * bool(config.data.exclude)]:
        raise ConfigError(f"data.{key} cannot filter your own data module. Filter inside it, as training does.")
    for key in ("group_by", "tolerance"):
        _refuse(getattr(config.stats, key), f"stats.{key} needs data.sources; it cannot go with your own data module.")


def check_splitting(config: Config, *, dumping: bool) -> None:
    """For `--part` and `dump`, which need the whole corpus listed."""
    what = "dump" if dumping else "--part"
    _refuse(config.data.class_path, f"{what} needs data.sources: your own data module has no fixed order to split.")
    _refuse(config.stats.tolerance, f"stats.tolerance reads a sample, so it cannot go with {what}.")
    tokens = config.stats.tokens
    _refuse(
        dumping and tokens and tokens.tokenizer,
        "dump writes the codes as they are, so it cannot go with stats.tokens.tokenizer. Run fit on the dump with it.",
    )
    _refuse(
        dumping and config.dump.format == "text" and config.frontend and not tokens,
        "dump.format: text holds ids, but the front end gives values. Give centroids, or a codec's output: codes. "
        "If your own module gives ids, set stats.tokens.",
    )
