from mdsdi.planning.params import parse_config

from mdsdi.planning.cost import Shape
from mdsdi.planning.planner import Planner


def test_one_shape_serves_runs_of_different_budgets():
    short, long = (
        Planner(parse_config({"convnet": {"steps": steps}}), "erm").spec("rotated_mnist", "rot0", 0)
        for steps in (100, 250)
    )
    shape = Shape.of(short, {"rot0": 7, "rot15": 20, "rot30": 30}, classes=10)
    assert [shape.total(spec, 0, 1) for spec in (short, long)] == [1 * 10 + 2 * 7, 3 * 10 + 2 * 7]
    assert shape.total(long, 1, 0) == 250 * 2 * 64
