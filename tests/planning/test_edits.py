"""An edit of the package renames the results that it can change, and no others."""

import json
import shutil
import subprocess
import sys

import pytest

from mdsdi.spec import identity
from tests.harness import ROOT

NAMES = """
import json
from mdsdi.spec.identity import *
from mdsdi.spec.method_names import label
names = {f"{m}/{f}": training_code(m, None, f) for m in ("erm", "coral") for f in ("convnet", "resnet")}
names |= {"dataset": dataset_code(), "tables": stage_code("mdsdi.pipeline.publish"), "new": label("new")}
print(json.dumps(names))
"""
RUNS = {"erm/convnet", "erm/resnet", "coral/convnet", "coral/resnet"}


def names_in(folder):
    return json.loads(subprocess.check_output([sys.executable, "-c", NAMES], cwd=folder))


@pytest.fixture(scope="module")
def unedited():
    return names_in(ROOT)


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(ROOT / "mdsdi", tmp_path / "mdsdi", ignore=shutil.ignore_patterns("__pycache__"))


def test_the_package_ships_unedited():
    assert identity.edited_modules() == [], "if the golden tests pass, run `make unedited`; see CONTRIBUTING.md"


@pytest.mark.parametrize(
    ("file", "old", "new", "renamed"),
    [
        ("methods/coral.py", "(rows - 1)", "rows", {"coral/convnet", "coral/resnet"}),
        ("models/convnet.py", "nn.ReLU(", "nn.SiLU(", {"erm/convnet", "coral/convnet"}),
        ("data/transforms.py", "3 / 4, 4 / 3", "1, 1", RUNS),
        ("data/mnist.py", "Fetch it again", "Download it again", set()),
        ("training/run.py", "changed while this run waited", "were changed", set()),
        ("data/splits.py", '"joint split"', '"other seed"', RUNS),
        ("reporting/captions.py", "Selected by", "Chosen by", {"tables"}),
    ],
)
def test_an_edit_renames_what_it_can_change(file, old, new, renamed, package, unedited):
    text = (package / file).read_text()
    assert old in text
    (package / file).write_text(text.replace(old, new))
    changed = {name for name, code in names_in(package.parent).items() if code != unedited[name]}
    assert changed - {"tables"} <= renamed <= changed


def test_a_new_methods_module_is_found_and_renames_nothing_else(package, unedited):
    (package / "methods/new.py").write_text('TITLE = "Newer"\n')
    assert names_in(package.parent) == unedited | {"new": "Newer"}


def test_a_raised_version_renames_the_runs_that_it_names(monkeypatch):
    def names():
        return [identity.training_code(method, None) for method in ("erm", "coral", "di")]

    before = names()
    monkeypatch.setitem(identity.METHOD_VERSIONS, "mdsdi", 2)
    assert [old == new for old, new in zip(before, names(), strict=True)] == [True, True, False]
    monkeypatch.setattr(identity, "RESULTS_VERSION", 2)
    assert not set(before) & set(names())
