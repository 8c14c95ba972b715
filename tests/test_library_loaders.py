"""Loaders of Hugging Face, SpeechBrain and Lightning, samples of a loader, and a data module that is already built."""

import json
from types import SimpleNamespace

import datasets
import lightning
import pytest
from datasets.distributed import split_dataset_by_node
from lightning.pytorch.utilities import CombinedLoader
from omegaconf import OmegaConf
from speechbrain.dataio import sampler as samplers
from speechbrain.dataio.dataloader import make_dataloader
from test_own_loader import FEATURES, Shuffled, check, padded
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, IterableDataset
from user_code import Energies

from featstats_pl import FeatstatsError, compute_stats
from featstats_pl.cluster.ranks import Ranks
from featstats_pl.config.schema import Config, DataConfig
from featstats_pl.user_loaders.module import describe_instance, loader_of_instance
from featstats_pl.user_loaders.shard import loader_shard

ELEVEN = FEATURES[:11]
CONFIG = Config.model_validate({"data": {"batch": {"layout": "BTD"}}})


def stream(numbers=range(11), shards=1):
    return datasets.Dataset.from_dict({"x": [FEATURES[n].tolist() for n in numbers]}).to_iterable_dataset(shards)


def mixed(**options):
    return datasets.interleave_datasets([stream(range(8)), stream(range(8, 11))], **options)


def resumed():
    data = stream().batch(4)
    next(iter(data))
    data.load_state_dict(data.state_dict())
    return data


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def of_stream(loader):
    return compute_stats(loader, layout="BTD", values="x", lengths=None)


@pytest.mark.parametrize(
    "make",
    [
        lambda: stream().batch(4, drop_last_batch=True),
        lambda: stream().with_format("torch").batch(4, drop_last_batch=True),
        lambda: stream().map(lambda batch: batch, batched=True, batch_size=4, drop_last_batch=True).batch(2),
        lambda: DataLoader(stream(shards=2).shuffle(1).batch(4, drop_last_batch=True), None, num_workers=2),
        lambda: ChainDataset([Wrapper(stream().batch(4, drop_last_batch=True))]),
        lambda: mixed().batch(4),
        lambda: mixed(probabilities=[0.2, 0.8], seed=1, stopping_strategy="all_exhausted").batch(4),
        lambda: stream().repeat(None).batch(4),
        lambda: stream(range(20)).take(11).batch(4, drop_last_batch=True),
        resumed,
    ],
)
def test_a_streaming_data_set_gives_each_example_once(make):
    check(of_stream(make()), ELEVEN, 1e-6)


def test_a_streaming_data_set_is_left_as_it_was():
    data = stream().batch(4, drop_last_batch=True)
    of_stream(data)
    assert len(list(data)) == 2


def test_a_streaming_data_set_stays_split_by_node():
    parts = [split_dataset_by_node(mixed().batch(2, drop_last_batch=True), rank, 2) for rank in range(2)]
    check(of_stream(parts), ELEVEN, 1e-6)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: stream().repeat(None).take(8).batch(4), "take or skip after repeat"),
        (lambda: mixed().skip(2).batch(4), "take or skip after interleave_datasets"),
        (lambda: stream().iter(4, drop_last_batch=True), "drop_last_batch"),
        (lambda: {}, "empty"),
        (lambda: {"train": stream(), "size": 3}, r"loader\['size'\] is a int"),
    ],
)
def test_what_cannot_be_corrected_is_refused(make, words):
    with pytest.raises(FeatstatsError, match=words):
        of_stream(make())


def test_a_data_set_that_is_padded_for_the_ranks_is_refused():
    from transformers.trainer_pt_utils import IterableDatasetShard

    with pytest.raises(FeatstatsError, match="IterableDatasetShard"):
        compute_stats(DataLoader(IterableDatasetShard(Shuffled(), 8), 8, collate_fn=padded), layout="BTD")


@pytest.mark.parametrize("steps", [2, 50])
def test_speechbrains_nominal_epoch_gives_way_to_the_real_one(steps):
    loader = make_dataloader(ELEVEN, looped_nominal_epoch=steps, batch_size=4, shuffle=True, collate_fn=padded)
    check(compute_stats(loader, layout="BTD"), ELEVEN)
    assert loader.total_steps == 0


