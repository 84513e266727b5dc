"""How long a comparison's planned work takes on the clock."""

from collections.abc import Iterable
from typing import NamedTuple


class Work(NamedTuple):
    """A candidate's seconds: on the whole machine, in each run that scores it, and in the run that would ship it."""

    embedding: float = 0.0
    scoring: tuple[float, ...] = ()
    shipping: float = 0.0


def clock_seconds(works: list[Work], seats: int) -> float:
    """Candidates are scored one after another, and at worst all are then trained for shipping together."""
    scoring = sum(work.embedding + _side_by_side(work.scoring, seats) for work in works)
    return scoring + _side_by_side((work.shipping for work in works), seats)


def _side_by_side(runs: Iterable[float], seats: int) -> float:
    """A run takes the first seat that is free, and is no quicker for the others standing empty."""
    ends = [0.0] * seats
    for seconds in runs:
        ends[ends.index(min(ends))] += seconds
    return max(ends)
