"""The product's updates against what the released code computed. MDSDI_REFERENCE names another such file."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from mdsdi.methods.base import Batch
from mdsdi.methods.shared import draws
from tests.toys import build, linear_task

REFERENCE = json.loads(
    Path(os.environ.get("MDSDI_REFERENCE") or Path(__file__).parents[1] / "updates.json").read_text()
)
MDSDI_PARTS = {
    "invariant_backbone": "backbones.Q",
    "specific_backbone": "backbones.R",
    "classifier": "F",
    "discriminator": "D_I",
    "domain_classifier": "D_S",
}


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.fixture(autouse=True)
def fixed_draws(monkeypatch):
    monkeypatch.setattr(draws, "permutation", lambda count: torch.arange(count).roll(-1))
    monkeypatch.setattr(draws, "beta", lambda alpha: 0.3)
    monkeypatch.setattr(draws, "uniform", lambda count: torch.full((count,), 0.25))


@torch.no_grad()
def set_initial_weights(method, name, init):
    for part, values in init.items():
        module = method.get_submodule(MDSDI_PARTS[part] if name == "mdsdi" else part)
        if part == "class_embedding":
            module.weight.copy_(tensor(values))
            continue
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        for layer, given in zip(layers, values, strict=True):
            layer.weight.copy_(tensor(given["weight"]))
            layer.bias.copy_(tensor(given["bias"]))


@pytest.mark.parametrize("name", REFERENCE["methods"])
def test_reference_updates(name):
    entry, images, labels = REFERENCE["methods"][name], tensor(REFERENCE["x"]), torch.tensor(REFERENCE["y"])
    _, sources, _, inputs = images.shape
    width = len(entry["init"]["invariant_backbone" if name == "mdsdi" else "backbone"][0]["bias"])
    classes = len(entry["init"]["classifier"][0]["bias"])
    method = build(name, linear_task(sources, inputs, width, classes, REFERENCE["learning_rate"]), **entry["settings"])
    set_initial_weights(method, name, entry["init"])
    for step, expected in enumerate(entry["probe_logits"]):
        method.train().update(Batch(images[step].flatten(0, 1), labels[step].flatten(), sources), step)
        torch.testing.assert_close(method.eval()(tensor(REFERENCE["probe"])), tensor(expected), rtol=0, atol=1e-7)
