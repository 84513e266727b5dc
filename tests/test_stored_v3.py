"""What the third release stored opens whole, predicts the same and trains nothing."""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import mdsdi
from mdsdi.planning.params import load_config, parse_config
from mdsdi.spec.config import merged
from mdsdi.spec.params_file import DEFAULTS_OF_VERSION_1, read_values
from tests.harness import ROOT, grid_jobs
from tests.projects import runs_trained, shell, stages_run


def enter_stored_project(version, tmp_path, monkeypatch, cache):
    with tarfile.open(ROOT / "tests/stored" / version / "project.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
    return tmp_path / "project"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """After that release's `dvc repro tables`, `runs export`, `compare`, `adapt`, `train`, `predict` and `inspect`."""
    return enter_stored_project("v3", tmp_path, monkeypatch, cache="cache")


def test_every_run_is_found(project):
    assert [job.slot.state for job in grid_jobs(load_config())] == ["stored"] * 4


def assert_predicts_what_it_did(model, classes):
    rows = list(csv.DictReader(Path(f"predictions-{Path(model).parts[0]}.csv").read_text().splitlines()))
    expected = [[float(row[f"p({name})"]) for name in classes] for row in rows]
    assert len(rows) == 6
    np.testing.assert_allclose(mdsdi.load(model).predict([row["path"] for row in rows]), expected, atol=1e-4)


@pytest.mark.parametrize("model", ["comparison/model", "adapted", "model"])
def test_a_model_predicts_what_it_did(model, project):
    assert_predicts_what_it_did(model, ("cat", "dog"))


def test_its_models_still_inspect_and_adapt_and_its_folders_keep_their_owners(project, monkeypatch):
    monkeypatch.setattr("mdsdi.new_site.inspection._can_forecast", lambda *_: True)  # as that release always did
    released = json.loads(Path("inspection.json").read_text())
    found = mdsdi.inspect("comparison/model", "site").attrs
    assert found["expected_accuracy"] == pytest.approx(released["expected_accuracy"], abs=0.01)
    mdsdi.adapt("model", "site", "adapted", sources="images")
    with pytest.raises(mdsdi.UserError, match="of `mdsdi compare`"):
        mdsdi.evaluate("model", "site", "comparison")
    Path("comparison/model/calibration.json").unlink()
    with pytest.raises(mdsdi.UserError, match="calibration.json is missing"):
        mdsdi.load("comparison/model")


@pytest.mark.slow
@pytest.mark.parametrize("upgrade", ["mdsdi init .", "true"])
def test_the_pipeline_trains_nothing_and_gives_the_same_results(upgrade, project):
    released = json.loads(Path("metrics/results.json").read_text())
    Path("metrics/results.json").unlink()
    output = shell(project, f"git init -q && git add -A && git commit -qm old && {upgrade} && dvc repro tables")
    assert "tables" in stages_run(output) and runs_trained(output) == set()
    results = json.loads(Path("metrics/results.json").read_text())
    assert merged(results, released) == results and not list(project.glob("dvc.yaml.*"))


def test_params_yaml_holds_the_codes_defaults():
    values = read_values(ROOT / "params.yaml")
    assert parse_config(values) == parse_config({"grid": values["grid"]})


@pytest.mark.parametrize("first_line", ["version: 1", "# no version"])
def test_an_older_params_file_keeps_the_meaning_of_what_it_leaves_out(first_line, tmp_path):
    (file := tmp_path / "params.yaml").write_text(f"{first_line}\nsmall_convnet: {{lr: 0.5}}\n")
    config = load_config(file)
    assert (config.small_convnet.lr, config.small_convnet.batch_size, config.compute.cudnn_tf32) == (0.5, 16, False)
    assert config.method_values["dann"]["small_convnet_steps_factor"] == 1
    file.write_text("version: 2\n")
    assert load_config(file) == parse_config({}) != parse_config(DEFAULTS_OF_VERSION_1)
