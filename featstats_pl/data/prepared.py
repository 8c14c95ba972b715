"""A config's sources, front end and filters, made ready to read."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from featstats_pl.base.cores import allowed_cores
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import ConfigError
from featstats_pl.base.imports import user_object
from featstats_pl.base.user_code import code_digest, files_digest
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.augment import Augment
from featstats_pl.config.schema import Config
from featstats_pl.data.centroid_file import Origin, load_centroids, origins_of_dumps
from featstats_pl.data.content import DigestCache
from featstats_pl.data.exclusion import Exclusion
from featstats_pl.data.reader import Reader
from featstats_pl.frontends.base import FrontEnd
from featstats_pl.frontends.build import build_frontend
from featstats_pl.frontends.centroids import Centroids
from featstats_pl.frontends.user_module import UserModule
from featstats_pl.sources.locate import Source, locate
from featstats_pl.sources.plan import Plan, make_plan
from featstats_pl.sources.shard import NeededLabels
from featstats_pl.stats.marks import EXCLUDED
from featstats_pl.stats.mixture import Mixture
from featstats_pl.stats.tally import Tally
from featstats_pl.stats.tokens import TOKENIZER_KEY
from featstats_pl.user_loaders.module import describe_instance, describe_module, loader_of_instance, training_loader


class PreparedData:
    """What `AudioDataModule` and the pass both read through. Each part is made when it is first needed."""

    def __init__(self, config: Config, in_hand: Any = None) -> None:
        """`in_hand` is the user's loader, or data module that is set up, where the config names no data."""
        self.config = config
        self.in_hand = in_hand

    def with_config(self, config: Config) -> "PreparedData":
        """For another config, without building an equal front end again."""
        other = PreparedData(config, self.in_hand)
        if config.frontend == self.config.frontend:
            other.frontend = self.frontend
        return other

    @cached_property
    def sources(self) -> list[Source]:
        return locate(self.config.data.sources, stored=self.config.frontend is None)

    @cached_property
    def frontend(self) -> FrontEnd | None:
        return build_frontend(self.config.frontend) if self.config.frontend else None

    @cached_property
    def centroids(self) -> Centroids | None:
        if not self.config.centroids:
            return None
        centroids = load_centroids(self.config.centroids, self.origins("centroids"))
        if self.frontend:
            centroids.check_width(self.frontend.width(self.frontend.outputs[0]))
        return centroids

    def origins(self, needed_by: str) -> dict[str, Origin]:
        """What makes the frames, as far as that is known, by its name in messages. They must be of one kind."""
        frontend = self.frontend
        if frontend is None:
            return origins_of_dumps(self.sources)
        if frontend.options.gives_codes:
            raise ConfigError(f"{needed_by} needs values, but the front end gives codes. Set frontend.output: latents.")
        if len(frontend.outputs) > 1:
            raise ConfigError(
                f"{needed_by} takes one output, but the front end gives {', '.join(frontend.outputs)}. "
                "Keep one, or dump them and give one's folder as the data."
            )
        return {"the config": Origin.of(frontend.describe(), frontend.probe(), self._user_digests, frontend.outputs[0])}

    @cached_property
    def bare_reader(self) -> Reader:
        """Without the front end: enough to tell what the data holds."""
        data, group_by = self.config.data, self.config.stats.group_by
        wanted = NeededLabels(text_length=data.filters_by_text(), field=None if group_by == "source" else group_by)
        cache = DigestCache(self.config.output.dir) if data.sources else None
        return Reader(None, data.filters, data.on_error == "skip", wanted, self.excluded, data.read_timeout, cache)

    @cached_property
    def reader(self) -> Reader:
        """The pass's. It differs from training's only in the labels that it looks up, and in taking digests."""
        return replace(self.bare_reader, frontend=self.frontend, centroids=self.centroids)

    @cached_property
    def excluded(self) -> Exclusion:
        return Exclusion(self.config.data.exclude)

    def check_exclusion(self, tally: Tally, *, all_seen: bool) -> None:
        if all_seen:
            self.excluded.check(tally.marks.examples.get(EXCLUDED, []))

    @cached_property
    def user_code(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        """The user's classes and functions with their arguments, by the config key that names each."""
        config, found = self.config, dict[str, tuple[Any, dict[str, Any]]]()
        if isinstance(self.frontend, UserModule):
            found["frontend"] = type(self.frontend.module), self.frontend.options.init_args
        if spec := config.stats.tokens and config.stats.tokens.tokenizer:
            path, arguments = (spec, {}) if isinstance(spec, str) else (spec.class_path, spec.init_args)
            found[TOKENIZER_KEY] = user_object(path, TOKENIZER_KEY), arguments
        return found

    @cached_property
    def code(self) -> dict[str, str]:
        """Digests of what the user supplies, by the config key that names each."""
        return self._user_digests | ({"centroids": self.centroids.digest} if self.centroids else {})

    @cached_property
    def _user_digests(self) -> dict[str, str]:
        """A digest for each of `user_code`, which includes the files that its arguments name."""
        return {
            key: digest(code_digest(code, arguments), files_digest(arguments))
            for key, (code, arguments) in self.user_code.items()
        }

    @cached_property
    def mixture(self) -> Mixture | None:
        """Of `data.sources`, by the names that their shards hold as `source`."""
        data, names = self.config.data, [source.name for source in self.sources]
        mixture = Mixture.of(dict(zip(names, data.sources, strict=True)), data.temperature)
        if len(set(names)) < len(names) and (mixture or any(source.repeat for source in data.sources)):
            raise ConfigError("data.sources: to be mixed, each source needs a name of its own.")
        return mixture

    @cached_property
    def augments(self) -> dict[str, Augment]:
        """Of `data.sources`, by the same names."""
        found: dict[str, Augment] = {}
        for source, augment in zip(self.sources, self.config.data.augments, strict=True):
            if found.setdefault(source.name, augment) != augment:
                raise ConfigError("data.sources: to have an augment of its own, each source needs a name of its own.")
        return found

    @cached_property
    def training_reader(self) -> Reader:
        frontend = self.frontend and self.frontend.for_training()
        return replace(
            self.bare_reader, frontend=frontend, wanted=NeededLabels(text=True), cache=None, centroids=self.centroids
        )

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.sources, self.bare_reader.wanted, ignore=self.config.output.dir)

    def describe_frontend(self) -> dict[str, Any] | None:
        return self.frontend.describe() if self.frontend else None

    def describe_own_loader(self) -> dict[str, Any]:
        if hasattr(self.in_hand, "train_dataloader"):
            return describe_instance(self.in_hand, self.config.data)
        return describe_module(self.config.data)

    def own_loader(self, ranks: Ranks, trainer: Any) -> Any:
        """For a config without sources. The user's data module may ask `trainer` for the rank and the world size."""
        if self.in_hand is None:
            return training_loader(self.config.data, ranks, first_on_node=trainer.local_rank == 0, trainer=trainer)
        if hasattr(self.in_hand, "train_dataloader"):
            return loader_of_instance(self.in_hand, self.config.data, ranks, trainer)
        return self.in_hand

    def workers(self, ranks_on_node: int) -> int:
        """For one rank. With one core to itself, it reads in its own process."""
        if self.config.data.num_workers != "auto":
            return self.config.data.num_workers
        cores = allowed_cores(ranks_on_node)
        return cores if cores > 1 else 0
