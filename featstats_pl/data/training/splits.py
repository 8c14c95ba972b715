"""The training set and the evaluation sets of a config, surveyed and checked against what it asks of them."""

import logging

from featstats_pl.base.errors import ConfigError, FeatstatsError, counted, first_few
from featstats_pl.config.augment import Augment
from featstats_pl.config.schema import DataConfig
from featstats_pl.data.prepared import PreparedData
from featstats_pl.data.reader import Reader
from featstats_pl.data.survey import Survey, SurveyNeeds
from featstats_pl.data.task import Task
from featstats_pl.data.training.corpus import Corpus, Surveyor
from featstats_pl.data.training.draws import Mixer
from featstats_pl.data.training.epochs import Epochs
from featstats_pl.stats.guards import check_losses, matched_lines
from featstats_pl.stats.mixture import Mixture

log = logging.getLogger(__name__)


def check_trainable(prepared: PreparedData) -> None:
    data = prepared.config.data
    if data.class_path:
        raise ConfigError(f"This config names your own data module, {data.class_path}. Train with that.")
    if prepared.config.frontend is None:
        if any(augment.changes_waveforms for augment in (data.augment, *data.augments)):
            raise ConfigError("data.augment changes waveforms, but these sources hold stored features.")
        if data.waveforms:
            raise ConfigError("data.waveforms needs audio, but these sources hold stored features.")


def _check_durations(mixer: Mixer, data: DataConfig, key: str, warns: bool) -> None:
    if not data.batch_duration:
        return
    if in_frames := mixer.corpus.sources_in_frames():
        raise ConfigError(
            f"data.batch_duration needs durations, and the features in {first_few(sorted(in_frames))} have none. "
            "Use data.batch_size."
        )
    if warns and (too_long := int((mixer.longest_lengths() > data.batch_duration).sum())):
        log.warning(
            "%s of data.%s can be longer than data.batch_duration (%g s), and then make a batch alone. "
            "data.max_duration leaves such utterances out of training.",
            *(counted(too_long, "utterance"), key, data.batch_duration),
        )


def _check_fields(found: Survey, reader: Reader) -> None:
    """A manifest is asked afresh: its shards keep their keys when only its fields change, so the index may be old."""
    of_archives = (index.fields for shard, index in found.indexes.items() if shard.count is None)
    absent = set(reader.wanted.fields).difference(["source"], *of_archives)
    listed = (item for shard in found.indexes if shard.count is not None for item in reader.items(Task(shard)))
    while absent:
        if (item := next(listed, None)) is None:
            raise ConfigError(f"data.fields: no utterance of data.sources has a field '{min(absent)}'.")
        absent.difference_update(item.fields or ())


def training_epochs(
    surveyor: Surveyor, reader: Reader, mixture: Mixture | None, augments: dict[str, Augment]
) -> Epochs:
    data, warns = surveyor.config.data, surveyor.ranks.is_first
    # A source whose files are partly gone keeps its share, so these must be found before the shares are set.
    by_sizes = mixture is not None and mixture.by != "repeat"
    needs = SurveyNeeds(lengths=True, health=by_sizes and reader.skip_bad)
    corpus = Corpus(surveyor("sources", reader, needs), in_runs=True)
    _check_fields(corpus.survey, reader)
    reader.excluded.check(corpus.survey.exclusion_matches, warns=warns)
    check_losses(corpus.known_losses(), data.max_bad_share)
    if data.temperature is not None and set() < (in_frames := corpus.sources_in_frames()) < set(corpus.sources):
        raise ConfigError(
            f"data.temperature: only some sources have durations, and not {first_few(sorted(in_frames))}."
        )
    times_seen = mixture.times_seen(corpus.sizes()) if mixture else None
    if mixture and not times_seen:
        raise FeatstatsError("No data is left: every utterance was skipped.")
    if mixture and times_seen and warns and (empty := [name for name in mixture.values if name not in times_seen]):
        log.warning("The mixture goes without %s, of which no utterance is left.", first_few(empty))
    mixer = Mixer(corpus, data.seed, times_seen, augments)
    _check_durations(mixer, data, "sources", warns)
    return Epochs(mixer)


def evaluation_epochs(surveyor: Surveyor, reader: Reader, key: str) -> list[Epochs]:
    """For the sources under `data.<key>`: one in all, or with `data.val_separate` one for each."""
    data = surveyor.config.data
    if not (sources := getattr(data, key)):
        return []
    if any(source.weight or source.repeat for source in sources):
        raise ConfigError(f"data.{key}: only data.sources are mixed. Leave weight and repeat out.")
    if any(source.augment for source in sources):
        raise ConfigError(f"data.{key}: only data.sources are augmented. Leave augment out.")
    corpora = [
        Corpus(surveyor(key, reader, SurveyNeeds(lengths=True), only))
        for only in (range(len(sources)) if data.val_separate else [None])
    ]
    mixers = [Mixer(corpus, None, None, {}) for corpus in corpora]
    for mixer in mixers:
        matched_lines(mixer.corpus.survey.exclusion_matches)
        if data.max_bad_share is None:  # one that is given is for training
            check_losses(mixer.corpus.known_losses(), None)
        _check_durations(mixer, data, key, surveyor.ranks.is_first)
    return [Epochs(mixer) for mixer in mixers]
