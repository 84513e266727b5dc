"""Welch's interval for measured minus published, and what it allows one to say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from mdsdi.linear.stats import critical_t
from mdsdi.reporting.published import Published

PAPER_SEEDS = 3
# The paper prints one decimal.
ROUNDING = 0.05
WITHIN = "within the errors"
ABOVE = "above"
BELOW = "below"
INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Judgement:
    """`interval` is the 95% one of measured minus published. There is none where neither side has a spread."""

    verdict: str
    interval: tuple[float, float] | None = None

    @property
    def interval_text(self) -> str:
        return f"{self.interval[0]:+z.1f} to {self.interval[1]:+z.1f}" if self.interval else "n/a"


def judge(values: Sequence[float], published: Published, span: float = math.inf) -> Judgement:
    """`values` has one accuracy a seed. `span` is how far the paper's best and worst method lie apart in this column.

    An interval that holds zero is a match only if it is too narrow to hold both of those.
    """
    margin = _margin(values, published.spread)
    if margin is None:
        return Judgement(INCONCLUSIVE)
    difference = fmean(values) - published.accuracy
    interval = difference - margin, difference + margin
    if abs(difference) > margin:
        return Judgement(ABOVE if difference > 0 else BELOW, interval)
    return Judgement(WITHIN if 2 * margin < span else INCONCLUSIVE, interval)


def _margin(values: Sequence[float], printed_error: float | None) -> float | None:
    seeds = len(values)
    own = stdev(values) if seeds > 1 else 0.0
    if printed_error is None:
        return _borrowing_margin(own, seeds, freedom=seeds - 1) if seeds > 1 else None
    theirs = _deviation(printed_error)
    if seeds < PAPER_SEEDS:
        return _borrowing_margin(max(own, theirs), seeds, freedom=PAPER_SEEDS - 1)
    own_variance = own**2 / seeds
    their_variance = theirs**2 / PAPER_SEEDS
    variance = own_variance + their_variance
    freedom = variance**2 / (own_variance**2 / (seeds - 1) + their_variance**2 / (PAPER_SEEDS - 1))
    return critical_t(freedom) * math.sqrt(variance) + ROUNDING


def lead_margin(leads: Sequence[float], first_error: float | None, second_error: float | None) -> float | None:
    """Of the mean of one lead a seed. With fewer seeds than the paper, its printed errors are the least spread."""
    seeds = len(leads)
    own = stdev(leads) if seeds > 1 else 0.0
    if seeds < PAPER_SEEDS and first_error is not None and second_error is not None:
        theirs = math.hypot(_deviation(first_error), _deviation(second_error))
        return critical_t(PAPER_SEEDS - 1) * max(own, theirs) / math.sqrt(seeds)
    return critical_t(seeds - 1) * own / math.sqrt(seeds) if own else None


def _deviation(printed_error: float) -> float:
    """The printed ± is the population deviation over √n, and a printed 0.0 may be as much as 0.05."""
    return max(printed_error, ROUNDING) * PAPER_SEEDS / math.sqrt(PAPER_SEEDS - 1)


def _borrowing_margin(deviation: float, seeds: int, freedom: int) -> float:
    """Where one side's spread is unknown, and the other's stands for both."""
    return critical_t(freedom) * deviation * math.sqrt(1 / seeds + 1 / PAPER_SEEDS) + ROUNDING
