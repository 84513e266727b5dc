import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mdsdi.data.transforms import Preprocessing
from mdsdi.methods.base import Batch
from mdsdi.models.backbone import Execution
from mdsdi.planning import cost
from mdsdi.planning.cost import Shape
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.method_names import BUILT_IN
from mdsdi.training.saved_model import ModelCard, build_method
from tests.toys import mostly_slow


def test_one_shape_serves_runs_of_different_budgets():
    short, long = (
        Planner(parse_config({"convnet": {"steps": steps}}), "erm").spec("rotated_mnist", "rot0", 0)
        for steps in (100, 250)
    )
    shape = Shape.of(short, {"rot0": 7, "rot15": 20, "rot30": 30}, classes=10)
    assert [shape.total(spec, 0, 1) for spec in (short, long)] == [1 * 10 + 1 * 7, 3 * 10 + 2 * 7]
    assert shape.total(long, 1, 0) == 250 * 2 * 64


@pytest.mark.parametrize("name", mostly_slow(BUILT_IN))
def test_the_model_counts_what_torch_counts_in_real_steps(name, monkeypatch):
    monkeypatch.setattr(cost, "ELEMENTWISE_COST", 0)  # torch counts only convolutions and matrix products
    steps = 3 if name == "adrmx" else 2  # a whole round of turns
    budget = {"steps": steps, "batch_size": 4, "width": 32}
    config = parse_config({"convnet": budget, "dann": {"width": 8}, "erm_plus_plus": {"linear_steps": 0}})
    spec = Planner(config, name).spec("rotated_mnist", None, 0)
    card = ModelCard(spec, ["a", "b"], ["x", "y", "z"], Preprocessing(28, (0,) * 3, (1,) * 3))
    method = build_method(card, None, Execution(), pretrained=False)
    with FlopCounterMode(display=False) as counter:
        for step in range(steps):
            method.update(Batch(torch.rand(12, 3, 28, 28), torch.arange(12) % 2, 3), step)
    assert cost.multiply_adds(spec, Shape(3, 2, 0, 0)) == pytest.approx(counter.get_total_flops() / 2, rel=0.1)
    assert cost.model_bytes(spec) == pytest.approx(
        4 * sum(w.numel() for key, w in method.named_parameters() if "backbone" in key), rel=0.1
    )
