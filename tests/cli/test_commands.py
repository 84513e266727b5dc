import csv
import io
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import mdsdi
from mdsdi.pipeline import datasets, evaluate, planning, publish, train
from mdsdi.planning.grid import plan_stages
from mdsdi.planning.params import load_config
from mdsdi.spec.runs import read_result
from tests import stand_ins
from tests.harness import ROOT, TINY
from tests.pictures import make_folder
from tests.projects import set_params

SMALL = [word for key, value in TINY["convnet"].items() for word in ("-S", f"convnet.{key}={value}")]
SMALL += ["-S", "own_datasets.data.backbone=convnet", "-S", "compute.threads=1"]


@pytest.fixture
def project(cli):
    shutil.copy(ROOT / "params.yaml", "params.yaml")
    return cli


def run_stages():
    """The stages in order, in this process."""
    planning.plan()
    config = load_config()
    for name in config.grid.datasets:
        datasets.download(name)
        datasets.split(name)
    for cell in plan_stages(config):
        train.train(cell.id)
    for name in config.grid.datasets:
        evaluate.evaluate(name)
    publish.tables()
    return json.loads(Path("metrics/results.json").read_text())


def test_train_then_predict(cli, photos):
    command = [
        "train",
        "--data",
        photos,
        "--test-env",
        "A",
        "--method",
        "erm",
        "--out",
        "out",
        *SMALL,
        "-S",
        "convnet.steps=30",
    ]
    assert cli(*command)[0] == 0
    assert json.loads(Path("out/result.json").read_text())["test_accuracy"] == 100
    assert sorted(file.name for file in Path("out").glob("[!.]*")) == [
        "model.safetensors",
        "predictions.safetensors",
        "result.json",
    ]
    code, output, _ = cli("predict", "out", photos / "a/dog/0.png", photos / "a/cat")
    rows = list(csv.DictReader(io.StringIO(output)))
    assert [row["label"] for row in rows] == ["dog"] + ["cat"] * 11
    assert float(rows[0]["p(cat)"]) + float(rows[0]["probability"]) == pytest.approx(1)
    model, file = mdsdi.load("out"), photos / "a/dog/0.png"
    torch.testing.assert_close(model(model.preprocess([Image.open(file)])).softmax(1), model.predict([file]))

    written = Path("out/result.json").stat().st_mtime_ns
    assert cli(*command)[0] == 0
    code, _, error = cli(*command, "--seed", "1")
    assert code == 1 and "--force" in error and Path("out/result.json").stat().st_mtime_ns == written
    assert cli(*command, "--seed", "1", "--force")[0] == 0 and read_result(Path("out")).spec.seed == 1


def test_training_on_all_domains_with_a_method_file(cli, photos):
    file = ROOT / "examples/logit_squeeze.py"
    assert (
        cli("train", "--data", photos, "--method", file, "--out", "out", *SMALL, "-S", "logit_squeeze.weight=1")[0] == 0
    )
    result = read_result(Path("out"))
    assert (result.sources, result.test_accuracy) == (list("abcd"), None)
    assert cli("predict", "out", photos / "a/cat/0.png", "--method-file", "out/method.py")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data nowhere --out o", "There is no file or folder"),
        ("train --data PHOTOS --test-env e --out o", "no domain 'e' to hold out"),
        ("train --data PHOTOS --method corral --out o", "Did you mean 'coral'"),
        ("train --data PHOTOS --out o -S lr", "write section.key=value"),
        ("train --data TWO --test-env a --method mldg --out o SMALL", "needs at least 2, but there is 1"),
        ("train --data PHOTOS --out o SMALL -S convnet.lr=1e30", "diverged at step"),
        ("predict . PHOTOS", "holds no model.safetensors"),
        ("predict KEPT gone.png", "no image at gone.png"),
        ("predict KEPT KEPT/result.json", "cannot be decoded"),
        ("plan", "There is no params.yaml here"),
        ("init PHOTOS/a/cat/0.png", "is in use"),
    ],
)
def test_bad_input_gets_a_message_and_a_failure(arguments, message, cli, photos, tmp_path):
    places = {
        "PHOTOS": photos,
        "TWO": make_folder(tmp_path / "two", domains="ab"),
        "KEPT": ROOT / "tests/stored/v1/run",
        "SMALL": " ".join(SMALL),
    }
    for name, place in places.items():
        arguments = arguments.replace(name, str(place))
    code, _, error = cli(*arguments.split())
    assert code == 1 and message in error and "Traceback" not in error


