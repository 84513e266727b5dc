"""Whether one candidate leads another by more than noise, when the winner was picked from many."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
from scipy.special import stdtr, stdtrit

from mdsdi.comparison.candidates import Candidate, Showing
from mdsdi.evaluation.folds import Folds
from mdsdi.reporting.statistics import ALPHA, PairedTest

FEWEST_TO_TEST = 3
Pair = tuple[Candidate, Candidate]


@dataclass(frozen=True)
class Lead(PairedTest):
    """The first is `ahead` in that many of the folds, and `behind` in that many."""

    ahead: int = 0
    behind: int = 0

    @property
    def beyond_noise(self) -> bool:
        return self.ahead == self.pairs and self.holm_p < ALPHA


def effective_count(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / np.square(weights).sum())


def lead(folds: Folds, metric: str, first: Showing, second: Showing) -> Lead:
    """A t-test paired over folds. Its error is never less than the images' own, however well the folds agree."""
    by_site = first.by_site - second.by_site
    differences, weights = folds.fold_means(by_site)
    mean = float(np.average(differences, weights=weights))
    ahead = int((differences > 1e-9).sum())
    behind = int((differences < -1e-9).sum())
    untested = Lead(len(differences), mean, mean, mean, 1.0, 1.0, testable=False, ahead=ahead, behind=behind)
    count = effective_count(weights)
    if round(count) < FEWEST_TO_TEST:
        return untested
    between_folds = np.average(np.square(differences - mean), weights=weights) / (count - 1)
    error = math.sqrt(max(between_folds, _variance_of_images(folds, metric, first, second, ~np.isnan(by_site))))
    if error < 1e-9:
        return untested
    reach = float(stdtrit(count - 1, 1 - ALPHA / 2)) * error
    p = 2 * float(stdtr(count - 1, -abs(mean) / error))
    return replace(untested, low=mean - reach, high=mean + reach, p=p, holm_p=p, testable=True)


def _variance_of_images(folds: Folds, metric: str, first: Showing, second: Showing, scored: np.ndarray) -> float:
    """Of the average difference, had other images of the same sites been drawn."""
    if first.hits is None or second.hits is None:
        return 0.0
    variance = 0.0
    for site in np.flatnonzero(scored):
        rows = folds.site_rows[site]
        shares = np.ones(len(rows)) if metric == "accuracy" else 1 / np.bincount(folds.labels[rows])[folds.labels[rows]]
        shares *= folds.weights[site] / folds.weights[scored].sum() / shares.sum()
        variance += float(np.square(100 * shares * (first.hits[rows] - second.hits[rows])).sum())
    return variance


def all_leads(
    folds: Folds, metric: str, showings: Mapping[Candidate, Showing], challenges: Collection[Pair]
) -> dict[Pair, Lead]:
    """Of each candidate over each other. Among equals, any is beyond noise in at most ALPHA of comparisons.

    Half of that risk goes to the `challenges` to the baseline, which decide what ships, and a quarter to all other
    pairs. Each family has Holm's correction. The rest is a margin, for scores are not quite normal.
    """
    leads = {(a, b): lead(folds, metric, showings[a], showings[b]) for a, b in permutations(showings, 2)}
    others = [pair for pair in leads if pair not in challenges]
    for family, share in ((challenges, 1 / 2), (others, 1 / 4)):
        claimed = [pair for pair in family if pair in leads and leads[pair].difference > 0]
        corrected = 0.0
        for rank, pair in enumerate(sorted(claimed, key=lambda pair: leads[pair].p)):
            one_sided = leads[pair].p / 2
            corrected = max(corrected, min(1.0, (len(family) - rank) * one_sided / share))
            leads[pair] = replace(leads[pair], holm_p=corrected)
    for (first, second), found in leads.items():
        if found.difference < 0:
            leads[first, second] = replace(found, holm_p=leads[second, first].holm_p)
    return leads
