"""Noises and rooms' responses, drawn at random from any kind of source."""

from contextlib import closing
from typing import Any

import numpy as np

from featstats_pl.audio.recording import Recording
from featstats_pl.audio.stream import AudioFacts
from featstats_pl.audio.waveform import waveform_blocks
from featstats_pl.base.arrays import Float32
from featstats_pl.base.errors import BadItem, FeatstatsError
from featstats_pl.base.streams import joined
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.augment import SoundSources
from featstats_pl.config.section import Section, validated
from featstats_pl.config.source import Sources
from featstats_pl.data.reader import Reader
from featstats_pl.data.survey import survey
from featstats_pl.sources.locate import locate
from featstats_pl.sources.plan import make_plan
from featstats_pl.sources.shard import NeededLabels


class _SoundConfig(Section):
    path: Sources


class Sounds:
    def __init__(self, given: SoundSources, key: str, sample_rate: int) -> None:
        self.key = key
        self.sample_rate = sample_rate
        sources = locate(validated(_SoundConfig, {"path": given}).path, stored=False, key=key)
        reader = Reader(None, {}, skip_bad=False, wanted=NeededLabels())
        found = survey(reader, make_plan(sources, reader.wanted).shards, Ranks(), workers=0, start_method=None)
        self._kept = [(shard, np.flatnonzero(mask)) for shard, mask in found.kept.items()]
        self._ends = np.cumsum([len(positions) for _, positions in self._kept])
        if not self._ends.any():
            raise FeatstatsError(f"{key} holds no audio.")

    def whole(self, generator: np.random.Generator) -> Float32:
        """The first channel: the mean of several microphones' responses is that of no room."""
        return self._drawn(None, 0, generator)

    def stretch(self, count: int, generator: np.random.Generator) -> Float32:
        """[count]. A shorter sound is looped."""
        sound = self._drawn(count, "mix", generator)
        return np.resize(np.roll(sound, generator.integers(len(sound) + 1) * (len(sound) != count)), count)

    def _drawn(self, count: int | None, channel: Any, generator: np.random.Generator) -> Float32:
        number = generator.integers(self._ends[-1])
        place = int(np.searchsorted(self._ends, number, "right"))
        shard, positions = self._kept[place]
        name = shard.name
        try:
            items: Any = shard.items(NeededLabels(), [int(positions[number - self._ends[place]])])
            with closing(items):
                item = next(items)
                name = item.place
                audio = item.open()
                needed = count and -(-count * audio.sample_rate // self.sample_rate)
                if needed and audio.length is not None and audio.length > needed:
                    start = int(generator.integers(audio.length - needed + 1))
                    audio = Recording(audio).segment(start, start + needed, None)
                rate = self.sample_rate
                return joined(waveform_blocks(audio, AudioFacts(), sample_rate=rate, channel=channel, resampler="soxr"))
        except BadItem as error:
            raise FeatstatsError(f"{self.key}: {name}: {error}.") from None
