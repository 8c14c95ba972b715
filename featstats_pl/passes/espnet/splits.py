"""ESPnet's two splits, and their utterances as far as the manifests tell."""

from dataclasses import replace
from typing import NamedTuple

from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.reader import Reader
from featstats_pl.io.text import printable
from featstats_pl.passes.espnet.text_shapes import TextShapes
from featstats_pl.sources.locate import Source, locate
from featstats_pl.sources.plan import Plan, make_plan
from featstats_pl.sources.shard import NeededLabels

TRAIN, VALID = "train", "valid"


class Split(NamedTuple):
    key: str  # in the config
    sources: list[Source]
    reader: Reader
    plan: Plan


def _refuse_archives(sources: list[Source]) -> None:
    for source in (source for source in sources if source.kind.shard):
        raise ConfigError(
            f"The format espnet_stage lists utterances for ESPnet to look up in wav.scp or feats.scp, but "
            f"{source.name} is a {source.type} source. Give the data folder that ESPnet trains on."
        )


def splits_of(prepared: PreparedData) -> dict[str, Split]:
    """By folder. Validation is first, so that a fault in it shows early. It is filtered as in training."""
    data, reader = prepared.config.data, prepared.reader
    if len(reader.outputs) > 1:
        raise ConfigError(f"The format espnet_stage holds one output, but there are {', '.join(reader.outputs)}.")
    reader = replace(reader, frontend=reader.frontend and reader.frontend.without_weights())
    sources = locate(data.val_sources, stored=reader.frontend is None, key="data.val_sources")
    _refuse_archives([*prepared.sources, *sources])
    val_reader = replace(reader, wanted=NeededLabels(text_length=data.filters_by_text("val_sources")))
    if not data.val_filters:
        val_reader = replace(val_reader.unfiltered(), by_sources_filters=True)
    plan = make_plan(sources, val_reader.wanted, ignore=prepared.config.output.dir)
    return {
        VALID: Split("data.val_sources", sources, val_reader, plan),
        TRAIN: Split("data.sources", prepared.sources, reader, prepared.plan),
    }


def listed_utterances(split: Split, text: TextShapes | None, output: str) -> dict[str, int]:
    """Each id with its number of tokens (0 without `text`), in the manifests' order. No audio is opened."""
    wanted = replace(split.reader.wanted, text=True)
    plan = make_plan(split.sources, wanted, ignore=output) if text else split.plan
    found: dict[str, tuple[int, int, int]] = {}
    for shard in plan.shards:
        order = shard.order(shard.count or 0).tolist()
        for item in shard.items(wanted if text else split.reader.wanted):
            if split.reader.judged(item, shard)[0]:
                continue
            name = printable(item.id)
            if name.split() != [item.id]:
                raise FeatstatsError(f"{split.key}: ESPnet cannot read the id '{name}' as one word. Rename it.")
            if name in found:
                raise FeatstatsError(f"{split.key}: the id {name} is there twice, which ESPnet refuses. Rename one.")
            if text and item.text is None:
                raise FeatstatsError(
                    f"{split.key}: {name} has no readable transcript, which text_shape needs. "
                    "Add it, or name the utterance in data.exclude."
                )
            found[name] = shard.container, order[item.position], text.length_of(item) if text else 0
    return {name: found[name][2] for name in sorted(found, key=found.__getitem__)}
