"""Spreads over seeds, and paired tests between methods."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdsdi.spec.config import Spread

ALPHA = 0.05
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


def paired_test(first: Sequence[float], second: Sequence[float]) -> PairedTest:
    from scipy.special import stdtr

    differences = np.subtract(first, second)
    pairs = len(differences)
    mean = float(differences.mean())
    if np.ptp(differences) < 1e-9:
        return PairedTest(pairs, mean, mean, mean, 1.0, 1.0, testable=False)
    error = float(differences.std(ddof=1)) / math.sqrt(pairs)
    margin = critical_t(pairs - 1) * error
    p = float(2 * stdtr(pairs - 1, -abs(mean) / error))
    return PairedTest(pairs, mean, mean - margin, mean + margin, p, p)


def tests_against(reference: str, scores: Mapping[str, Sequence[float]]) -> dict[str, PairedTest]:
    """`reference` against every other method, as one family for Holm's correction."""
    tests = {name: paired_test(scores[reference], values) for name, values in scores.items() if name != reference}
    floor = 0.0
    for rank, name in enumerate(sorted(tests, key=lambda name: tests[name].p)):
        floor = max(floor, min(1.0, (len(tests) - rank) * tests[name].p))
        tests[name] = replace(tests[name], holm_p=floor)
    return tests
