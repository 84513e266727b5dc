"""Linear heads, their folds, and the quicker embedding."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from mdsdi.linear.folds import Folds
from mdsdi.linear.probe_search import ProbeSearch
from mdsdi.methods.shared.linear import fit_probe, unit_length
from mdsdi.models.embedding import quickened
from mdsdi.training.encoding import allowed_threads


def problem(sites=4):
    random = np.random.RandomState(0)
    labels, of_image = np.tile(np.arange(3), 20 * sites), np.repeat(np.arange(sites), 60)
    features = random.randn(3, 12)[labels] + random.randn(sites, 12)[of_image] + 2 * random.randn(len(labels), 12)
    return unit_length(features), Folds.by_site(labels, of_image, np.full(len(labels), -1))


def test_the_probe_is_scikit_learns_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    features, folds = problem()
    theirs = LogisticRegression(C=10, tol=1e-8, max_iter=1000).fit(features, folds.labels)
    np.testing.assert_allclose(fit_probe(features, folds.labels, 3, 10).weight, theirs.coef_, atol=0.02)


@pytest.mark.parametrize("sites", [2, 4])
def test_a_head_owes_nothing_to_the_fold_that_it_is_without(sites):
    features, folds = problem(sites)
    spoilt = replace(folds, labels=np.where(folds.sites == 0, 0, folds.labels))
    clean, other = ProbeSearch(features, folds, 3, "accuracy"), ProbeSearch(features, spoilt, 3, "accuracy")
    other.head()
    without = frozenset([0])
    assert np.array_equal(clean.head(without).weight, other.head(without).weight)
    assert np.array_equal(clean.trial_predictions(without), other.trial_predictions(without))
    assert not np.allclose(clean.head().weight, other.head().weight)


def test_a_group_of_the_held_out_site_is_left_out_of_the_sources():
    folds = Folds.by_site(np.zeros(6, int), np.array([0, 0, 1, 1, 2, 2]), np.array([7, -1, 7, -1, 8, 8]))
    assert folds.training_rows([0]).tolist() == [3, 4, 5]


def test_cross_validation_keeps_groups_whole_and_spreads_a_rare_class():
    labels = (np.arange(200) < 20).astype(int)
    folds = Folds.at_random(labels, np.arange(200) // 4)
    assert (folds.sites[::4].repeat(4) == folds.sites).all()
    assert np.bincount(folds.sites[labels == 1]).tolist() == [4] * 5 and folds.sizes.tolist() == [40] * 5


def test_bf16_is_near_the_exact_embedding_and_takes_each_image_alone():
    torch.manual_seed(0)
    exact = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 8)).requires_grad_(False)
    quick, tokens = quickened(copy.deepcopy(exact), "bf16"), torch.randn(4, 5, 16)
    assert 0 < (quick(tokens) - exact(tokens)).abs().max() < 0.02
    beside_a_bright_one = quick(torch.cat([tokens[:1], 100 * tokens[1:]]))[:1]
    torch.testing.assert_close(beside_a_bright_one, quick(tokens)[:1])


def test_embedding_obeys_the_users_threads(monkeypatch):
    from mdsdi.spec.config import parse_without_methods

    monkeypatch.setattr("mdsdi.util.machine.usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert allowed_threads(None) == 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert allowed_threads(parse_without_methods({}).compute.embedding_threads) == 8
    assert allowed_threads(parse_without_methods({"compute": {"threads": 1}}).compute.embedding_threads) == 1
