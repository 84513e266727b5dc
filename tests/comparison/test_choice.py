"""The choice, its leads and its forecast, on made-up scores."""

import numpy as np
import pytest

from mdsdi.comparison.candidates import Candidate, HeldOutScores
from mdsdi.comparison.leads import COVERAGE, all_leads, forecast, lead
from mdsdi.comparison.selection import choose
from mdsdi.linear.folds import Folds

PROBE, LARGE = Candidate("probe", "small"), Candidate("probe", "large")
ERM, MDSDI = Candidate("erm", "small"), Candidate("mdsdi", "small")


def folds_of(*sizes):
    sites = np.repeat(np.arange(len(sizes)), sizes)
    return Folds.by_site(np.zeros_like(sites), sites, np.full(len(sites), -1))


def standing(scores):
    return HeldOutScores(np.array([scores], float), np.array([scores], float))


class MadeUp:
    """`outer` has each candidate's score at each site. MethodRuns that leave out a second site read `inner`."""

    metric = "accuracy"

    def __init__(self, outer, inner=None):
        self.outer, self.inner, self.asked = outer, inner or outer, []
        self.folds = folds_of(*[100] * len(next(iter(outer.values()))))
        self.heads = [candidate for candidate in outer if candidate.method == "probe"]

    def methods(self, head):
        return [c for c in self.outer if c not in self.heads and (head is None or c.backbone == head.backbone)]

    def score(self, trials):
        self.asked += trials
        assert all(trial.without not in trial.folds for trial in trials)
        tables = [(self.outer if trial.without is None else self.inner)[trial.candidate] for trial in trials]
        return [
            standing([score if site in trial.folds else np.nan for site, score in enumerate(table)])
            for trial, table in zip(trials, tables, strict=True)
        ]


def test_the_forecast_is_not_what_the_choice_was_made_on():
    # The large backbone has the best average, all of it from site 0. Without that site, the others choose the small.
    found = choose(MadeUp({PROBE: [70, 70, 70, 70], LARGE: [100, 65, 65, 65]}))
    assert (found.shipped, found.by_fold) == (LARGE, [PROBE, LARGE, LARGE, LARGE])
    assert found.new_site.by_site.tolist() == [70, 65, 65, 65]


@pytest.mark.parametrize("rival", [LARGE, ERM])
def test_the_choice_for_a_site_reads_no_model_that_trained_on_it(rival):
    # Every outer model of another site trained on this one. Only there does the rival look good.
    outer = {PROBE: [70, 71, 72, 73], rival: [90, 91.1, 92.2, 93]}
    found = choose(MadeUp(outer, {PROBE: [70, 71, 72, 73], rival: [60, 61, 62, 63]}))
    assert found.shipped == rival and found.by_fold == [PROBE] * 4
    assert choose(MadeUp(outer)).by_fold == [rival] * 4


def test_the_simplest_that_is_not_beaten_ships():
    assert choose(MadeUp({PROBE: [90, 80, 70], LARGE: [90.4, 80.4, 70.4]})).shipped == PROBE
    assert choose(MadeUp({PROBE: [90, 80, 70, 60], ERM: [95, 79, 78, 61]})).shipped == PROBE
    better = {PROBE: [50, 51, 52, 53], ERM: [80, 81.5, 82, 83], MDSDI: [85, 80, 86, 83]}
    assert choose(MadeUp(better)).shipped == ERM
    assert choose(MadeUp(better | {MDSDI: [95, 96.6, 97.1, 98]})).shipped == MDSDI


def test_with_three_sites_the_winner_of_each_ships():
    found = choose(MadeUp({ERM: [85.8, 84.3, 87.2], MDSDI: [80, 80, 80]}))
    assert found.shipped == ERM and found.leads[ERM, MDSDI].beyond_noise
    assert choose(MadeUp({ERM: [80, 80, 80], MDSDI: [85.8, 84.3, 87.2]})).shipped == MDSDI


def test_a_method_that_falls_behind_gets_no_more_inner_runs():
    evidence = MadeUp({PROBE: [70] * 4, ERM: [60] * 4})
    choose(evidence)
    assert len([trial for trial in evidence.asked if trial.candidate == ERM and trial.without is not None]) == 4


def test_what_cannot_be_tested_says_so():
    two = lead(folds_of(100, 100), "accuracy", standing([90, 80]), standing([85, 75]))
    same = lead(folds_of(100, 100, 100), "accuracy", standing([90, 80, 70]), standing([85, 75, 65]))
    assert [(found.testable, found.p, found.beyond_noise) for found in (two, same)] == [(False, 1, False)] * 2


def test_one_more_image_right_at_every_site_is_no_lead():
    folds = folds_of(100, 100, 100, 100)
    worse = np.tile(np.arange(100) < 20, 4).astype(int)[None]
    better = np.tile(np.arange(100) < 19, 4).astype(int)[None]
    found = lead(
        folds, "accuracy", HeldOutScores.of(folds, "accuracy", better), HeldOutScores.of(folds, "accuracy", worse)
    )
    assert found.testable and found.difference == pytest.approx(1) and found.p > 0.1


@pytest.mark.parametrize(("sites", "methods"), [(3, 1), (4, 4)])
@pytest.mark.slow
def test_equal_candidates_show_a_lead_at_most_once_in_twenty(sites, methods):
    random, folds, draws = np.random.RandomState(0), folds_of(*[100] * sites), 1000
    candidates = [PROBE, *(Candidate(f"method{number}", "small") for number in range(methods))]
    false = true = 0
    for _ in range(draws):
        scores = random.normal(80, 5, sites) + random.normal(0, 1.5, (len(candidates), sites))
        standings = dict(zip(candidates, map(standing, scores), strict=True))
        leads = all_leads(folds, "accuracy", standings, [(method, PROBE) for method in candidates[1:]])
        false += any(found.beyond_noise for found in leads.values())
        true += lead(folds, "accuracy", standing(scores[1] + 10), standing(scores[0])).p < 0.05
    print(f"{sites} sites, {len(candidates)} candidates: {100 * false / draws:.1f}% false leads")
    assert false / draws <= 0.05 and true / draws > 0.8


@pytest.mark.parametrize("sizes", [(200, 200, 200), (245,) * 4, (10,) * 40, (300, 100, 60, 2)])
@pytest.mark.parametrize("spread", [0.1, 0.8])
def test_the_interval_covers_the_next_site_as_often_as_it_says(sizes, spread):
    random, folds, draws = np.random.RandomState(0), folds_of(*sizes), 1000
    images = np.array([*sizes, sizes[0]])
    covered = 0
    for _ in range(draws):
        scores = 100 * random.binomial(images, 1 / (1 + np.exp(-random.normal(1.8, spread, len(images))))) / images
        found = forecast(folds, scores[:-1])
        covered += found.low <= scores[-1] <= found.high
    print(f"{len(sizes)} sites, spread {spread}: {100 * covered / draws:.1f}% covered")
    # Where the sites hardly differ, the images' own error keeps the interval wider than it need be.
    assert COVERAGE - 0.02 <= covered / draws <= (0.97 if spread > 0.5 else 1)


def test_a_small_site_counts_by_its_images_and_many_sites_share_folds():
    assert forecast(folds_of(100, 100, 100, 2), np.array([90, 90, 90, 0.0])).score == pytest.approx(88.8, abs=0.05)
    assert np.bincount(folds_of(*[10] * 40).fold_of_site).tolist() == [8] * 5