@pytest.mark.slow
def test_profiles_count_their_runs_and_keep_the_comments(project):
    def comments():
        return [line.partition("#")[2] for line in Path("params.yaml").read_text().splitlines() if "#" in line]

    original, config = comments(), load_config()
    for arguments, runs in (
        ("paper", "1,611"),
        ("digits --seeds 0", "168"),
        ("quick --methods irm --steps 5", "30"),
        ("quick", "114"),
    ):
        assert f" {runs} runs" in project("profile", *arguments.split())[1]
    assert (comments(), load_config()) == (original, config)


@pytest.mark.parametrize(
    "arguments", ["quik", "quick --methods ern", "quick --datasets pac", "quick --seeds x", "quick --steps 0"]
)
def test_a_refused_profile_changes_nothing(arguments, project):
    assert project("profile", *arguments.split())[0] == 1
    assert Path("params.yaml").read_bytes() == (ROOT / "params.yaml").read_bytes()


@pytest.mark.slow
def test_plan_sweep_and_gc(project, photos):
    set_params(Path(), **TINY, own_datasets={"own": {"source": str(photos), "backbone": "convnet"}})
    project("profile", "quick", "--datasets", "own", "--methods", "erm", "--seeds", "0,1")
    for measured in ([], ["--measure"]):
        output = project("plan", *measured)[1]
        assert output.splitlines()[4].split() == ["own", "0", "0", "0", "8"] and "Time: about" in output
    assert project("sweep")[0] == 0
    assert project("plan")[1].splitlines()[4].split() == ["own", "8", "0", "0", "0"]
    set_params(Path(), grid={"seeds": [1]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdin", io.StringIO("n\n"))
        code, output, _ = project("gc")
    assert code == 1 and output.count("erm seed 0") == 4 and len(list(Path("store/runs").iterdir())) == 8
    assert project("gc", "--yes")[0] == 0
    assert {read_result(folder).spec.seed for folder in Path("store/runs").iterdir()} == {1}
    assert "0 of 4 runs to train" in project("sweep")[1]


@pytest.mark.slow
def test_a_searchs_winner_is_written_out_ready_to_run(project, photos):
    set_params(Path(), **TINY, own_datasets={"own": {"source": str(photos), "backbone": "convnet"}})
    project("profile", "quick", "--datasets", "own", "--methods", "coral", "--seeds", "0", "--draws", "3")
    set_params(Path(), grid={"test_envs": ["own/a"]})
    assert list(run_stages()["own"]["coral"]) == ["cells"]  # no average: three held-out domains did not run
    results = [read_result(folder) for folder in Path("data/models/own/a/coral").iterdir()]
    best = max(results, key=lambda result: (result.validation_accuracy, -result.validation_loss))
    assert project(*shlex.split(Path("metrics/tables/winners.sh").read_text(), comments=True)[1:])[0] == 0
    assert len(results) == 3 and read_result(Path("winners/own/a/coral/seed0")) == best


@pytest.mark.slow
def test_a_slice_of_the_paper_profile_touches_every_dataset_and_reaches_the_tables(project, tmp_path):
    set_params(Path(), data={"root": str(stand_ins.domainbed_root(tmp_path / "root"))})
    assert "1,611 runs" in project("profile", "paper")[1]
    grid = load_config().grid
    first_envs = [next(env for env in grid.test_envs if env.startswith(name)) for name in grid.datasets[:-1]]
    set_params(
        Path(),
        grid={
            "test_envs": first_envs,
            "methods": ["erm"],
            "ablations": ["ds"],
            "seeds": [0],
            "ablation_envs": ["background_colored_mnist/orange", "pacs/photo"],
        },
        convnet={"steps": 1, "batch_size": 2, "width": 8},
        resnet={"steps": 1, "batch_size": 2, "arch": "resnet18", "weights": "none", "image_size": 32},
    )
    metrics = run_stages()
    assert set(metrics) == {"profile", *grid.datasets}
    averaged = {name for name in grid.datasets if any("accuracy" in row for row in metrics[name].values())}
    assert averaged == {"background_colored_mnist"}
    for number in (2, *range(4, 12)):
        assert (
            "not comparable: budget, network, data"
            in Path(f"metrics/tables/table{number:02}-comparison.md").read_text()
        )
    assert "PACS has 24 images here, and 9,991 as published" in Path("metrics/tables/table07.md").read_text()
    publish.figures()
    publish.report()
    assert "PACS has 24 images here, and 9,991 as published" in Path("metrics/report.html").read_text()


@pytest.mark.parametrize(("limit", "threads"), [("1", 1), ("3,1", 3), ("", 8), ("64", 8)])
def test_train_takes_the_cores_that_omp_num_threads_allows(limit, threads, cli, photos, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(8))
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    asked = []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    assert cli("train", "--data", photos, "--method", "erm", "--out", "out", *SMALL[:-2])[0] == 0
    assert asked[0] == threads
