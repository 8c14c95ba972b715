"""What a pass is asked to do. It needs no torch, so a wrong config is refused at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from featstats_pl.base.errors import ConfigError
from featstats_pl.config.combinations import check_splitting
from featstats_pl.config.espnet_stage import check_stage
from featstats_pl.config.schema import Config
from featstats_pl.io.staging import PARTS
from featstats_pl.output.folder.publish import checked_formats


@dataclass(frozen=True)
class Job:
    config: Config
    dumping: bool = False
    part: tuple[int, int] | None = None
    recompute: bool = False
    writes: bool = True
    purpose: Literal["result", "dry run", "sample"] = "result"  # a sample is held against stored statistics
    config_file: str | None = None
    clustering: bool = False  # k-means follows the statistics

    @property
    def folder(self) -> Path:
        """Where its result and saved progress go."""
        output = Path(self.config.output.dir)
        return output / PARTS / f"{self.part[0]}_{self.part[1]}" if self.part else output

    @property
    def dump_shards(self) -> int:
        return self.part[1] if self.part else self.config.dump.shards

    def check(self, *, has_loader: bool = False) -> None:
        checked_formats(self.config.output.formats or [], "output.formats", of_a_pass=True)
        if self.purpose != "sample":
            check_stage(self.config, whole_fit=not (self.part or self.clustering))
        data = self.config.data
        if not (data.sources or data.class_path or has_loader):
            raise ConfigError("data.sources is empty. List the data, or give data.class_path.")
        if self.part or self.dumping:
            check_splitting(self.config, dumping=self.dumping)
        if self.clustering:
            self._check_clustering()
        elif "sklearn" in (self.config.output.formats or ()):
            raise ConfigError("output.formats: only `featstats kmeans` writes the sklearn format.")

    def _check_clustering(self) -> None:
        config = self.config
        if config.kmeans.clusters is None:
            raise ConfigError("Say how many clusters you want, as in kmeans.clusters=500.")
        if config.centroids:
            raise ConfigError("kmeans fits what `centroids` applies. For this command, add centroids=null.")
        if not config.stats.of_values:
            raise ConfigError("kmeans needs values, not codes. Leave out stats.tokens or output: codes.")
        if config.stats.tolerance:
            raise ConfigError("stats.tolerance cannot go with kmeans. For a sample, set stats.max_utterances.")
        if self.part:
            raise ConfigError("kmeans cannot run in parts, since each pass needs the last. Give it more ranks.")
