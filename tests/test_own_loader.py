"""The user's own data module, and a loader in hand."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset as wds
from running import cli, fit, stats, write_config
from samples import assert_caiman, assert_moments, write
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, WeightedRandomSampler
from user_code import Clips, Energies, collate, decode

from featstats_pl import FeatstatsError, compute_stats

BATCH = {"values": "audio", "lengths": "lens", "layout": "BT"}
FEATURES = [torch.randn(5 + n % 17, 6, generator=torch.Generator().manual_seed(n)) + n % 5 for n in range(203)]


def own_config(**init_args):
    write_config(data={"class_path": "user_code.Speech", "init_args": init_args, "batch": BATCH})


@pytest.mark.parametrize(
    ("kind", "ranks", "workers"),
    [
        ("map", 1, 2),
        ("distributed", 2, 0),
        ("replacement", 3, 1),
        ("several", 2, 0),
        ("stream", 3, 2),
        ("webdataset", 2, 2),
        ("webloader", 2, 2),
        ("webloader", 1, 0),
    ],
)
def test_each_utterance_counts_once(clips, shards, kind, ranks, workers):
    own_config(kind=kind, workers=workers, noise=0.1)
    said = fit("data.stats_args.noise=0", ranks=ranks).ok().said
    assert_caiman(stats(), clips)
    assert "16000 Hz is assumed" in said and "cannot resume" in said and "noise (by stats_args)" in said
    assert Path("prepared").read_text() == "\n"


@pytest.mark.parametrize(
    ("arguments", "ranks", "words"),
    [
        ({"noise": 0.1}, 2, "stats_args"),
        ({"kind": "stream", "noise": 0.1}, 2, "other values each time"),
        ({"kind": "stream", "by_rank": False}, 2, "Several ranks read the same data"),
        ({"kind": "stream", "by_worker": False, "workers": 2}, 1, "workers read the same data"),
        ({"kind": "webloader", "by_rank": False}, 2, "split_by_node"),
        ({"kind": "resampled"}, 1, "resampled=True"),
        ({"kind": "presplit"}, 2, "differs from rank to rank"),
        ({"nois": 0}, 1, "nois"),
    ],
)
def test_a_loader_that_would_count_wrongly_is_refused(clips, shards, arguments, ranks, words):
    own_config(**arguments)
    fit(ranks=ranks).failed(2, words)


@pytest.mark.parametrize(
    ("sampler", "drop_last", "max_cuts", "ranks"),
    [
        ("SimpleCutSampler", True, 4, 1),
        ("SimpleCutSampler", False, 5, 2),  # the last step has one cut for two ranks
        ("DynamicBucketingSampler", True, 4, 2),
        ("BucketingSampler", True, 4, 3),
        ("wrapped", True, 4, 2),
    ],
)
def test_a_lhotse_sampler_gives_each_cut_once(clips, sampler, drop_last, max_cuts, ranks):
    arguments = {"sampler": sampler, "drop_last": drop_last, "max_cuts": max_cuts}
    batch = {"values": "inputs", "lengths": "supervisions.num_samples", "layout": "BT"}
    write_config(data={"class_path": "user_code.Cuts", "init_args": arguments, "batch": batch})
    fit(ranks=ranks).ok()
    assert_caiman(stats(), clips)


def test_random_values_can_be_meant(clips):
    own_config(noise=0.1)
    fit("data.allow_random=true").ok()
    assert stats()["utterances"] == 11


def test_the_data_module_comes_from_a_lightning_cli_config_and_can_be_checked(clips):
    write("train.yaml", "seed_everything: 1\ndata:\n  class_path: user_code.Speech\n  init_args: {noise: 1e-1}\n")
    write_config(from_lightning_cli="train.yaml", data={"stats_args": {"noise": 0}, "batch": BATCH})
    fit("--dry-run").ok()
    fit().ok()
    assert_caiman(stats(), clips)
    cli("check", "out", "--config", "stats.yaml").ok()
    cli("check", "out", "--config", "stats.yaml", "data.batch.sample_rate=8000").failed(
        1, "sample_rate", "fresh sample"
    )
    fit("data.batch.values=wav").failed(2, "its keys are audio, lens")


def padded(items):
    return pad_sequence(items, True, 1e9), torch.tensor([len(item) for item in items])


def check(result, features=FEATURES, tolerance=1e-9):
    found = {"utterances": result.utterances, "frames": result.frames, "mean": result.mean, "var": result.var}
    assert_moments(found, [one.numpy() for one in features], tolerance)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (lambda values, lengths: (values, lengths), {}),
        (lambda values, lengths: ("ids", lengths, values.mT), {"layout": "BDT", "values": 2}),
        (lambda values, lengths: (values, lengths / values.shape[1]), {}),
        (lambda values, lengths: {"x": values, "mask": values[..., 0] < 1e8}, {"values": "x", "lengths": "mask"}),
        (
            lambda values, lengths: ([one[:n].numpy() for one, n in zip(values, lengths, strict=True)],),
            {"lengths": None},
        ),
    ],
)
def test_batches_of_any_shape(shape, options):
    loader = DataLoader(FEATURES, 8, shuffle=True, drop_last=True, collate_fn=lambda items: shape(*padded(items)))
    check(compute_stats(loader, **{"layout": "BTD", **options}))


def test_a_data_set_without_a_length_keeps_its_last_batch():
    class ByName:
        def __getitem__(self, name):
            return FEATURES[int(name)]

    loader = DataLoader(ByName(), 8, sampler=list(map(str, range(203))), collate_fn=padded, drop_last=True)
    check(compute_stats(loader, layout="BTD"))


def test_a_wrong_layout_is_refused():
    loader = DataLoader(FEATURES, 8, collate_fn=padded)
    with pytest.raises(FeatstatsError, match="layout"):
        compute_stats(loader, layout="BDT")
    with pytest.raises(FeatstatsError, match=r"^layout .* is BT"):
        compute_stats(loader, layout="BT", frontend="caiman")


class Buckets:
    """Draws from the first 150 items, and drops some at random."""

    def __iter__(self):
        indices = random.sample(range(150), 150)
        return (indices[first : first + 16] for first in range(0, 144, 16))


@pytest.mark.parametrize(
    "sampling",
    [
        {"sampler": SubsetRandomSampler(range(150)), "batch_size": 7},
        {"sampler": WeightedRandomSampler([1 + n % 9 for n in range(150)] + [0] * 53, 60), "batch_size": 7},
        {"batch_sampler": Buckets()},
    ],
)
def test_what_a_sampler_never_draws_stays_out(sampling):
    check(compute_stats(DataLoader(FEATURES, collate_fn=padded, **sampling), layout="BTD"), FEATURES[:150])


class OwnBatches:
    def __init__(self):
        self.sampler = torch.utils.data.DistributedSampler(FEATURES, 1, 0)
        self.generator = random.Random(0)

    def __iter__(self):
        return ([index] for index in self.sampler if self.generator.random() < 0.9)


def test_the_function_leaves_a_sampler_where_it_was():
    batches = OwnBatches()
    check(compute_stats(DataLoader(FEATURES, batch_sampler=batches, collate_fn=padded), layout="BTD"))
    assert list(batches) == list(OwnBatches())


class Shuffled(IterableDataset):
    def __init__(self, noise=0.0, endless=False):
        self.noise, self.endless = noise, endless

    def __iter__(self):
        items = (item + self.noise * torch.randn(6) for item in random.sample(FEATURES, len(FEATURES)))
        return itertools.cycle(items) if self.endless else items


def test_shuffling_is_not_randomness_but_noise_behind_it_is():
    check(compute_stats(DataLoader(Shuffled(), 8, collate_fn=padded, drop_last=True), layout="BTD"))
    with pytest.raises(FeatstatsError, match="allow_random"):
        compute_stats(DataLoader(Shuffled(noise=0.1), 8, collate_fn=padded), layout="BTD")
    with pytest.raises(FeatstatsError, match="keeps repeating"):
        compute_stats(DataLoader(Shuffled(endless=True), 8, collate_fn=padded), layout="BTD")


def test_occasional_augmentation_is_caught(clips):
    with pytest.raises(FeatstatsError, match="allow_random"):
        compute_stats(DataLoader(Clips(0.1, chance=0.2), 4, collate_fn=collate), **BATCH, frontend="caiman")


def test_the_function_leaves_the_random_state_and_its_result_can_be_saved(clips):
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]
    result = compute_stats(DataLoader(Clips(), 4, shuffle=True, collate_fn=collate), **BATCH, frontend="caiman")
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all()
    result.save("out")
    assert_caiman(stats(), clips)


class OwnGenerator(torch.utils.data.Dataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return len(FEATURES)

    def __getitem__(self, index):
        return FEATURES[index] + torch.randn(6, generator=self.generator)


class OwnGeneratorStream(OwnGenerator, IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(len(self)))


@pytest.mark.parametrize("dataset", [OwnGenerator, OwnGeneratorStream])
def test_a_generator_that_each_worker_gets_afresh_is_still_random(dataset):
    with pytest.raises(FeatstatsError, match="allow_random"):
        compute_stats(DataLoader(dataset(), 5, collate_fn=padded, num_workers=1), layout="BTD")


def test_shards_shuffled_before_they_are_split_still_count_once(shards):
    stages = wds.SimpleShardList("shard-{0..2}.tar"), wds.shuffle(10), wds.split_by_worker, wds.tarfile_to_samples()
    loader = DataLoader(wds.DataPipeline(*stages, wds.map(decode)), 4, collate_fn=collate, num_workers=2)
    compute_stats(loader, **BATCH, frontend="caiman").save("out")
    assert_caiman(stats(), shards)


@pytest.mark.parametrize("sample_rate", [None, 8000])
def test_a_module_in_hand_is_the_front_end(clips, sample_rate):
    module = Energies(gain=3.0).train()
    result = compute_stats(
        DataLoader(Clips(), 4, collate_fn=collate), **BATCH, frontend=module, sample_rate=sample_rate
    )
    check(result, [module(samples) for samples in Clips()], 1e-6)
    assert module.training and result.frontend["init_args"] == {"gain": 3.0}
    assert result.frontend["sample_rate"] == (sample_rate or 16000)


def test_the_function_makes_a_trial_and_says_so():
    result = compute_stats(DataLoader(FEATURES, 8, collate_fn=padded), layout="BTD", max_utterances=20)
    assert result.utterances == 20 and result.sample["of"] == 203
    assert not compute_stats(DataLoader(Shuffled(), 8, collate_fn=padded), layout="BTD", max_utterances=203).sample


@pytest.mark.parametrize("kind", ["distributed", "stream", "several"])
def test_a_trial_takes_its_utterances_from_all_ranks_together(clips, kind):
    own_config(kind=kind)
    fit("stats.max_utterances=5", ranks=2).ok()
    assert stats()["utterances"] == 5 and stats()["sample"]["of"] == (None if kind == "stream" else 11)


@pytest.mark.parametrize(
    ("dataset", "arguments", "words"),
    [
        (FEATURES, {"layout": "TB"}, "^layout: "),
        (FEATURES, {"layout": "BT"}, "need a frontend"),
        (FEATURES, {"lengths": 2}, "^lengths .* set it to None"),
        (FEATURES, {"max_utterances": 0}, "^max_utterances: "),
        (FEATURES, {"allow_random": "perhaps"}, "^allow_random: "),
        (Shuffled(noise=0.1), {}, r"allow_random=True \(in a config, data\.allow_random: true\)"),
        (Shuffled(endless=True), {}, "allow_repeats=True"),
    ],
)
def test_the_functions_messages_name_its_own_arguments(dataset, arguments, words):
    with pytest.raises(FeatstatsError, match=words):
        compute_stats(DataLoader(dataset, 8, collate_fn=padded), **{"layout": "BTD", **arguments})
