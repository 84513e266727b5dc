"""Tiny problems for methods, with no files or harness."""

import pytest
import torch
from torch import nn

from mdsdi.methods import lookup
from mdsdi.methods.base import Batch, Task
from mdsdi.models.backbone import Backbone
from mdsdi.settings import parse
from mdsdi.spec import method_names

ALL_METHODS = list(method_names.BUILT_IN)
# One of each structure: a plain loss, a meta step on two backbones, an adversary, a cleared optimizer, a lookahead,
# a prediction that reads its batch, running statistics, and a frozen copy of the backbone.
DIFFERENT_METHODS = ["erm", "mdsdi", "cdann", "irm", "mldg", "arm", "fishr", "miro"]
# Values that bring a later method's every phase into four steps, with no penalty too heavy for a toy.
BRIEF = {
    "fishr": {"warmup": 2},
    "iga": {"lambda": 0.1},
    "ib_erm": {"ib_warmup": 2, "ib_lambda": 0.1},
    "ib_irm": {"warmup": 3, "lambda": 2.0, "ib_warmup": 2, "ib_lambda": 0.1},
    "eqrm": {"warmup": 2, "late_lr": 0.008},
    "rdm": {"warmup": 2, "late_lr": 0.008, "resnet_batch_size": 3},
    "trm": {"warmup": 2},
    "adrmx": {"steps": 1, "width": 8, "depth": 3},
    "erm_plus_plus": {"linear_steps": 1, "average_from": 2, "resnet_weights": None},
}


def mostly_slow(names, quick=()):
    """As parameters, of which `make test` takes DIFFERENT_METHODS and `quick`, and `make test-full` all."""
    kept = {*DIFFERENT_METHODS, *quick}
    return [name if name in kept else pytest.param(name, marks=pytest.mark.slow) for name in names]


def build(name, task, **settings):
    cls, settings_class = lookup.method_class(name)
    return cls(task, parse(settings_class, settings | method_names.preset(name), name)).double()


def linear_task(sources=3, inputs=6, width=5, classes=3, lr=0.01, weight_decay=0.0):
    """Each backbone is a linear layer and tanh."""

    def make_backbone(_channels):
        return Backbone(nn.Sequential(nn.Linear(inputs, width), nn.Tanh()), width)

    return Task(classes, sources, inputs, lr, weight_decay, make_backbone)


def linear_method(name, sources=3, decay=0.0, **settings):
    torch.manual_seed(0)
    return build(name, linear_task(sources, weight_decay=decay), **settings)


def random_batch(seed=0, sources=3, rows=4, shape=(6,), classes=3):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(sources * rows, *shape, generator=generator, dtype=torch.float64)
    return Batch(images, torch.randint(classes, (sources * rows,), generator=generator), sources)


def weights(module):
    return {name: weight.detach().clone() for name, weight in module.named_parameters()}


def trained(names):
    """All but MIRO's copy of the initial backbone."""
    return {name for name in names if not name.startswith("frozen_backbone")}


def moved(module, before):
    return {name for name, weight in module.named_parameters() if not torch.equal(weight, before[name])}


def assert_same_weights(first, second, tolerance=1e-10):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)
