"""What the reference file does not cover, against plain transcriptions and cases worked by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from mdsdi.methods.base import Batch, Task
from mdsdi.methods.shared import draws
from mdsdi.models.backbone import Backbone
from mdsdi.models.convnet import convnet
from tests.toys import assert_same_weights, build, linear_method, moved, random_batch, weights


def adam_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_mtl_follows_its_paper():
    method = linear_method("mtl", ema=0.7)
    plain = copy.deepcopy(method)
    optimizer, stored = torch.optim.Adam(plain.parameters(), lr=0.01), [0, 0, 0]
    for step in range(3):
        batch, loss = random_batch(step), 0
        method.update(batch, step)
        for domain, (images, labels) in enumerate(zip(batch.images.chunk(3), batch.labels.chunk(3), strict=True)):
            features = plain.backbone(images)
            embedding = 0.7 * features.mean(0) + 0.3 * stored[domain]
            stored[domain] = embedding.detach()
            loss = loss + cross_entropy(plain.classifier(torch.cat([features, embedding.repeat(4, 1)], 1)), labels)
        adam_step(optimizer, loss)
    assert_same_weights(method, plain)
    expected = plain.classifier(torch.cat([z := plain.backbone(batch.images), z.mean(0).repeat(12, 1)], 1))
    torch.testing.assert_close(method.eval()(batch.images), expected)


@pytest.mark.parametrize("as_released", [False, True])
def test_mtl_predicts_one_batch_twice_alike_unless_as_released(as_released):
    method, images = linear_method("mtl", as_released=as_released).eval(), random_batch().images
    assert torch.equal(method(images), method(images)) != as_released


def arm(**settings):
    torch.manual_seed(0)
    return build("arm", Task(3, 3, 2, 0.01, 0.0, lambda channels: Backbone(*convnet(channels, 8))), **settings)


def test_arm_joins_each_domains_mean_context_to_its_images():
    method, batch = arm(), random_batch(shape=(2, 6, 6))
    contexts = [part.mean(0, keepdim=True).expand(4, -1, -1, -1) for part in method.context(batch.images).chunk(3)]
    logits = method.classifier(method.backbone(torch.cat([batch.images, torch.cat(contexts)], 1)))
    torch.testing.assert_close(method.loss(batch, 0), cross_entropy(logits, batch.labels))


def test_arm_as_released_never_trains_its_context():
    method = arm(as_released=True)
    before = weights(method)
    method.update(random_batch(shape=(2, 6, 6)), 0)
    assert moved(method, before) == {name for name in before if not name.startswith("context")}


@pytest.mark.parametrize("name", ["dann", "cdann"])
def test_gradient_penalty_several_discriminator_steps_and_own_rates(name):
    settings = {
        "lambda": 0.6,
        "steps": 2,
        "grad_penalty": 3.0,
        "weight_decay": 0.1,
        "discriminator_lr": 0.03,
        "width": 4,
    }
    method = linear_method(name, **settings)
    plain = copy.deepcopy(method)
    critic = [*plain.discriminator.parameters(), *([plain.class_embedding.weight] if name == "cdann" else [])]
    critic_adam = torch.optim.Adam(critic, lr=0.03, betas=(0.5, 0.9), weight_decay=0.1)
    main_adam = torch.optim.Adam([*plain.backbone.parameters(), *plain.classifier.parameters()], 0.01, (0.5, 0.9))
    for step, critics_turn in enumerate([True, False, True, True, False, True]):
        batch = random_batch(step)
        method.update(batch, step)
        features = plain.backbone(batch.images)
        inputs = features + plain.class_embedding(batch.labels) if name == "cdann" else features
        rows = cross_entropy(plain.discriminator(inputs), torch.arange(3).repeat_interleave(4), reduction="none")
        loss = (rows / (3 * batch.labels.bincount()[batch.labels])).sum() if name == "cdann" else rows.mean()
        loss = loss + 3 * (torch.autograd.grad(rows.sum(), inputs, create_graph=True)[0] ** 2).sum(1).mean()
        if critics_turn:
            adam_step(critic_adam, loss)
        else:
            adam_step(main_adam, cross_entropy(plain.classifier(features), batch.labels) - 0.6 * loss)
    assert_same_weights(method, plain)


def test_mldg_puts_weight_decay_into_the_sign_step(monkeypatch):
    monkeypatch.setattr(draws, "permutation", torch.arange)
    method, batch = linear_method("mldg", sources=2, decay=0.5), random_batch(sources=2)
    plain = copy.deepcopy(method)
    images, labels = batch.images.chunk(2), batch.labels.chunk(2)
    total = [torch.zeros_like(weight) for weight in plain.parameters()]
    for i, j in ((0, 1), (1, 0)):
        inner = copy.deepcopy(plain)
        adam_step(
            torch.optim.Adam(inner.parameters(), 0.01, weight_decay=0.5), cross_entropy(inner(images[i]), labels[i])
        )
        cross_entropy(inner(images[j]), labels[j]).backward()
        total = [sum_ + weight.grad / 2 for sum_, weight in zip(total, inner.parameters(), strict=True)]
    for weight, gradient in zip(plain.parameters(), total, strict=True):
        weight.grad = gradient
    torch.optim.Adam(plain.parameters(), 0.01, weight_decay=0.5).step()
    method.update(batch, 0)
    assert_same_weights(method, plain)


def test_coral_by_hand():
    # One feature: means 1 and 4, variances 2 and 8. The distance is 3² + 6².
    method = build("coral", Task(2, 2, 1, 0.01, 0.0, lambda _: Backbone(nn.Sequential(nn.Identity()), 1)))
    batch = Batch(torch.tensor([[0.0], [2.0], [2.0], [6.0]]).double(), torch.tensor([0, 1, 0, 1]), 2)
    assert method.loss(batch, 0)["penalty"].item() == pytest.approx(45)


def test_groupdro_survives_a_loss_that_would_overflow_its_weights():
    method = linear_method("groupdro", eta=1e4)
    assert method.update(random_batch(), 0)["largest_q"].item() == pytest.approx(1)


def test_two_backbone_erm_has_mdsdis_predictor():
    def predictor_size(method):
        return sum(w.numel() for name, w in method.named_parameters() if not name.startswith(("D_I", "D_S")))

    assert predictor_size(linear_method("erm_two_backbones")) == predictor_size(linear_method("mdsdi"))
