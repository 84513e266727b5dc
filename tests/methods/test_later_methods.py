"""Where the later methods depart from their released code, against plain transcriptions, and their edge cases."""

import copy
from collections import Counter

import pytest
import torch
from scipy import optimize, stats
from torch import nn
from torch.nn.functional import cross_entropy

from mdsdi.errors import UserError
from mdsdi.methods import adrmx, eqrm, miro, selfreg, trm
from mdsdi.methods.base import Batch
from mdsdi.methods.shared import draws
from mdsdi.models.backbone import Backbone
from mdsdi.models.convnet import convnet
from mdsdi.models.resnet import resnet
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.method_names import LATER_METHODS
from tests.toys import assert_same_weights, linear_method, moved, random_batch, weights


def labelled(labels, sources):
    batch = random_batch(sources=sources, rows=len(labels) // sources)
    return Batch(batch.images, torch.tensor(labels), sources)


def test_fish_visits_the_sources_in_the_drawn_order(monkeypatch):
    monkeypatch.setattr(draws, "permutation", lambda count: torch.tensor([2, 0, 1]))
    method, batch = linear_method("fish", meta_step=0.3), random_batch()
    plain, before = copy.deepcopy(method), weights(method)
    optimizer = torch.optim.Adam(plain.parameters(), 0.01)
    for source in (2, 0, 1):
        optimizer.zero_grad()
        cross_entropy(plain(batch.images.chunk(3)[source]), batch.labels.chunk(3)[source]).backward()
        optimizer.step()
    plain.load_state_dict({name: old + 0.3 * (weights(plain)[name] - old) for name, old in before.items()})
    method.update(batch, 0)
    assert_same_weights(method, plain)


def test_sandmask_refuses_the_threshold_that_masks_everything():
    with pytest.raises(UserError, match="sandmask.tau is 1.0. It should be less than 1"):
        linear_method("sandmask", tau=1.0)


def test_sandmask_keeps_equal_gradients_and_drops_zero_and_opposed_ones():
    gradients = torch.tensor([[2.0, 0.0, 1.0], [2.0, 0.0, -1.0]])
    assert linear_method("sandmask", sources=2).mask(gradients).tolist() == [1, 0, 0]


@pytest.mark.parametrize("as_released", [False, True])
def test_selfreg_trains_its_projector_unless_as_released(as_released):
    method = linear_method("selfreg", as_released=as_released)
    before = weights(method)
    method.update(random_batch(), 0)
    assert moved(method, before) == {name for name in before if not (as_released and name.startswith("projector"))}


def test_selfreg_shuffles_within_each_class():
    torch.manual_seed(0)
    labels = torch.tensor([2, 0, 2, 5, 0, 2])
    shuffles = {tuple(selfreg.classmates(labels).tolist()) for _ in range(200)}
    assert len(shuffles) == 3 * 2 * 2
    assert all(sorted(rows) == list(range(6)) and labels[list(rows)].equal(labels) for rows in shuffles)


def test_cad_counts_a_row_that_is_alone_in_its_class():
    method, batch = linear_method("cad", sources=2, temperature=0.5), labelled([0, 0, 1, 0, 0, 2], 2)
    features, total = method.backbone(batch.images), 0
    for i in range(6):
        affinities = {j: (features[i] @ features[j] / 0.5).exp() for j in range(6) if j != i}
        total -= (sum(value for j, value in affinities.items() if j // 3 != i // 3) / sum(affinities.values())).log()
    torch.testing.assert_close(method.loss(batch, 0)["penalty"], 0.5 / 0.07 * total / 6)


def test_condcad_is_erm_when_no_class_is_in_two_sources():
    method, erm, batch = linear_method("condcad", sources=2), linear_method("erm", sources=2), labelled([0, 0, 1, 2], 2)
    assert method.update(batch, 0)["penalty"] == 0
    erm.update(batch, 0)
    assert_same_weights(method, erm)


@pytest.mark.parametrize("name", ["causirl_coral", "causirl_mmd"])
def test_causirl_skips_a_mixture_of_one_row(name, monkeypatch):
    monkeypatch.setattr(draws, "uniform", lambda count: torch.tensor([0.0, 0.3, 0.0]))
    logs = linear_method(name).update(random_batch(), 0)
    assert (logs["penalty"], logs["loss"]) == (0, logs["risk"])


@pytest.mark.parametrize("level", [0.5, 0.75, 0.99])
def test_eqrm_descends_the_gradient_of_the_true_quantile(level):
    def quantile(risks):
        bandwidth = 1.06 * risks.std(ddof=1) * len(risks) ** -0.2
        return optimize.brentq(lambda q: stats.norm.cdf(q, risks, bandwidth).mean() - level, -10, 10, xtol=1e-15)

    risks = torch.tensor([0.9, 0.2, 1.4, 1.1], dtype=torch.float64, requires_grad=True)
    found, values = eqrm.smoothed_quantile(risks, level, as_released=False), risks.detach().numpy()
    assert found.item() == pytest.approx(quantile(values), abs=1e-12)
    slopes = optimize.approx_fprime(values, quantile, 1e-7)
    assert torch.autograd.grad(found, risks)[0].tolist() == pytest.approx(slopes, abs=1e-6)


@pytest.mark.parametrize("as_released", [False, True])
def test_eqrm_weighs_equal_risks_equally(as_released):
    risks = torch.full((4,), 0.7, dtype=torch.float64, requires_grad=True)
    [slopes] = torch.autograd.grad(eqrm.smoothed_quantile(risks, 0.75, as_released), risks)
    assert slopes.tolist() == pytest.approx([0.25] * 4)


def test_trm_sums_the_neumann_series_until_a_sources_diverges():
    point, curvatures = torch.zeros(2, 1, 1, requires_grad=True), torch.tensor([0.5, 1e30]).view(2, 1, 1)
    products = trm.inverse_hessian_product(curvatures * point, point, torch.ones(2, 1, 1))
    assert products.flatten().tolist() == pytest.approx([sum(0.5**k for k in range(11)), -1e30])


def test_trm_raises_each_weight_by_its_transfer_risk():
    method, batch = linear_method("trm", warmup=0, eta=0.5), random_batch()
    method.loss(batch, 0)
    features, labels = method.backbone(batch.images).chunk(3), batch.labels.chunk(3)
    for q, p in ((0, 1), (0, 2), (2, 1)):
        risk = cross_entropy(features[p] @ method.source_weights[q].T + method.source_biases[q].T, labels[p])
        assert method.log_alpha[q, p].item() == pytest.approx(0.5 * risk.item())


def test_adrmx_remixes_rows_of_one_class_from_two_sources():
    torch.manual_seed(0)
    batch, seen = labelled([0, 1, 1, 0, 0, 2], 2), Counter()
    for _ in range(100):
        first, second, paired = adrmx.remix_pairs(batch, classes=4)
        assert paired.tolist() == [True, False, False, False]
        seen[first[0].item(), second[0].item()] += 1
    assert set(seen) == {(0, 3), (0, 4), (3, 0), (4, 0)}


def test_adrmx_has_no_contrast_or_remix_without_classmates():
    method = linear_method("adrmx", sources=3)
    logs = method.update(labelled([0, 1, 2], 3), 1)
    assert (logs["contrast_loss"], logs["remix_loss"]) == (0, 0)
    assert all(weight.isfinite().all() for weight in method.parameters())


def test_erm_plus_plus_cuts_its_rate_as_torchs_scheduler_does_and_stops_at_the_third_cut():
    method = linear_method("erm_plus_plus", linear_steps=1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.Adam(method.parameters(), 0.01), patience=1)
    method.after_validation(1, 0.0, 0.1)  # of the linear phase, which sets no record
    for step, loss in enumerate([1.0, 1.1, 0.9, 0.89999, 0.95, 0.8, 0.9, 0.9, 0.9, 0.9], start=2):
        assert method.update(random_batch(step), step - 1)["loss"].isfinite()
        method.after_validation(step, 0.0, loss)
        scheduler.step(loss)
        assert [method.optimizers["main"].param_groups[0]["lr"]] == pytest.approx(scheduler.get_last_lr())
    before = weights(method)
    assert method.update(random_batch(), 11) == {} and not moved(method, before)


def test_erm_plus_plus_without_plateaus_keeps_its_rate():
    method = linear_method("erm_plus_plus", linear_steps=0, plateaus=0)
    for step in range(1, 9):
        method.after_validation(step, 0.0, 1.0)
    assert method.optimizers["main"].param_groups[0]["lr"] == 0.01
    assert method.update(random_batch(), 8)["loss"].isfinite()


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (lambda: resnet("resnet18", 3, None), {0: 64, 2: 64, 4: 128, 6: 256, 8: 512}),
        (lambda: convnet(3, 8), {0: 8, 3: 16}),
        (lambda: (nn.Sequential(nn.Flatten()), 12), {0: 12}),
    ],
    ids=["resnet", "convnet", "one stage"],
)
def test_miro_matches_the_stem_and_the_end_of_each_layer(parts, expected):
    assert miro.matched_stages(Backbone(*parts()), 3) == expected


@pytest.mark.parametrize("name", LATER_METHODS)
def test_every_draw_of_the_search_is_a_valid_run(name):
    planner = Planner(parse_config({"erm_plus_plus": {"resnet_weights": None}}), name)
    specs = [planner.spec("pacs", "photo", 0, draw) for draw in range(20)]
    assert len({spec.backbone.lr for spec in specs}) > 1
    for key in planner.settings_class.search.keys() - planner.declared("overrides"):
        assert len({spec.settings[key] for spec in specs}) > 1