def test_speechbrains_samplers_give_all_that_they_can_draw():
    rare = samplers.ReproducibleWeightedRandomSampler([1] * 202 + [1e-9], 20, replacement=True)
    lengths = [len(one) for one in FEATURES]
    parts = [samplers.ReproducibleRandomSampler(part) for part in (FEATURES[:1], FEATURES[1:])]
    for sampling in (
        {"sampler": samplers.DistributedSamplerWrapper(rare, num_replicas=2, rank=0)},
        {"batch_sampler": samplers.ConcatDatasetBatchSampler(parts, [1, 1])},
        {
            "batch_sampler": samplers.DynamicBatchSampler(
                FEATURES, 100, num_buckets=3, lengths_list=lengths, shuffle=False, drop_last=True
            )
        },
    ):
        check(compute_stats(make_dataloader(ConcatDataset([FEATURES]), collate_fn=padded, **sampling), layout="BTD"))


def two_loaders():
    return [DataLoader(part, 8, drop_last=True, collate_fn=padded) for part in (FEATURES[:50], FEATURES[50:])]


@pytest.mark.parametrize(
    "combine",
    [
        list,
        lambda loaders: {"clean": loaders[0], "other": [loaders[1]]},
        lambda loaders: CombinedLoader(loaders, "min_size"),
        lambda loaders: CombinedLoader(dict(enumerate(loaders)), "max_size_cycle"),
        lambda _: [padded([one]) for one in FEATURES],  # batches, not loaders
    ],
)
def test_several_loaders_each_count_once(combine):
    check(compute_stats(combine(two_loaders()), layout="BTD"))


def sample_of(loader, most):
    shard = loader_shard(loader, CONFIG, Ranks(), None, most)
    names = [item.id for item in shard.items(None)]
    shard.check_read(len(names))
    return names, shard.drawn_from, shard.cut_short


def test_a_sample_says_what_it_was_drawn_from():
    names, drawn_from, cut_short = sample_of(two_loaders(), 20)
    assert (len(set(names)), drawn_from, cut_short) == (20, 203, True)
    assert sum(name.endswith("(loader[0])") for name in names) == 20 * 50 // 203
    assert sample_of(two_loaders(), 203)[1:] == (203, False)
    for most, expected in [(5, (5, None, True)), (203, (203, None, False)), (None, (203, None, False))]:
        names, *rest = sample_of(DataLoader(Shuffled(), 8, collate_fn=padded), most)
        assert (len(names), *rest) == expected


class Scaled(lightning.LightningDataModule):
    def __init__(self, gain=1.0, options=None, step=None, hf_token="hush", batch_size=4):
        super().__init__()
        self.save_hyperparameters("options", "batch_size")
        self.gain, self._step, self.hf_token, self.sets = gain, step, hf_token, {}

    def setup(self, stage):
        factor = self.gain * self.hparams.options["gain"] * self._step.gain
        self.sets["train"] = [one * factor for one in ELEVEN]

    def train_dataloader(self):
        return DataLoader(self.sets["train"], self.hparams.batch_size, collate_fn=padded)


def set_up(options):
    module = Scaled(2.0, options, Energies(4.0))
    module.setup("fit")
    return module


@pytest.mark.parametrize("mapping", [dict, OmegaConf.create])
def test_a_built_data_module_takes_stats_args_and_stays_as_it_was(mapping):
    module, trainer = set_up(mapping({"gain": 8.0, "other": 1})), SimpleNamespace()
    before = describe_instance(module, DataConfig())
    data = DataConfig(stats_args={"gain": 1.0, "options": {"gain": 1.0}, "step": {"gain": 1.0}})
    check(compute_stats(loader_of_instance(module, data, Ranks(), trainer), layout="BTD"), ELEVEN)
    for loader in (module.train_dataloader(), loader_of_instance(module, DataConfig(), Ranks(), trainer)):
        check(compute_stats(loader, layout="BTD"), [one * 64 for one in ELEVEN])
    assert module.trainer is None and describe_instance(module, DataConfig()) == before
    assert json.loads(json.dumps(before))["init_args"] == {
        "gain": 2.0,
        "options": {"gain": 8.0, "other": 1},
        "step": {"class_path": "user_code.Energies", "init_args": {"gain": 4.0}},
    }


@pytest.mark.parametrize("arguments", [{"gian": 1}, {"options": {"gian": 1}}, {"step": {"gian": 1}}])
def test_an_argument_that_a_built_data_module_lacks_is_named(arguments):
    with pytest.raises(FeatstatsError, match=r"data.stats_args.*'gian'.*Did you mean 'gain'"):
        loader_of_instance(set_up({"gain": 1}), DataConfig(stats_args=arguments), Ranks(), None)
