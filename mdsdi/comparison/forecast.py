"""What to expect of the next site, from those that were held out."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, stdtrit

from mdsdi.comparison.leads import effective_count
from mdsdi.evaluation.folds import Folds

COVERAGE = 0.9


class Forecast(NamedTuple):
    """In percent. The next site lies from `low` to `high` with probability COVERAGE, if it is drawn as these were."""

    score: float
    low: float
    high: float


def forecast(folds: Folds, by_site: np.ndarray) -> Forecast:
    """Student's prediction interval, on the logit scale so that it stays within 0 and 100."""
    average = folds.average(by_site)
    count = effective_count(folds.weights)
    if round(count) < 2:
        return Forecast(average, 0.0, 100.0)
    # Half an image of each outcome keeps a perfect site finite.
    shares = (by_site / 100 * folds.sizes + 0.5) / (folds.sizes + 1)
    logits = logit(shares)
    centre = np.average(logits, weights=folds.weights)
    between_sites = np.average(np.square(logits - centre), weights=folds.weights) * count / (count - 1)
    of_images = np.average(1 / ((folds.sizes + 1) * shares * (1 - shares)), weights=folds.weights)
    reach = stdtrit(count - 1, (1 + COVERAGE) / 2) * math.sqrt(max(between_sites, of_images) * (1 + 1 / count))
    size = np.average(folds.sizes, weights=folds.weights)
    low, high = 100 * np.clip((expit([centre - reach, centre + reach]) * (size + 1) - 0.5) / size, 0, 1)
    return Forecast(average, min(float(low), average), max(float(high), average))
