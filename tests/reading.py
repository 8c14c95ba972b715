"""The product's reading, in this process: for tests of many small inputs."""

import numpy as np

from featstats_pl.audio.decode import open_audio
from featstats_pl.audio.stream import Audio
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.blob import Blob
from featstats_pl.sources.locate import locate
from featstats_pl.sources.plan import make_plan
from featstats_pl.sources.shard import NeededLabels


def samples_of(audio):
    """float32 [samples], or [samples, channels]."""
    blocks = [block / np.float32(32768) if block.dtype == np.int16 else block for block in audio.blocks()]
    samples = np.concatenate(blocks) if blocks else np.empty((0, 1), np.float32)
    return samples[:, 0] if samples.shape[1] == 1 else samples


def decoded(data):
    return samples_of(open_audio(Blob(data)))


def plan_of(path, *, stored=False, field=None, wanted=None, ignore=None, **options):
    wanted = wanted or NeededLabels(text=True, field=field)
    return make_plan(locate([SourceConfig(path=path, **options)], stored=stored), wanted, ignore=ignore), wanted


def read_source(path, **options):
    """(item, its samples or frames), in the manifest's order."""
    plan, wanted = plan_of(path, **options)
    found = []
    for shard in plan.shards:
        read = []
        for item in shard.items(wanted):
            signal = item.open()
            read.append((item, samples_of(signal) if isinstance(signal, Audio) else np.concatenate([*signal] or [[]])))
        order = shard.order(len(read))
        found += [((shard.container, order[item.position]), item, values) for item, values in read]
    return [one[1:] for one in sorted(found, key=lambda one: one[0])]


def assert_reads(path, expected, **options):
    """Returns the items."""
    found = read_source(path, **options)
    assert len(found) == len(expected)
    for (_, values), wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(values, wanted)
    return [item for item, _ in found]
