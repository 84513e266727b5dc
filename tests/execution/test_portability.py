"""The laptop path without what Windows and macOS lack. tests/windows/ stands in for the one; neither has run it."""

import os
import subprocess
import sys

import pytest

from mdsdi.execution.workers import warm_context
from mdsdi.spec.config import Compute
from mdsdi.util.gpus import visible_gpus
from tests.harness import ROOT

# One process for all three, since each would spend seconds on importing torch. Its top level has no guard.
SCRIPT = """
import sys
import mdsdi.execution.workers, mdsdi.training.hardware, mdsdi.util.signals
from mdsdi.cli import app
from mdsdi.spec.config import Compute

assert mdsdi.execution.workers.warm_context(Compute()).get_start_method() == "spawn"
assert len(mdsdi.util.signals.STOP_SIGNALS) == 2
mdsdi.training.hardware.has_bf16 = lambda device: False
photos, model = sys.argv[1:]
frozen = ["-S", f"frozen.arch={model}", "-S", "frozen.steps=20", "-S", "frozen.lr=0.01", "-S", "compute.jobs=1"]
for command in (
    ["compare", photos, "--methods", "erm", "--seeds", "0", "--out", "out", *frozen],
    ["predict", "out/model", f"{photos}/a/dog"],
    ["doctor", "--device", "cpu", "--methods", "erm"],
):
    assert not app(command, standalone_mode=False)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in reads /proc")
def test_compare_predict_and_doctor_with_spawned_workers_and_nothing_of_posix(photos, vit, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/windows"), str(ROOT)]),
        "MDSDI_STORE": str(tmp_path / "store"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "CC": "no-such-cc",
    }
    command = [sys.executable, "script.py", photos, vit]
    done = subprocess.run(command, cwd=tmp_path, env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/report.html").exists()
    assert sum(".png,dog," in line for line in done.stdout.splitlines()) == 11
    for part in ("1 of 1 methods agree", "resumed to the same bits", "steps a second, peak", "precision: float32"):
        assert part in done.stdout
    assert "compiled is not available" in done.stdout and "compute.compile" not in done.stdout.split("to use:")[1]


def test_a_mac_spawns_its_workers_and_looks_for_no_cuda(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert warm_context(Compute()).get_start_method() == "spawn"
    assert visible_gpus("auto") == [] and "torch" not in sys.modules
