"""The walkthrough's commands, in its order, on fewer steps and made-up photos."""

import re

import pytest

from tests.harness import ROOT
from tests.pictures import make_folder
from tests.projects import runs_trained, shell

BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/walkthrough.md").read_text(), re.DOTALL)
RUN = "background_colored_mnist/orange {} seed0"


@pytest.mark.slow
def test_every_command_runs_and_trains_what_the_text_says(vit, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    make_folder(tmp_path / "demo/photos", domains=("cartoon", "photo", "sketch"), count=6)
    quicker = {"profile quick": "--steps 10", "mdsdi compare": f"-S frozen.arch={vit} -S frozen.steps=20"}
    quicker |= {"mdsdi train": quicker["mdsdi compare"], "dvc exp run": "tables"}
    outputs = {}
    for block in BLOCKS:
        script = re.sub("|".join(quicker), lambda found: f"{found[0]} {quicker[found[0]]}", block)
        outputs[block] = shell(tmp_path if "cd demo" in block else tmp_path / "demo", f"set -e\n{script}")

    def output_of(command):
        [output] = (output for block, output in outputs.items() if command in block)
        return output

    assert runs_trained(output_of("dvc repro")) == {RUN.format("erm"), RUN.format("mdsdi")}
    assert runs_trained(output_of("lambda_D=")) == {RUN.format("mdsdi")}
    assert runs_trained(output_of("own_methods")) == {RUN.format("worst")}
    assert "background_colored_mnist.worst.accuracy" in output_of("own_methods")
    assert len((tmp_path / "demo/labels.csv").read_text().splitlines()) == 1 + 6
    assert (tmp_path / "demo/run/method.py").read_text() == (tmp_path / "demo/worst.py").read_text()
