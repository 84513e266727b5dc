"""What the code computes stays as it was recorded. `make golden` records a new case."""

import pytest

from tests.golden.compare import agrees, all_cases, observe, read_golden
from tests.toys import DIFFERENT_METHODS, mostly_slow

GOLDEN = read_golden()
QUICK = [f"{method}/convnet" for method in DIFFERENT_METHODS]
QUICK += ["erm/resnet", "erm/frozen", "probe/frozen", "dataset/photos", "dataset/background_colored_mnist"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return tmp_path_factory.mktemp("golden")


def test_every_case_is_recorded():
    assert set(all_cases()) == set(GOLDEN), "run `make golden`"


@pytest.mark.parametrize("case", mostly_slow(all_cases(), QUICK))
def test_a_golden_run_holds(case, inputs):
    assert agrees(observe(case, inputs), GOLDEN[case])


def test_a_changed_update_rule_is_noticed(inputs, monkeypatch):
    from mdsdi.methods.base import Method

    descend = Method.descend
    monkeypatch.setattr(Method, "descend", lambda method, loss, *names: descend(method, loss.square(), *names))
    assert not agrees(observe("coral/convnet", inputs), GOLDEN["coral/convnet"])
