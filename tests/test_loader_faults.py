"""What the user's loader or data module does on the way to the model is counted as training sees it, or refused."""

import itertools
import random

import lightning
import pytest
import torch
from test_own_loader import BATCH, FEATURES, check, padded
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset
from user_code import Clips, collate

from featstats_pl import FeatstatsError, compute_stats
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.schema import DataConfig
from featstats_pl.user_loaders.module import loader_of_instance


def of_features(loader, **options):
    return compute_stats(loader, layout="BTD", **options)


def of_module(module, trainer=None, **stats_args):
    module.setup("fit")
    return of_features(loader_of_instance(module, DataConfig(stats_args=stats_args), Ranks(), trainer))


class Plain(lightning.LightningDataModule):
    def __init__(self, gain=2.0):
        super().__init__()
        self.gain = gain
        self.items = FEATURES

    def train_dataloader(self):
        return DataLoader(self.items, 8, collate_fn=padded)


class Hooked(Plain):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * self.gain, batch[1]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + (torch.randn(6) if self.trainer.training else 1), batch[1]


def test_transfer_hooks_run_as_in_validation():
    trainer = lightning.Trainer(logger=False, accelerator="cpu")
    trainer.training = True
    check(of_module(Hooked(), trainer, gain=4.0), [one * 4 + 1 for one in FEATURES])
    assert trainer.training
    with pytest.raises(FeatstatsError, match="on_after_batch_transfer raised AttributeError"):
        of_module(Hooked())


class UsedInInit(Plain):
    def __init__(self, gain=2.0):
        super().__init__(gain)
        self.scale = lambda one: one * gain

    def setup(self, stage):
        self.items = [self.scale(one) for one in FEATURES]


class SetUpOnce(Plain):
    def setup(self, stage):
        if self.items is FEATURES:
            self.items = [one * self.gain for one in FEATURES]


@pytest.mark.parametrize("module", [UsedInInit, SetUpOnce])
def test_stats_args_that_would_change_nothing_are_refused(module):
    with pytest.raises(FeatstatsError, match=r"gain would change nothing.*data\.class_path"):
        of_module(module(), gain=1.0)
    check(of_module(module(1.0), gain=1.0))


def test_an_iterator_is_started_again_or_refused():
    class Generating(Plain):
        def train_dataloader(self):
            yield from super().train_dataloader()

    check(of_module(Generating()))
    with pytest.raises(FeatstatsError, match="only once"):
        of_features(padded([one]) for one in FEATURES)
    check(of_features((padded([one]) for one in FEATURES), allow_random=True))


def test_padding_that_is_said_not_to_be_there_is_refused():
    silent_ends = [torch.cat([one, torch.zeros(3, 6)]) for one in FEATURES]
    check(of_features(DataLoader(silent_ends, 1), lengths=None), silent_ends)
    seldom_padded = [one[:20] for one in FEATURES if len(one) >= 20] + FEATURES[:1]
    for items in (FEATURES, seldom_padded):
        with pytest.raises(FeatstatsError, match=r"look like padding.*lengths"):
            of_features(DataLoader(items, 8, collate_fn=lambda rows: pad_sequence(rows, True)), lengths=None)


def test_a_collate_function_may_filter_or_split_items_but_not_depend_on_the_batch():
    def of(change):
        return of_features(DataLoader(FEATURES, 8, collate_fn=lambda items: padded(change(items))))

    def without_short(items):
        return [one for one in items if len(one) > 6]

    def halves(items):
        return [half for one in items for half in one.chunk(2)]

    for change in (without_short, halves):
        check(of(change), change(FEATURES))
    for change in (lambda items: items[:6], lambda items: [*items, items[0]]):
        with pytest.raises(FeatstatsError, match="depend on the batching"):
            of(change)


class ShortEpochs:
    def __iter__(self):
        yield random.randrange(150)


class Growing:
    """Each epoch has one item more."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(self.epoch + 1))


def test_a_sampler_is_followed_to_its_last_item_or_refused():
    check(of_features(DataLoader(FEATURES, sampler=ShortEpochs(), collate_fn=padded)), FEATURES[:150])
    with pytest.raises(FeatstatsError, match="still drew new items"):
        of_features(DataLoader(FEATURES, sampler=Growing(), collate_fn=padded))


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * values, lengths) for values, lengths in super().__iter__())


class Endless(DataLoader):
    def __iter__(self):
        return itertools.cycle(super().__iter__())


def test_a_loaders_own_iter_runs_or_is_refused():
    loader = Doubling(FEATURES, 8, shuffle=True, drop_last=True, collate_fn=padded)
    check(of_features(loader), [2 * one for one in FEATURES])
    with pytest.raises(FeatstatsError, match="adds or drops batches"):
        of_features(Endless(FEATURES, 8, collate_fn=padded))


def test_the_front_ends_rate_is_not_assumed_against_the_loaders_word(clips):
    dataset = Clips()
    dataset.sample_rate = 8000
    declaring = DataLoader(Subset(dataset, range(4)), 4, collate_fn=collate)
    in_batch = DataLoader(Clips(), 4, collate_fn=lambda items: {**collate(items), "sr": torch.tensor([8000])})
    for loader in (declaring, in_batch):
        with pytest.raises(FeatstatsError, match=r"8000, but the front end's is 16000.*sample_rate"):
            compute_stats(loader, **BATCH, frontend="caiman")
    assert compute_stats(declaring, **BATCH, frontend="caiman", sample_rate=16000).utterances == 4


def test_lhotses_samplers_of_samplers_give_every_cut():
    from lhotse import CutSet, dataset
    from lhotse.testing.dummies import dummy_cut

    class ByCut:
        def __getitem__(self, cuts):
            return padded([FEATURES[int(cut.id[-4:])] for cut in cuts])

    def of(sampler):
        return of_features(DataLoader(ByCut(), sampler=sampler, batch_size=None))

    cuts = [CutSet.from_cuts(list(map(dummy_cut, numbers))) for numbers in (range(3), range(3, 11))]
    parts = [dataset.SimpleCutSampler(one, max_cuts=2) for one in cuts]
    check(of(dataset.ZipSampler(*parts)), FEATURES[:11])
    check(of(dataset.RoundRobinSampler(*parts, stop_early=True)), FEATURES[:11])
    with pytest.raises(FeatstatsError, match="only some of its cuts"):
        of(dataset.WeightedSimpleCutSampler(cuts[1], [1] * 8, 4, max_cuts=2))
