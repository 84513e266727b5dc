"""Spreads over seeds, intervals of an accuracy, and paired tests between methods."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from mdsdi.spec.config import Spread

K = TypeVar("K")
ALPHA = 0.05
COVERAGE = 0.9
SPREAD_NAMES: dict[Spread, str] = {
    "standard_error": "the standard error",
    "sample_sd": "the sample standard deviation",
    "domainbed": "DomainBed's error (the population standard deviation over the root of n)",
}


def spread(values: Sequence[float], kind: Spread) -> float | None:
    """None for a single value."""
    if len(values) < 2:
        return None
    deviation = float(np.std(values, ddof=0 if kind == "domainbed" else 1))
    return deviation if kind == "sample_sd" else deviation / math.sqrt(len(values))


def at_chance(accuracy: float, classes: int, images: int) -> bool:
    """Within three binomial errors, or a tenth, of what guessing gives."""
    chance = 1 / classes
    return abs(accuracy / 100 - chance) <= max(chance / 10, 3 * math.sqrt(chance * (1 - chance) / max(images, 1)))


@dataclass(frozen=True)
class PairedTest:
    """The mean of first - second with its 95% interval, and the two-sided p before and after Holm's correction.

    Differences that are all equal are not `testable`, and have a p of 1.
    """

    pairs: int
    difference: float
    low: float
    high: float
    p: float
    holm_p: float
    testable: bool = True


def critical_t(freedom: float) -> float:
    """The half-width of a two-sided interval at ALPHA, in standard errors."""
    from scipy.special import stdtrit  # scipy.stats takes a second longer to import

    return float(stdtrit(freedom, 1 - ALPHA / 2))


def effective_count(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / np.square(weights).sum())


class Interval(NamedTuple):
    """In percent. It holds the true share with probability COVERAGE."""

    share: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.share:.1f}% ({self.low:.0f} to {self.high:.0f})"


def share_interval(hits: np.ndarray, weights: np.ndarray | None = None, units: np.ndarray | None = None) -> Interval:
    """Clopper and Pearson's, for as many images as these are worth. A group shares a number in `units`."""
    from scipy.special import betaincinv, ndtri, stdtrit

    weights = np.full(len(hits), 1 / len(hits)) if weights is None else weights / weights.sum()
    share = float(np.average(hits, weights=weights))
    unit_of = np.arange(len(hits)) if units is None else np.unique(units, return_inverse=True)[1]
    count = int(unit_of.max()) + 1
    if count < 2:
        return Interval(100 * share, 0.0, 100.0)
    worth = effective_count(np.bincount(unit_of, weights))
    variance = np.square(np.bincount(unit_of, weights * (hits - share))).sum() * count / (count - 1)
    if count < len(hits) and variance > 1e-12:
        worth = min(effective_count(weights), share * (1 - share) / variance)
    tail = (1 - COVERAGE) / 2
    if count < len(hits):
        worth *= float(ndtri(tail) / stdtrit(count - 1, tail)) ** 2  # few groups tell their spread roughly
    right, wrong = share * worth, (1 - share) * worth
    low = betaincinv(right, wrong + 1, tail) if right > 1e-9 else 0
    high = betaincinv(right + 1, wrong, 1 - tail) if wrong > 1e-9 else 1
    return Interval(100 * share, 100 * float(low), 100 * float(high))


def paired_test(differences: np.ndarray, weights: np.ndarray | None = None, least_variance: float = 0) -> PairedTest:
    """Student's test of their mean. scipy's takes neither `weights`, nor a floor under the variance of that mean."""
    from scipy.special import stdtr

    weights = np.ones(len(differences)) if weights is None else weights
    mean = float(np.average(differences, weights=weights))
    count = effective_count(weights)
    untested = PairedTest(len(differences), mean, mean, mean, 1.0, 1.0, testable=False)
    if count <= 1:
        return untested
    variance = np.average(np.square(differences - mean), weights=weights) / (count - 1)
    error = math.sqrt(max(variance, least_variance))
    if error < 1e-9:
        return untested
    margin = critical_t(count - 1) * error
    p = float(2 * stdtr(count - 1, -abs(mean) / error))
    return PairedTest(len(differences), mean, mean - margin, mean + margin, p, p)


def holm(p_values: Mapping[K, float], family_size: int) -> dict[K, float]:
    """Holm's correction. Members of the family that are not among `p_values` count as having a p of 1."""
    corrected = {}
    floor = 0.0
    for rank, name in enumerate(sorted(p_values, key=lambda name: p_values[name])):
        floor = max(floor, min(1.0, (family_size - rank) * p_values[name]))
        corrected[name] = floor
    return corrected


def tests_against(reference: str, scores: Mapping[str, Sequence[float]]) -> dict[str, PairedTest]:
    """`reference` against every other method, as one family for Holm's correction."""
    tests = {
        name: paired_test(np.subtract(scores[reference], values))
        for name, values in scores.items()
        if name != reference
    }
    corrected = holm({name: test.p for name, test in tests.items()}, len(tests))
    return {name: replace(test, holm_p=corrected[name]) for name, test in tests.items()}
