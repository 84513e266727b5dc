"""Records: export in one project, and import or render in another."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from mdsdi.pipeline import publish
from tests.cli.test_commands import run_stages
from tests.harness import ROOT, TINY
from tests.projects import set_params


def lay_out(photos, **values):
    shutil.copy(ROOT / "params.yaml", "params.yaml")
    grid = {"datasets": ["own"], "test_envs": ["own/a"], "methods": ["mdsdi"], "seeds": [0, 1]}
    own = {"own": {"source": str(photos), "backbone": "convnet"}}
    set_params(Path(), **TINY, own_datasets=own, report={"trace_held_out": True})
    set_params(Path(), grid=grid | {"ablations": [], "ablation_envs": []})
    set_params(Path(), **values)


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    from mdsdi.planning.params import load_config
    from mdsdi.reporting.runs import export_runs
    from mdsdi.store import Store

    with chdir(folder := tmp_path_factory.mktemp("trained")):
        lay_out(photos)
        run_stages()
        assert export_runs(load_config(), Store.open(), Path("records")) == {"exported": 2}
    return folder


def numbers(text):
    return [line for line in text.splitlines() if line.startswith("| mDSDI")]


@pytest.mark.slow
def test_imported_runs_reach_every_output_and_are_counted(cli, photos, trained):
    lay_out(photos, grid={"seeds": [0, 1, 2]})
    assert "2 imported." in cli("runs", "import", trained / "records")[1]
    assert "1 of 1 runs to train" in cli("sweep")[1]
    assert cli("plan")[1].splitlines()[4].split() == ["own", "1", "0", "0", "0", "2"]
    run_stages(), publish.figures(), publish.report()
    assert "Imported: 2 of 3 runs." in Path("metrics/tables/own-methods.md").read_text()
    assert Path("metrics/figures/held-out-own-a.png").exists()
    assert len(list(Path("store").rglob("model.safetensors"))) == 1
    set_params(Path(), grid={"seeds": [0, 1]})
    run_stages()
    for name in ("own-methods.md", "own-probe.md"):
        here, there = ((folder / "metrics/tables" / name).read_text() for folder in (Path(), trained))
        assert numbers(here) == numbers(there) != []


@pytest.mark.slow
def test_a_record_replaces_no_run_and_joins_no_other_settings(cli, photos, trained):
    lay_out(photos, mdsdi={"lambda_D": 2.0})
    assert "2 imported but outside this grid" in cli("runs", "import", trained / "records")[1]
    assert "2 of 2 runs to train" in cli("sweep")[1]
    assert "2 exported" in cli("runs", "export")[1]
    assert "2 here already" in cli("runs", "import")[1]
    code, _, error = cli("runs", "tables", "records", trained / "records")
    assert code == 1 and "one run with two settings" in error
    mixed = [*Path("records").rglob("*seed0*"), *trained.glob("records/*/*/*seed1*")]
    assert cli("runs", "tables", *mixed, "--out", "out")[0] == 0
    assert "mixed settings" in Path("out/own-methods.md").read_text()


def test_tables_need_only_the_records_however_git_spells_them(cli, trained):
    for file in shutil.copytree(trained / "records", Path("records")).rglob("*.json"):
        file.write_bytes(json.dumps(json.loads(file.read_text()), indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    code, output, _ = cli("runs", "tables", "--out", "out")
    assert code == 0 and numbers(output) == numbers((trained / "metrics/tables/README.md").read_text())[-1:]
    assert Path("out/held-out-own-a.png").exists() and "Method" in Path("out/paper/own-methods-body.tex").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-200], "cut short"),
        (lambda text: text.replace('"test_accuracy": ', '"test_accuracy": 1'), "it was edited"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade mdsdi"),
        (lambda text: "[" * 100_000, "cut short"),
        (lambda text: text + " " * 20_000_000, "above 20 MB"),
    ],
)
def test_one_unsound_record_stops_the_whole_import(change, message, cli, photos, trained):
    lay_out(photos)
    last = max(shutil.copytree(trained / "records", Path("records")).rglob("*.json"))
    last.write_text(change(last.read_text()))
    code, _, error = cli("runs", "import")
    assert code == 1 and message in error and last.name in error and not list(Path().glob("store/runs/*"))
