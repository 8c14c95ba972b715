"""What one `fit` or `dump` is asked to do, and the checks that need no data."""

from dataclasses import dataclass
from pathlib import Path

from featstats_pl.config.combinations import check_splitting
from featstats_pl.config.schema import Config
from featstats_pl.errors import ConfigError
from featstats_pl.formats.tokens import read_vocabulary
from featstats_pl.results.merge import PARTS


@dataclass(frozen=True)
class Job:
    config: Config
    dumping: bool = False
    part: tuple[int, int] | None = None
    recompute: bool = False

    @property
    def folder(self) -> Path:
        """Where its result and saved progress go."""
        output = Path(self.config.output.dir)
        return output / PARTS / f"{self.part[0]}_{self.part[1]}" if self.part else output

    @property
    def dump_shards(self) -> int:
        return self.part[1] if self.part else self.config.dump.shards

    def check(self) -> None:
        tokens = self.config.stats.tokens
        if self.part or self.dumping:
            check_splitting(self.config, "dump" if self.dumping else "--part")
        if self.dumping and tokens:
            raise ConfigError("dump writes features and their statistics, so it cannot go with stats.tokens.")
        if tokens and tokens.vocabulary:
            read_vocabulary(tokens.vocabulary)
