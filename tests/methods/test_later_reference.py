"""The later methods' updates against what their released code computed, in float64, from the same start and draws.

The code is DomainBed at b93c22a, kakaobrain/miro, and the copy of DomainBed in VinAIResearch/mDSDI at 8ec4908, given
the domain label 0 that its datasets give. A case with `corrected` comes from a copy with that change.
"""

import json
import zlib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from numpy.random import RandomState
from torch import nn

from mdsdi.methods.base import Batch
from mdsdi.methods.shared import draws
from mdsdi.models.backbone import Backbone
from mdsdi.models.convnet import GlobalAverage
from tests.toys import build, linear_task

CASES = json.loads((Path(__file__).parents[1] / "later_updates.json").read_text())
SOURCES, ROWS, INPUTS, WIDTH, CLASSES, STEPS = 3, 6, 6, 12, 3, 6
LR, WEIGHT_DECAY = 0.01, 0.001


def numbers(name, *shape):
    """Uniform in (-1, 1). NumPy promises that RandomState's streams never change."""
    return torch.from_numpy(RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape))


def batch_at(step):
    labels = ((numbers(f"labels {step}", SOURCES * ROWS) + 1) * CLASSES / 2).long()
    shifts = numbers("shifts", SOURCES, INPUTS).repeat_interleave(ROWS, 0)
    return Batch(2 * numbers(f"images {step}", SOURCES * ROWS, INPUTS) + shifts, labels, SOURCES)


def probe():
    return 2 * numbers("probe", 2, INPUTS)


def fix_draws(monkeypatch):
    random = RandomState(0)
    monkeypatch.setattr(draws, "permutation", lambda count: torch.from_numpy(random.permutation(count)))
    monkeypatch.setattr(draws, "uniform", lambda count: torch.from_numpy(random.rand(count)))
    monkeypatch.setattr(draws, "beta", lambda alpha: random.beta(alpha, alpha))


def staged_backbone(_channels):
    """It reads the inputs as a 2 × 3 image. MIRO matches the stem and the third stage."""
    stages = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.Tanh()) for inputs, outputs in pairwise([1, 4, WIDTH, WIDTH])
    ]
    return Backbone(nn.Sequential(*stages, GlobalAverage()), WIDTH)


def shaped_for(case, inputs):
    return inputs.view(-1, 1, 2, 3) if case["method"] == "miro" else inputs


def start(case):
    task = linear_task(SOURCES, INPUTS, WIDTH, CLASSES, LR, case.get("weight_decay", WEIGHT_DECAY))
    if case["method"] == "miro":
        task = replace(task, channels=1, make_backbone=staged_backbone)
    method = build(case["method"], task, **case["settings"])
    for name, tensor in method.state_dict().items():
        if name.endswith(("weight", "bias", "weights", "biases")):
            tensor.copy_(numbers(name.removeprefix("frozen_").removeprefix("mean_"), *tensor.shape) / 2)
    return method


@pytest.mark.parametrize("name", CASES)
def test_later_reference_updates(name, monkeypatch):
    fix_draws(monkeypatch)
    method = start(case := CASES[name])
    expected = torch.tensor(case["probe_logits"], dtype=torch.float64).view(STEPS, -1, CLASSES)
    for step in range(STEPS):
        batch = batch_at(step)
        method.train().update(replace(batch, images=shaped_for(case, batch.images)), step)
        torch.testing.assert_close(method.eval()(shaped_for(case, probe())), expected[step], rtol=0, atol=1e-7)
