import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

from examples import theorem1
from mdsdi.methods.shared import draws
from tests.toys import assert_same_weights, linear_method, moved, random_batch, weights

# Each ablation: its backbones, whether it has L_D, and the backbones that the meta step adapts.
ABLATIONS = {
    "di": ("Q", False, None),
    "di_meta": ("Q", False, "Q"),
    "ds": ("R", False, None),
    "ds_meta": ("R", False, "R"),
    "dsdi_no_ld": ("QR", False, "R"),
    "dsdi_no_meta": ("QR", True, None),
    "dsdi_meta": ("QR", True, "QR"),
    "dsdi_meta_di": ("QR", True, "Q"),
    "mdsdi": ("QR", True, "R"),
}


def parts(names):
    return {name.removeprefix("backbones.").split(".")[0] for name in names}


@pytest.mark.parametrize("rule", ["released", "paper"])
@pytest.mark.parametrize("name", ABLATIONS)
def test_which_parts_exist_and_which_the_meta_step_moves(name, rule):
    backbones, has_ld, adapted = ABLATIONS[name]
    method, batch = linear_method(name, meta_rule=rule), random_batch()
    assert parts(weights(method)) == {"F", *backbones, *({"Q": "D_I", "R": "D_S"}[branch] for branch in backbones)}
    assert method.F.in_features == 5 * len(backbones)
    joint_only = copy.deepcopy(method)
    joint_only.descend(joint_only.loss(batch, 0)["loss"], "main")
    logs = method.update(batch, 0)
    assert ("L_D" in logs) == has_ld
    assert parts(moved(method, weights(joint_only))) == ({"F", *adapted} if adapted else set())


@pytest.mark.parametrize("sources", [2, 5])
@pytest.mark.parametrize("name", [name for name, (_, _, adapted) in ABLATIONS.items() if adapted])
def test_the_cheap_meta_step_equals_the_one_with_model_copies(name, sources):
    method = linear_method(name, sources)
    plain = copy.deepcopy(method)

    def adapted(model):
        return [w for part in (model.F, *(model.backbones[b] for b in ABLATIONS[name][2])) for w in part.parameters()]

    joint, meta = torch.optim.Adam(plain.parameters(), 0.01), torch.optim.Adam(adapted(plain), 0.01)
    for step in range(3):
        batch = random_batch(step, sources)
        method.update(batch, step)
        plain.loss(batch, step)["loss"].backward()
        joint.step()
        joint.zero_grad()
        inners = [copy.deepcopy(plain) for _ in range(sources)]
        for j, inner in enumerate(inners):
            rest = batch.domains != j
            cross_entropy(inner(batch.images[rest]), batch.labels[rest]).backward()
            torch.optim.Adam(adapted(inner), 0.01).step()
            cross_entropy(inner(batch.images[~rest]), batch.labels[~rest]).backward()
        for weight, *copies in zip(adapted(plain), *map(adapted, inners), strict=True):
            weight.grad = sum(inner.grad for inner in copies) / sources
        meta.step()
        meta.zero_grad()
    assert_same_weights(method, plain)


def test_the_paper_rule_against_finite_differences():
    method, batch = linear_method("mdsdi", meta_rule="paper"), random_batch()
    rest = batch.domains != 1

    def objective(index, position, nudge):
        """Eq. 6 for source 1, by plain SGD on a copy."""
        model = copy.deepcopy(method)
        w = [*model.F.parameters(), *model.backbones["R"].parameters()]
        w[index].data.view(-1)[position] += nudge
        cross_entropy(model(batch.images[rest]), batch.labels[rest]).backward()
        torch.optim.SGD(w, lr=0.01).step()
        return cross_entropy(model(batch.images[~rest]), batch.labels[~rest]).item()

    adapted = [*method.F.parameters(), *method.backbones["R"].parameters()]
    gradients = torch.autograd.grad(method.meta_test_loss(method.meta_domains(batch), 1), adapted)
    for index, gradient in enumerate(gradients):
        expected = [(objective(index, i, 1e-5) - objective(index, i, -1e-5)) / 2e-5 for i in range(gradient.numel())]
        assert gradient.flatten().tolist() == pytest.approx(expected, abs=1e-8)


def test_the_paper_rule_steps_once_for_each_source():
    method = linear_method("mdsdi", meta_rule="paper")
    method.update(random_batch(), 0)
    assert {state["step"].item() for state in method.optimizers["meta"].state.values()} == {3}


