"""What `make certify` runs and what it then declares, on copies of its two files."""

import json

import pytest

from mdsdi.spec import identity
from mdsdi.util.errors import UserError
from tests.golden import compare
from tests.golden.certifying import as_if_certified, certify

CORAL = "mdsdi.methods.coral"
HOLDS = {"exact": [1.0], "logged": []}


@pytest.fixture
def certified(tmp_path, monkeypatch):
    """Everything certified and recorded. Returns a function that has files count as edited, and gives those that do."""
    with as_if_certified():
        golden = {case: {"identity": compare.identity_of(case), **HOLDS} for case in compare.all_cases()}
    monkeypatch.setattr(compare, "GOLDEN", tmp_path / "golden.json")
    monkeypatch.setattr(identity, "CERTIFIED", tmp_path / "certified.json")
    compare.GOLDEN.write_text(json.dumps(golden))
    identity.CERTIFIED.write_text(json.dumps(live := identity.live_digests()))

    def edited(*modules):
        table = json.loads(identity.CERTIFIED.read_text()) | dict.fromkeys(modules, "before the edit")
        identity.CERTIFIED.write_text(json.dumps(table))
        return {module for module in live if table[module] != live[module]}

    return edited


@pytest.fixture
def ran(monkeypatch):
    """The cases that were run. Each holds."""
    names = []
    monkeypatch.setattr(compare, "observe", lambda case, folder: names.append(case) or HOLDS)
    return names


def test_only_the_cases_that_reach_a_changed_file_run(certified, ran):
    certify()
    assert ran == []
    certified("mdsdi.methods.groupdro")
    certify()
    assert set(ran) == {f"groupdro/{family}" for family in identity.FAMILY_MODULES} and certified() == set()
    ran.clear()
    certified("mdsdi.models.kernels.fused", "mdsdi.data.mnist")
    certify()
    assert {"erm/convnet/compiled", "dataset/colored_mnist"} <= set(ran) and "erm/resnet" not in ran


def test_a_file_is_certified_only_if_all_of_its_cases_ran(certified, ran):
    certified("mdsdi.methods.groupdro", "mdsdi.methods.base", CORAL)
    with pytest.raises(UserError, match="Not certified: mdsdi.methods.base, mdsdi.methods.coral"):
        certify([*(f"groupdro/{family}" for family in identity.FAMILY_MODULES), "coral/convnet"])
    assert certified() == {"mdsdi.methods.base", CORAL}


def test_every_file_in_a_key_is_reached_by_a_case():
    assert set(identity.live_digests()) == set().union(*map(compare.modules_of, compare.all_cases()))


def test_a_changed_update_rule_is_refused(certified, monkeypatch):
    from mdsdi.methods.base import Method

    golden = compare.read_golden()
    del golden["coral/convnet"]
    compare.GOLDEN.write_text(json.dumps(golden))
    certify(["coral/convnet"])
    certify(["coral/convnet"])
    certified(CORAL)
    descend = Method.descend
    monkeypatch.setattr(Method, "descend", lambda method, loss, *names: descend(method, loss.square(), *names))
    with pytest.raises(UserError, match="the results of coral/convnet changed"):
        certify(["coral/convnet"])
    assert certified() == {CORAL}
