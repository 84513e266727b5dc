"""The later methods' updates against what their released code computed, in float64, from the same start and draws.

The code is DomainBed at b93c22a. A case with `corrected` comes from a copy of it with that change.
"""

import importlib
import json
import zlib
from pathlib import Path

import pytest
import torch
from numpy.random import RandomState

from mdsdi.methods.base import Batch, Method
from mdsdi.methods.shared import draws
from mdsdi.settings import parse
from tests.toys import linear_task

CASES = json.loads((Path(__file__).parents[1] / "later_updates.json").read_text())
SOURCES, ROWS, INPUTS, WIDTH, CLASSES, STEPS = 3, 6, 6, 12, 3, 6
LR, WEIGHT_DECAY = 0.01, 0.001


def build(name, task, **settings):
    module = importlib.import_module(f"mdsdi.methods.{name}")
    [cls] = [
        c
        for c in vars(module).values()
        if isinstance(c, type) and issubclass(c, Method) and c.__module__ == module.__name__
    ]
    return cls(task, parse(module.Settings, settings, name)).double()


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


def start(case):
    task = linear_task(SOURCES, INPUTS, WIDTH, CLASSES, LR, case.get("weight_decay", WEIGHT_DECAY))
    method = build(case["method"], task, **case["settings"])
    for name, tensor in method.state_dict().items():
        if name.endswith(("weight", "bias", "weights", "biases")):
            tensor.copy_(numbers(name, *tensor.shape) / 2)
    return method


@pytest.mark.parametrize("name", CASES)
def test_later_reference_updates(name, monkeypatch):
    fix_draws(monkeypatch)
    method = start(CASES[name])
    expected = torch.tensor(CASES[name]["probe_logits"], dtype=torch.float64).view(STEPS, -1, CLASSES)
    for step in range(STEPS):
        method.train().update(batch_at(step), step)
        torch.testing.assert_close(method.eval()(probe()), expected[step], rtol=0, atol=1e-7)
