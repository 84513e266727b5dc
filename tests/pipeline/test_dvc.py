"""Real DVC on a tiny grid, in a copy of this checkout. Each test starts from the same finished state."""

import json
import re
import shutil

import pytest

from tests.harness import ROOT
from tests.projects import runs_trained, set_params, shell, stages_run

ENV = "background_colored_mnist/orange"
TRAINING = {f"train@{ENV}-mdsdi", f"ablate@{ENV}-dsdi_no_ld"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dvc") / "project"
    shell(folder.parent, "mdsdi init project")
    shutil.copytree(ROOT / "mdsdi", folder / "mdsdi", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "dvc.yaml", folder)
    shell(
        folder,
        "mdsdi profile quick --datasets background_colored_mnist --methods mdsdi --ablations dsdi_no_ld --steps 12",
    )
    set_params(folder, small_convnet={"image_size": 6, "batch_size": 4})
    assert len(runs_trained(shell(folder, "dvc repro"))) == 6
    shell(folder, "git add -A && git commit -qm finished")
    return folder


@pytest.fixture
def project(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "project", symlinks=True)


def test_a_second_repro_runs_nothing(finished):
    assert stages_run(shell(finished, "dvc repro")) == set()
    assert shell(finished, "git status --short") == ""


def test_a_model_is_stored_once(finished):
    assert (finished / f"data/models/{ENV}/mdsdi/seed0/model.safetensors").stat().st_nlink == 3  # store, output, cache


def test_metrics_diff_names_a_short_runs_budget_and_sets_nothing_published_against_it(finished):
    diff = json.loads(shell(finished, "dvc metrics diff paper --json"))["metrics/summary.json"]
    results = json.loads((finished / "metrics/results.json").read_text())["background_colored_mnist"]["mdsdi"]
    assert diff["12_steps.background_colored_mnist.mdsdi.accuracy"] == {"old": None, "new": results["accuracy"]}
    assert {key.split(".")[0] for key in diff} == {"12_steps", "paper_budget"} and "gap_to_paper" not in results
    assert all(change["new"] is None for key, change in diff.items() if key.startswith("paper_budget."))


def test_an_experiment_retrains_only_what_uses_the_value(project):
    output = shell(project, "dvc exp run -S mdsdi.lambda_D=50 tables")
    assert stages_run(output) & TRAINING == {f"train@{ENV}-mdsdi"}
    assert runs_trained(output) == {f"{ENV} mdsdi seed{seed}" for seed in range(3)}
    diff = json.loads(shell(project, "dvc metrics diff --json"))["metrics/summary.json"]
    moved = {key.removeprefix("12_steps.background_colored_mnist.mdsdi.") for key in diff}
    assert moved - {"validation_accuracy"} == {"accuracy"}


@pytest.mark.slow
def test_plots_show_an_experiment_beside_the_last_commit(project):
    shell(project, "dvc exp run -S mdsdi.lambda_D=50 tables && dvc plots diff")
    page = (project / "dvc_plots/index.html").read_text()
    assert all(text in page for text in ("Held-out confusion", "L_ZI", '"rev": "HEAD"', '"rev": "workspace"'))


@pytest.mark.slow
def test_unused_values_comments_and_table_code_retrain_nothing(project):
    set_params(project, irm={"lambda": 5}, resnet={"lr": 0.1}, compute={"jobs": 1})
    for file, addition in (
        ("params.yaml", "# A note."),
        ("mdsdi/methods/mdsdi.py", "# A note."),
        ("mdsdi/reporting/paper_tables.py", "EDITED = 1"),
    ):
        with (project / file).open("a") as stream:
            print(addition, file=stream)
    assert stages_run(shell(project, "dvc repro tables")) == {"plan", "tables"}


@pytest.mark.slow
def test_after_a_message_is_reworded_a_bare_clone_updates_its_lock_and_trains_nothing(finished, tmp_path):
    shell(tmp_path, f"git clone -q {finished} clone")
    clone = tmp_path / "clone"
    for name in ("methods/base.py", "data/mnist.py", "training/checkpoint.py"):
        file = clone / "mdsdi" / name
        text, count = re.subn(r'(f"[^"{]*\{[^"]*?) (is|the|and) ', r"\1 REWORDED \2 ", file.read_text())
        assert count
        file.write_text(text)
    assert stages_run(shell(clone, "dvc repro --allow-missing")) == {"plan"}  # as `make lock`
    assert (clone / "dvc.lock").read_text() != (finished / "dvc.lock").read_text()
    assert not list(clone.glob(".store/runs/*")) and shell(clone, "git status --short metrics") == ""


@pytest.mark.slow
def test_a_clone_pulls_the_results_and_a_fourth_seed_trains_only_that_seed(project, tmp_path):
    shell(project, f"dvc remote add -d shared {tmp_path / 'remote'} && git commit -qam remote && dvc push")
    shell(tmp_path, "git clone -q project clone")
    clone = tmp_path / "clone"
    shutil.rmtree(clone / "metrics/tables")
    assert stages_run(shell(clone, "dvc pull && dvc repro")) == {"tables"}
    assert shell(clone, "git status --short") == ""
    set_params(clone, grid={"seeds": [0, 1, 2, 3]})
    assert runs_trained(shell(clone, "dvc repro train ablate")) == {f"{ENV} mdsdi seed3", f"{ENV} dsdi_no_ld seed3"}


@pytest.mark.slow
def test_a_temporary_experiment_runs_its_own_code_on_the_shared_store(project):
    set_params(project, grid={"seeds": [0, 3], "ablations": [], "ablation_envs": []})
    with (project / "mdsdi/pipeline/train.py").open("a") as stream:
        print("print('imported from', __file__)", file=stream)
    output = shell(project, f"dvc exp run --temp train@{ENV}-mdsdi")
    assert runs_trained(output) == {f"{ENV} mdsdi seed3"}
    assert f"imported from {project}/.dvc/tmp/" in output
    assert len(list(project.glob(".store/runs/*"))) == 7


@pytest.mark.slow
def test_a_mistake_stops_in_plan(project):
    output = shell(project, "dvc exp run -S +mdsdi.lamda_D=1", check=False)
    assert stages_run(output) == {"plan"}
    assert "Unknown key mdsdi.lamda_D. Did you mean 'lambda_D'?" in output and "Traceback" not in output


@pytest.mark.slow
def test_a_lost_lock_and_cache_cost_no_training_unless_it_is_forced(project):
    shell(project, "rm -rf dvc.lock .dvc/cache data/models")
    output = shell(project, "dvc repro train ablate")
    assert stages_run(output) >= TRAINING and runs_trained(output) == set()
    assert len(runs_trained(shell(project, f"MDSDI_RETRAIN=1 dvc repro -f -s train@{ENV}-mdsdi"))) == 3
