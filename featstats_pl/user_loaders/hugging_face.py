"""A copy of a Hugging Face streaming data set that gives each example once.

Such a data set is a tree of stages. They are not public, so the tests run the real library on every stack.
"""

from typing import Any

from featstats_pl.base.errors import ConfigError
from featstats_pl.user_loaders.foreign import changed
from featstats_pl.user_loaders.remedies import FOR_THE_PASS


def _stage_once(stage: Any, *, positions_matter: bool) -> Any:
    """`positions_matter` below `take` and `skip`, where another order would choose other examples."""
    from datasets.iterable_dataset import VerticallyConcatenatedMultiSourcesExamplesIterable as OneAfterAnother

    kind = type(stage).__name__
    repeats = kind == "RepeatExamplesIterable" and stage.num_times not in (0, 1)
    # interleave_datasets either stops with its shortest data set, or repeats the shorter ones.
    interleaves = getattr(stage, "stopping_strategy", None) in ("first_exhausted", "all_exhausted")
    if positions_matter and (repeats or interleaves):
        raise ConfigError(
            f"Your streaming data set has take or skip after {'repeat' if repeats else 'interleave_datasets'}, so it "
            f"may repeat some examples and lose others. Leave either out {FOR_THE_PASS}."
        )
    positions_matter |= kind in ("TakeExamplesIterable", "SkipExamplesIterable")
    stage = changed(stage)
    if hasattr(stage, "ex_iterable"):
        stage.ex_iterable = _stage_once(stage.ex_iterable, positions_matter=positions_matter)
    if hasattr(stage, "ex_iterables"):
        stage.ex_iterables = [_stage_once(one, positions_matter=positions_matter) for one in stage.ex_iterables]
    if hasattr(stage, "drop_last_batch"):
        stage.drop_last_batch = False
    if interleaves:
        chances = getattr(stage, "probabilities", None)
        drawn = [one for n, one in enumerate(stage.ex_iterables) if chances is None or chances[n] > 0]
        return OneAfterAnother(drawn)
    return stage.ex_iterable if repeats else stage


def stream_once(dataset: Any) -> Any:
    """From its start, even if it has loaded a state to resume from."""
    stages = _stage_once(dataset._ex_iterable, positions_matter=False)
    return changed(dataset, _ex_iterable=stages, _starting_state_dict=None)
