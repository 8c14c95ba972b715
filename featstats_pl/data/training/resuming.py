"""Making Lightning's counters and the loader's position agree when a run resumes.

Lightning counts an epoch that `max_steps` or `max_time` cut short as done, and its count of batches means nothing on
another number of ranks. If the two disagreed, an epoch would lose its last batches or its validation. So the
checkpoint's counters are corrected in memory, before Lightning reads them.
"""

import logging
from typing import Any

from featstats_pl.data.training.loader import BatchLoader, position_in

log = logging.getLogger(__name__)

_BATCHES = "epoch_loop.batch_progress"


def _as_trained(state: dict[str, Any], batches: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """(the state without a batch that was given out but not trained on, whether Lightning's epoch is over)."""
    *earlier, last = state["legs"]
    untrained = min(last["done"], batches["current"]["ready"] - batches["current"]["processed"])
    over = not untrained and (batches["is_last_batch"] or last["done"] == last["steps"])  # also by limit_train_batches
    return {**state, "legs": [*earlier, {**last, "done": last["steps"] if over else last["done"] - untrained}]}, over


def _set_batches(batches: dict[str, Any], done: int, over: bool, trainer: Any) -> None:
    total = batches["total"]
    # After a checkpoint from on_train_batch_end, Lightning 2.5 and later complete that batch themselves.
    completes = hasattr(trainer.fit_loop.epoch_loop, "restarted_on_train_batch_end")
    pending = int(completes and total["completed"] == total["processed"] - 1)
    total.update(ready=total["processed"], started=total["processed"], completed=total["processed"] - pending)
    batches["current"].update(ready=done, started=done, processed=done, completed=done - pending)
    batches["is_last_batch"] = over


def _set_closed_epochs(epochs: dict[str, Any], closed: int) -> None:
    change = closed - epochs["current"]["processed"]
    for counts in (epochs["total"], epochs["current"]):
        counts["processed"] = counts["completed"] = counts["processed"] + change


def warn_if_inside_epoch(loop: dict[str, Any]) -> None:
    """For a checkpoint without a position, as from a run with another data module."""
    batches = loop[_BATCHES]
    if batches["current"]["processed"] and not batches["is_last_batch"]:
        log.warning("The checkpoint does not say which utterances of its last epoch were seen, so some may be missed.")


def warn_if_epoch_was_cut(loop: dict[str, Any], state: dict[str, Any]) -> None:
    """For a loader that was wrapped or combined, where Lightning's counters cannot be corrected."""
    position = position_in(state)
    if position.begun and position.steps_left and loop["epoch_progress"]["current"]["processed"] > position.epoch:
        log.warning(
            "Lightning counts epoch %d as done, so its last %d batches are missed. Resuming there needs a Trainer "
            "whose loader is the data module's own, not wrapped or combined.",
            *(position.epoch, position.steps_left),
        )


def resume(loop: dict[str, Any], state: dict[str, Any], loader: BatchLoader, trainer: Any) -> None:
    """Puts the loader where the checkpoint's fit `loop` had come to, and corrects `loop` to match."""
    batches, epochs = loop[_BATCHES], loop["epoch_progress"]
    closed = epochs["current"]["processed"]
    loop["state_dict"].pop("combined_loader", None)  # the same state, without these corrections
    begun = position_in(state).begun
    state, over = _as_trained(state, batches) if begun else (state, False)
    loader.load_state_dict(state)
    position, limit = loader.position, trainer.limit_train_batches
    if (over or not begun) and closed > position.epoch:
        loader.set_epoch(closed)
        position, over = loader.position, False
    _set_closed_epochs(epochs, position.epoch)
    whole_epochs = limit >= len(loader) if isinstance(limit, int) else limit == 1
    if whole_epochs or not position.begun:
        _set_batches(batches, len(loader) - position.steps_left, over, trainer)
    else:
        _set_batches(batches, batches["current"]["processed"], over, trainer)
