"""The plan of an epoch that format version 2 began. Its position says which utterances were seen only in that plan."""

from featstats_pl.data.training.batching import PackingRules
from featstats_pl.data.training.corpus import Corpus
from featstats_pl.data.training.draws import Mixer
from featstats_pl.data.training.epochs import Epochs


def earlier_epochs(mixer: Mixer) -> Epochs:
    """It shuffled archives and recordings whole, and left the ranks' steps as they fell."""
    whole = Mixer(Corpus(mixer.corpus.survey, in_runs=False), mixer.seed, mixer.times_seen, mixer.augments)
    return Epochs(whole, PackingRules(pool_batches=12, even_steps=False))
