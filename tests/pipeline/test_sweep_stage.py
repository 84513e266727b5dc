"""`dvc repro` alone fills the machine, and one dataset that fails stops no other."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from mdsdi.pipeline import collect, datasets, planning
from mdsdi.pipeline.sweep import sweep_stage
from mdsdi.planning.params import load_config
from mdsdi.reporting.runs import imported_datasets
from mdsdi.spec.runs import read_result
from mdsdi.store import Store
from tests.cli.test_commands import run_stages
from tests.harness import ROOT, TINY
from tests.pictures import make_folder, picture
from tests.projects import runs_trained, set_params, shell, stages_run

# The parent sees eight GPUs. Its workers find none, and so train on the CPU.
EIGHT_GPUS = """
import sys
if sys.orig_argv[-1] == "stages.sweep":
    from mdsdi.execution import launch
    launch.visible_gpus = lambda device: list("01234567")
"""
NOTES_ITS_GPU = """
import os, pathlib
import torch.nn.functional as F
from mdsdi.methods.base import Method

class Noting(Method):
    def loss(self, batch, step):
        pathlib.Path("gpu-" + os.environ["CUDA_VISIBLE_DEVICES"]).touch()
        return F.cross_entropy(self(batch.images), batch.labels)
"""


def lay_out(folder, names=("first", "second"), methods=("erm",), seeds=(0,), **values):
    own = {
        name: {"source": str(make_folder(folder.absolute() / name, domains="abc", count=5)), "backbone": "convnet"}
        for name in names
    }
    grid = {"datasets": list(names), "test_envs": [f"{name}/a" for name in names], "methods": list(methods)}
    set_params(
        folder, **TINY, own_datasets=own, grid=grid | {"seeds": list(seeds), "ablations": [], "ablation_envs": []}
    )
    set_params(folder, **values)
    for name in names:  # or the datasets would be one, and share their runs
        (folder / name / "b/cat/own.png").write_bytes(picture(name))


@pytest.fixture
def project(cli):
    shutil.copy(ROOT / "params.yaml", "params.yaml")
    return cli


def stored_datasets():
    return sorted(read_result(slot.folder).spec.dataset for slot in Store.open().slots())


@pytest.mark.slow
def test_dvc_repro_alone_gives_work_to_eight_gpus(tmp_path):
    shell(tmp_path, "mdsdi init project")
    folder = tmp_path / "project"
    (folder / "noting.py").write_text(NOTES_ITS_GPU)
    (tmp_path / "sitecustomize.py").write_text(EIGHT_GPUS)
    lay_out(folder, methods=["noting"], seeds=range(4), own_methods={"noting": "noting.py"})
    assert len(runs_trained(shell(folder, f"PYTHONPATH={tmp_path} dvc repro"))) == 8
    assert {file.name for file in folder.glob("gpu-?")} == {f"gpu-{number}" for number in range(8)}


@pytest.mark.slow
def test_under_dvc_a_folder_that_is_gone_stops_only_its_own_stages(tmp_path):
    shell(tmp_path, "mdsdi init project")
    lay_out(folder := tmp_path / "project")
    (folder / "first").rename(folder / "moved")
    output = shell(folder, "dvc repro", check=False)
    assert runs_trained(output) == {"second/a erm seed0"}
    assert "first: There is no file or folder" in output.partition("Error: ")[2]
    assert "evaluate@second" in stages_run(shell(folder, "dvc repro --keep-going", check=False))
    (folder / "moved").rename(folder / "first")
    assert runs_trained(shell(folder, "dvc repro")) == {"first/a erm seed0"}
    assert (folder / "metrics/report.html").exists()


FAULTS = {
    "There is no file or folder": lambda: shutil.rmtree("first"),
    "cannot be decoded": lambda: Path("first/a/cat/0.png").write_text("no picture"),
    "has no domain 'a'": lambda: Path("first/a").rename("first/d"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_sweep_trains_the_other_datasets_and_ends_with_the_failure(message, project):
    lay_out(Path())
    FAULTS[message]()
    planning.watch("dataset", "first")
    planning.plan()
    code, _, errors = project("sweep")
    assert code == 1 and message in errors.partition("Error: ")[2]
    assert stored_datasets() == ["second"]


def test_weights_that_cannot_be_had_stop_only_the_runs_that_start_from_them(project):
    lay_out(Path(), resnet={"arch": "resnet18", "weights": "IMAGENET1K_V7"})
    set_params(Path(), own_datasets={"first": "first"})
    code, _, errors = project("sweep")
    assert code == 1 and "resnet18 lacks" in errors.partition("Error: ")[2]
    assert stored_datasets() == ["second"]


def test_a_pulled_dataset_is_not_fetched_again_unless_its_plan_has_changed(project, monkeypatch):
    lay_out(Path(), ["first"])
    planning.plan()
    datasets.download("first")
    shutil.rmtree("store")
    assert project("sweep")[0] == 0 and not Path("store/datasets").exists()
    Path("first/a/cat/new.png").write_bytes(picture("new"))
    assert "1 of 1 runs to train" in project("sweep")[1] and Path("store/datasets").exists()


def changed_setting():
    set_params(Path(), convnet={"lr": 0.5})
    planning.plan()


def changed_images():
    Path("first/a/cat/new.png").write_bytes(picture("new"))
    datasets.download("first")


@pytest.mark.parametrize(
    "change",
    [
        None,
        changed_setting,
        changed_images,
        lambda: next(Path().glob("store/runs/*/model.safetensors")).write_bytes(b"damaged"),
        lambda: shutil.rmtree("store/runs"),
    ],
)
def test_a_train_stage_takes_the_sweeps_word_only_while_nothing_has_changed(change, project):
    lay_out(Path(), ["first"])
    planning.plan()
    sweep_stage()
    datasets.download("first")
    if change:
        change()
    assert collect.collected("first/a/erm") == (change is None)
    linked = {file.name for file in Path().glob("data/models/first/a/erm/seed0/*")}
    assert linked == (set() if change else {"model.safetensors", "predictions.safetensors", "result.json"})


def test_without_weights_a_grid_has_the_same_results_and_says_how_to_get_a_model(project, monkeypatch):
    lay_out(Path(), ["first"], ["erm", "mdsdi"])
    expected = run_stages()
    monkeypatch.setenv("MDSDI_STORE", str(Path("other").absolute()))
    shutil.rmtree("data")
    set_params(Path(), compute={"keep_weights": False})
    assert run_stages() == expected
    assert not [*Path("other").rglob("model.safetensors"), *Path("data").rglob("model.safetensors")]
    code, _, errors = project("predict", "data/models/first/a/erm/seed0", "first")
    assert code == 1 and "compute.keep_weights" in errors
    set_params(Path(), compute={"keep_weights": True})
    assert "0 of 2 runs to train" in project("sweep")[1]


@pytest.mark.parametrize("trained_before", [False, True])
def test_a_run_that_another_builds_on_keeps_its_weights(trained_before, project):
    lay_out(Path(), ["first"], compute={"keep_weights": False})
    if trained_before:
        project("sweep")
    set_params(Path(), grid={"methods": ["erm", "t3a"]})
    assert project("sweep")[0] == 0
    [kept] = Path("store").rglob("model.safetensors")
    assert read_result(kept.parent).spec.wrapped_name == "erm"


def test_gc_keeps_the_grids_decoded_photos_and_removes_others(project):
    lay_out(Path(), ["first"])
    project("sweep")
    [earlier] = Path("store/pixels").iterdir()
    set_params(Path(), convnet={"image_size": 8})
    project("sweep")
    project("gc", "--yes")
    assert len(list(Path("store/pixels").iterdir())) == 1 and not earlier.exists()


def test_gc_removes_files_that_dvc_made_read_only_on_windows(project, monkeypatch):
    lay_out(Path(), ["first"])
    project("sweep")
    for file in [*Path("store").glob("runs/*/*"), *Path("store").glob("datasets/*/dataset/*")]:
        file.chmod(0o444)

    def as_on_windows(path, *, dir_fd=None, unlink=os.unlink):
        if not os.stat(path, dir_fd=dir_fd).st_mode & 0o200:
            raise PermissionError(13, "Access is denied", str(path))
        unlink(path, dir_fd=dir_fd)

    set_params(Path(), data={"max_megapixels": 9}, convnet={"lr": 0.5})
    planning.plan()
    datasets.download("first")
    monkeypatch.setattr(os, "unlink", as_on_windows)
    monkeypatch.setattr("mdsdi.util.files.OPEN_FILES_ARE_LOCKED", True)
    assert project("gc", "--yes")[0] == 0
    assert not list(Path("store").glob("runs/*")) and len(list(Path("store").glob("datasets/*"))) == 1


def test_in_a_fresh_clone_imported_runs_are_not_listed_as_still_to_train(project):
    project("profile", "paper", "--datasets", "colored_mnist", "--methods", "erm", "--seeds", "0")
    project("runs", "import", ROOT / "records/colored_mnist")
    assert re.search(r"^all +0 +0 +0 +0 +3$", project("plan")[1], re.MULTILINE)
    set_params(Path(), grid={"digits": "sample"})
    assert imported_datasets(load_config(), Store.open()) == {}, "the records are of other images"


def test_a_new_projects_paper_revision_has_the_published_numbers_or_says_why_not(project):
    shell(Path().absolute(), "git init -q")
    assert "holds the published numbers" in project("paper-ref")[1]
    published = json.loads(shell(Path().absolute(), "git show paper:metrics/summary.json"))
    assert published["paper_budget"]["rotated_mnist"]["erm"] == {"accuracy": 98.0}
    lay_out(Path())
    assert "the paper has no figure for this grid" in project("paper-ref")[1]
