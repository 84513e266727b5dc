"""The benchmark's baseline must do the same job as the product, or the ratios mean nothing."""

import pytest
import torch

from benchmarks import baseline
from mdsdi.methods.base import Task
from mdsdi.models.backbone import Backbone
from mdsdi.models.convnet import convnet
from mdsdi.planning.params import parse_config
from mdsdi.spec.method_names import PAPER_METHODS
from tests.toys import build, random_batch


@pytest.mark.parametrize("name", PAPER_METHODS)
def test_the_baseline_makes_the_same_updates(name):
    ours = build(name, Task(3, 3, 3, 0.01, 0.0, lambda channels: Backbone(*convnet(channels, 2))))
    settings = parse_config({}).method_values[name]
    plain = baseline.METHODS[name](lambda channels: baseline.convnet(channels, 2), 4, 3, 3, 0.01, settings).double()
    pairs = list(zip(plain.parameters(), ours.parameters(), strict=True))
    for theirs, own in pairs:
        theirs.data.copy_(own)
    for step in range(3):
        batch = random_batch(step, shape=(3, 6, 6))
        torch.manual_seed(step)
        ours.update(batch, step)
        torch.manual_seed(step)
        plain.update(list(zip(batch.images.chunk(3), batch.labels.chunk(3), strict=True)), step)
    for theirs, own in pairs:
        torch.testing.assert_close(theirs, own, rtol=0, atol=1e-7)
