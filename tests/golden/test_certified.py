import json
import shutil
import subprocess
import sys

import pytest

from mdsdi.spec import identity
from mdsdi.spec.method_names import LINEAR_HEADS
from tests.golden.compare import agrees, all_cases, identity_of, observe, read_golden
from tests.harness import ROOT
from tests.toys import DIFFERENT_METHODS, mostly_slow

GOLDEN = read_golden()
# `make certify` runs them all. These are every method once, and every family, option and dataset.
SAMPLE = [case for case in all_cases() if "/convnet" in case or case.split("/")[0] in ("dataset", "erm", "mdsdi")]
SAMPLE += [f"{head}/frozen" for head in LINEAR_HEADS]
QUICK = [f"{method}/convnet" for method in DIFFERENT_METHODS]
QUICK += ["erm/resnet", "erm/frozen", "probe/frozen", "dataset/photos", "dataset/background_colored_mnist"]
NAME = "from mdsdi.spec.identity import *; print(training_code('coral', None), dataset_code())"


def test_the_digests_are_certified():
    assert identity.live_digests() == json.loads(identity.CERTIFIED.read_text()), "run `make certify`"
    assert {case: identity_of(case) for case in all_cases()} == {case: GOLDEN[case]["identity"] for case in GOLDEN}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return tmp_path_factory.mktemp("golden")


@pytest.mark.parametrize("case", mostly_slow(SAMPLE, QUICK))
def test_a_golden_run_holds(case, inputs):
    assert agrees(observe(case, inputs), GOLDEN[case])


@pytest.fixture
def checkout(tmp_path):
    """A copy of the package, as functions that edit a file of it and that run Python in it."""
    for folder in ("mdsdi", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "stored"))

    def edit(file, old, new):
        assert old in (text := (tmp_path / file).read_text())
        (tmp_path / file).write_text(text.replace(old, new))

    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, text=True, capture_output=True)

    return edit, python


@pytest.mark.slow
def test_a_reworded_error_keeps_every_name_once_it_is_certified(checkout):
    edit, python = checkout
    released = [GOLDEN["coral/convnet"]["identity"], GOLDEN["dataset/photos"]["identity"]]
    edit("mdsdi/methods/coral.py", "class CORAL(", 'NOTE = "Reworded."\n\n\nclass CORAL(')
    edit("mdsdi/data/mnist.py", "Fetch it again", "Download it again")
    assert [name in released for name in python("-c", NAME).stdout.split()] == [False, False]
    certifying = python("-m", "tests.golden")
    assert certifying.returncode == 0 and "Certified 2 changed file(s)" in certifying.stdout, certifying.stderr
    assert python("-c", NAME).stdout.split() == released


@pytest.mark.slow
def test_a_changed_update_rule_cannot_be_certified(checkout):
    edit, python = checkout
    edit("mdsdi/methods/coral.py", "(rows - 1)", "rows")
    refusal = python("-m", "tests.golden", "coral/convnet", "erm/convnet")
    assert refusal.returncode == 1 and "the results of coral/convnet changed" in refusal.stderr
    assert python("-c", NAME).stdout.split()[0] != GOLDEN["coral/convnet"]["identity"]


def test_a_correction_renames_only_what_it_reaches(monkeypatch):
    monkeypatch.setattr(
        identity, "CORRECTIONS", [identity.Correction("x", "mdsdi.methods.shared.penalty", ("resnet",))]
    )
    assert {case for case in all_cases() if identity_of(case) != GOLDEN[case]["identity"]} >= {"irm/resnet"}
    assert [identity_of(case) == GOLDEN[case]["identity"] for case in ("irm/convnet", "erm/resnet")] == [True, True]