@pytest.mark.parametrize(("kind", "related", "unrelated"), [("released", 1, 1), ("covariance", 4 / 3, 0)])
def test_disentanglement_by_hand(kind, related, unrelated):
    a, b = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1]]).double()[:, :, None]
    method = linear_method("mdsdi", disentangle=kind)
    assert [method.L_D(a, a + 7).item(), method.L_D(a, b).item()] == pytest.approx([related, unrelated])


def test_covariance_is_the_frobenius_norm_with_a_finite_gradient_at_zero():
    method = linear_method("mdsdi", disentangle="covariance")
    a, b = random_batch(0).images, random_batch(1).images
    torch.testing.assert_close(method.L_D(a, b), torch.cat([a, b], 1).T.cov()[:6, 6:].norm())
    method.L_D(a.requires_grad_(), torch.ones_like(b)).backward()
    assert a.grad.abs().max() == 0


def test_the_correlation_is_pearsons_and_shrinking_cannot_lower_it():
    method = linear_method("mdsdi", disentangle="correlation")
    a, b = random_batch(0).images, random_batch(1).images
    expected = torch.cat([a, b], 1).T.corrcoef()[:6, 6:].square().mean().item()
    assert [method.L_D(scale * a, b).item() for scale in (1, 1e-4)] == pytest.approx([expected] * 2, rel=1e-3)
    method.L_D(a.requires_grad_(), torch.ones_like(b)).backward()
    assert a.grad.abs().max() == 0


@pytest.mark.parametrize(
    ("spreads", "lacking"), [((1, 1), 0), ((9, 5), 0), ((0.5, 0.5), 0.5), ((9, 0.2), 0.4), ((0, 0), 1)]
)
def test_the_floor_is_half_of_z_ss_mean_spread_for_each_feature(spreads, lacking):
    a, b = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1]]).double()[:, :, None]
    z_i, z_s = a * a.new_tensor(spreads) + 7, b * b.new_tensor([1, 3]) - 7
    method = linear_method("mdsdi", disentangle="correlation_floor")
    assert method.L_D(z_i, z_s).item() == pytest.approx(lacking)
    assert method.L_D(z_s, z_s[:, :1]).item() == pytest.approx(1, rel=1e-3)  # the correlation counts as well


def test_the_floor_widens_z_i_and_leaves_z_s_alone():
    z_i, z_s = (0.1 * random_batch(0).images).requires_grad_(), random_batch(1).images.requires_grad_()
    floored, plain = (linear_method("mdsdi", disentangle=kind) for kind in ("correlation_floor", "correlation"))
    on_z_i, on_z_s = torch.autograd.grad(floored.L_D(z_i, z_s) - plain.L_D(z_i, z_s), [z_i, z_s])
    assert ((z_i - 0.01 * on_z_i).std(0) > z_i.std(0)).all()
    assert on_z_s.abs().max() < 1e-12


@pytest.mark.parametrize("constant", [(0,), (1,), (0, 1)])
def test_the_floor_has_a_finite_gradient_where_features_do_not_vary(constant):
    Z = [random_batch(seed).images.float().mul(seed not in constant).requires_grad_() for seed in (0, 1)]
    loss = linear_method("mdsdi", disentangle="correlation_floor").L_D(*Z)
    assert all(value.isfinite().all() for value in (loss, *torch.autograd.grad(loss, Z)))


def test_the_critic_learns_q_fools_it_and_r_is_untouched(monkeypatch):
    monkeypatch.setattr(draws, "permutation", lambda count: torch.arange(count).roll(1))
    method = linear_method("mdsdi", disentangle="adversarial")
    z_i, z_s = (random_batch(seed, shape=(5,)).images.requires_grad_() for seed in (0, 1))
    true, false = (method.critic(torch.cat([z_i, other], 1)).sigmoid() for other in (z_s, z_s.roll(1, 0)))
    plain = -(true.log().mean() + (1 - false).log().mean()) / 2
    inputs = [z_i, method.critic[0].weight, z_s]
    expected = torch.autograd.grad(plain, inputs)
    found = torch.autograd.grad(method.L_D(z_i, z_s), inputs, allow_unused=True)
    torch.testing.assert_close(found[:2], (-expected[0], expected[1]))
    assert found[2] is None
    assert [layer.out_features for layer in method.critic[::3]] == [256, 256, 1]


def test_theorem_1_example():
    everything = theorem1.information(lambda world: world.x1, theorem1.label)
    specific = theorem1.information(lambda world: world.x1, theorem1.label, given=lambda world: world.x2)
    invariant = theorem1.best_invariant_information()
    assert invariant == pytest.approx(1 - 0.8112781244591328)  # one bit less the entropy of a 3:1 coin
    assert everything == pytest.approx(invariant + specific)
    assert specific > 0.4
