"""The ranks of a job, and the few collectives that we need. One process alone needs no process group."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch.distributed as dist

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.cluster.failure import GLOO_ADVICE, Failure, first_line
from featstats_pl.cluster.lifeline import Lifeline

T = TypeVar("T")

PATIENCE = timedelta(days=20)  # the default group gives up after 30 minutes
_joined: list["Ranks"] = []


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls. Each waits for as long as the others live, and raises if one has failed."""

    rank: int = 0
    size: int = 1
    lifeline: Lifeline | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def _exchange(self, value: Any, answer: Callable[[list[Any]], Any]) -> tuple[Any, list[Any]]:
        return self.lifeline.exchange(value, answer) if self.lifeline else (answer([value]), [value])

    def barrier(self) -> None:
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """On rank 0. The others get an empty list."""
        return self._exchange(value, lambda _: None)[1]

    def all_gather(self, value: T) -> list[T]:
        values: list[T] = self._exchange(value, list)[0]
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's."""
        first: T = self._exchange(value if self.is_first else None, lambda values: values[0])[0]
        return first

    def on_this_node(self) -> int:
        return self.all_gather(socket.gethostname()).count(socket.gethostname())

    def require_same(self, values: dict[str, Any]) -> None:
        """Ranks that disagree about the work would count some of it twice and some not at all."""
        first, *others = self.all_gather(values)
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in first if first[name] != theirs[name]):
                raise FeatstatsError(
                    f"Rank {rank} and rank 0 see different {name}. "
                    "Every rank needs the same config, working directory and files."
                )


@lru_cache(maxsize=1)
def _side_group(world: Any) -> Any:
    try:
        return dist.new_group(backend="gloo", timeout=PATIENCE)
    except RuntimeError as error:
        raise FeatstatsError(f"The ranks cannot connect: {first_line(error)}. {GLOO_ADVICE}") from None


def place_in_group() -> tuple[int, int] | None:
    """(rank, ranks) in torch's process group. None without one."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def rank_and_ranks() -> tuple[int, int]:
    return place_in_group() or (0, 1)


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """Every rank must enter this. All leave it together, or all raise: a failure inside it reaches the others."""
    if _joined or rank_and_ranks()[1] == 1:
        yield _joined[0] if _joined else Ranks()
        return
    lifeline = Lifeline(_side_group(dist.group.WORLD))
    _joined.append(Ranks(lifeline.rank, lifeline.size, lifeline))
    try:
        yield _joined[0]
        lifeline.exchange(None, lambda _: None, last=True)
    except BaseException as error:
        first = lifeline.announce(own := Failure.of(error))
        if first != own and isinstance(error, RuntimeError):  # a collective broke, and the other rank knows why
            raise first.as_error() from error
        raise
    finally:
        _joined.clear()
