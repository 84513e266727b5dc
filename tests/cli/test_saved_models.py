"""`mdsdi evaluate`, `export` and `predict`."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import mdsdi
from mdsdi.evaluation.metrics import calibration_error
from tests.harness import make_job, train
from tests.pictures import make_folder, write_files

CLASSES = ("cat", "dog", "fox")  # the last two look alike, so a model errs


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("sites"), classes=CLASSES, count=9)


@pytest.fixture(scope="module")
def model(sites, tmp_path_factory):
    job = make_job(tmp_path_factory.mktemp("store"), sites, "mdsdi", convnet={"steps": 30, "validate_every": 30})
    train(job)
    return job.slot.folder


def test_every_metric_is_scikit_learns_and_unseen_classes_are_counted(cli, model, tmp_path):
    folder = make_folder(tmp_path / "new", domains=("x", "y"), classes=("cat", "DOG", "fox", "<owl>"), count=7)
    for file in sorted(folder.glob("*/cat/[0-3].png")):
        file.unlink()
    code, said, _ = cli("evaluate", model, folder, "--json", "--out", "out")
    found, files = json.loads(said), sorted(folder.glob("*/[!<]*/*.png"))
    labels = np.array([CLASSES.index(file.parent.name.lower()) for file in files])
    probabilities = mdsdi.load(model).predict(files).double().numpy()
    guesses = probabilities.argmax(1)
    expected = {
        "accuracy": 100 * metrics.accuracy_score(labels, guesses),
        "balanced_accuracy": 100 * metrics.balanced_accuracy_score(labels, guesses),
        "macro_f1": 100 * metrics.f1_score(labels, guesses, average="macro"),
        "auroc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
    }
    assert code == 0 and len(set(expected.values())) == 4
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["confusion"] == metrics.confusion_matrix(labels, guesses).tolist()
    recalls = [entry["recall"] for entry in found["classes"].values()]
    assert recalls == pytest.approx(100 * metrics.recall_score(labels, guesses, average=None))
    by_site = {site: np.mean((labels == guesses)[[f.parts[-3] == site for f in files]]) for site in "xy"}
    assert (found["worst_domain"], found["unseen_classes"]) == (min(by_site, key=by_site.get), {"<owl>": 14})
    page = Path("out/report.html").read_text()
    assert page.count("<img") == (labels != guesses).sum() and "&lt;owl&gt;" in page and "<owl>" not in page
    assert len(Path("out/predictions.csv").read_text().splitlines()) == 1 + len(files)


def test_the_calibration_error_is_that_of_scikit_learns_curve():
    from sklearn.calibration import calibration_curve

    random = np.random.RandomState(0)
    probabilities, labels = random.dirichlet([0.5] * 3, 300), random.randint(3, size=300)
    confidence = probabilities.max(1)
    right, claimed = calibration_curve(probabilities.argmax(1) == labels, confidence, n_bins=15)
    counts = np.histogram(confidence, 15, (0, 1))[0]
    expected = 100 * np.average(np.abs(right - claimed), weights=counts[counts > 0])
    assert calibration_error(labels, probabilities) == pytest.approx(expected)


def test_one_site_needs_no_level_for_its_domain(cli, model, sites):
    whole, alone = (json.loads(cli("evaluate", model, folder, "--json")[1]) for folder in (sites, sites / "a"))
    assert alone["accuracy"] == whole["domains"]["a"]["accuracy"] and alone["images"] == 27


def test_an_unreadable_image_gets_a_row_and_the_others_are_written(cli, model, sites, tmp_path):
    write_files(tmp_path / "new", {"=bad.jpg": b"", "deep/good.png": (sites / "a/cat/0.png").read_bytes()})
    code, said, error = cli("predict", model, "new")
    bad, good = csv.DictReader(io.StringIO(said))
    assert code == 1 and "=bad.jpg" in error and "unreadable" in bad["error"]
    assert (bad["label"], good["label"], good["error"]) == ("", "cat", "")


@pytest.mark.parametrize("kind", ["convnet", "frozen"])
def test_an_export_predicts_the_same_from_plain_pixels(kind, cli, model, sites, vit):
    import onnxruntime

    if kind == "frozen":
        mdsdi.train(sites, model := "run", frozen=True, settings={"frozen": {"arch": str(vit), "steps": 20}})
    code, said, error = cli("export", model, "--out", "model.onnx", "--check", sites / "a")
    assert code == 0 and "All 27 of your images get the same class" in said, error
    session, files = onnxruntime.InferenceSession("model.onnx"), sorted(sites.glob("b/*/*.png"))
    [found] = session.run(["probabilities"], {"images": np.stack([Image.open(file) for file in files])})
    np.testing.assert_allclose(found, mdsdi.load(model).predict(files), atol=0.01)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(CLASSES)
    Path("mine.onnx").write_text("mine")
    assert cli("export", model, "--out", "mine.onnx")[0] == 1 and Path("mine.onnx").read_text() == "mine"


def test_a_missing_extra_gives_the_install_command(cli, model, monkeypatch):
    import importlib.util

    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "onnx" else find(name, *rest))
    code, _, error = cli("export", model, "--out", "model.onnx")
    assert code == 1 and "pip install onnx onnxscript onnxruntime" in error
