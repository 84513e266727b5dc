"""From a folder of images to a recommended model, with no project."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import mdsdi
from mdsdi.execution.comparison import Trials
from mdsdi.pipeline import datasets, planning
from mdsdi.pipeline.recommend import recommend_stage
from mdsdi.reporting.recommendation import recommend
from mdsdi.spec.runs import read_result
from tests.harness import ROOT
from tests.pictures import make_folder
from tests.projects import set_params


@pytest.fixture
def frozen(vit):
    return ["-S", f"frozen.arch={vit}", "-S", "frozen.steps=20", "-S", "frozen.lr=0.01"]


def test_compare_recommends_trains_on_all_domains_and_repeats_from_the_cache(cli, photos, vit, tmp_path):
    model = shutil.copytree(vit, tmp_path / "model")
    command = ["compare", photos, "--methods", "erm,mdsdi", "--seeds", "0", "--json", "--out", "out"]
    command += ["-S", f"frozen.arch={model}", "-S", "frozen.steps=20", "-S", "frozen.lr=0.01"]
    code, said, progress = cli(*command)
    found = json.loads(said)
    assert code == 0 and "20 of 20 runs to train" in progress
    assert {name: entry["accuracy"] for name, entry in found["methods"].items()} == {"erm": 100, "mdsdi": 100}
    assert (found["recommended"], found["model"]) == ("erm", str(tmp_path / "out/model"))
    assert read_result(Path("out/model")).sources == list("abcd")
    assert "no lead beyond noise over mdsdi" in Path("out/report.html").read_text()
    assert cli(*command)[1:] == (said, "88 images, 4 domains, 2 classes. 0 of 20 runs to train.\n")
    shutil.rmtree(model)
    assert mdsdi.load("out/model").predict([photos / "a/dog/0.png"]).argmax() == 1


def test_the_estimate_for_a_new_site_is_not_what_the_choice_was_made_on():
    def run(accuracy=0, **by_domain):
        return SimpleNamespace(status="finished", test_accuracy=accuracy, test_by_domain=by_domain)

    # `lucky` has the best average, all of it from site a. Without a, the others choose `steady`.
    accuracies = {"steady": dict.fromkeys("abcd", 70), "lucky": {"a": 100, "b": 65, "c": 65, "d": 65}}
    outer = {name: {site: [run(value)] for site, value in sites.items()} for name, sites in accuracies.items()}
    pairs = [frozenset((first, second)) for first in "abcd" for second in "abcd" if first < second]
    inner = {
        name: {pair: run(**{site: sites[site] for site in pair}) for pair in pairs}
        for name, sites in accuracies.items()
    }
    trials = Trials(SimpleNamespace(domains=dict.fromkeys("abcd")), outer, inner)
    found = recommend(trials)
    assert (found.recommended, found.methods["lucky"].accuracy, found.beaten) == ("lucky", 73.75, [])
    assert found.new_site["a"] == ("steady", 70) and found.estimate == 66.25
    outer["lucky"] = {site: [run(value)] for site, value in zip("abcd", (80, 81, 80, 79), strict=True)}
    assert recommend(replace(trials, outer=outer)).beaten == ["steady"]


def test_two_sites_leave_out_the_methods_that_need_more(cli, frozen, tmp_path):
    code, said, error = cli("compare", make_folder(tmp_path / "two", domains="ab"), "--seeds", "0", *frozen)
    assert code == 0 and "mdsdi is left out" in error and "Use erm: it is the only method that ran" in said


def test_the_profile_does_the_same_in_the_pipeline(cli, photos, vit):
    shutil.copy(ROOT / "params.yaml", "params.yaml")
    set_params(Path(), frozen={"arch": str(vit), "steps": 20})
    assert cli("profile", "compare", "--datasets", f"own={photos}", "--methods", "erm", "--seeds", "0")[0] == 0
    assert 'mdsdi_recommendations: ["own"]' in Path("data/inputs/stages.yaml").read_text()
    planning.plan()
    datasets.download("own")
    recommend_stage("own")
    assert json.loads(Path("data/recommended/own/comparison.json").read_text())["recommended"] == "erm"
    assert mdsdi.load("data/recommended/own/model").classes == ["cat", "dog"]


def test_python_gives_data_frames(cli, photos, vit):
    import torch

    settings, state = {"frozen.arch": str(vit), "frozen": {"steps": 20, "lr": 0.01}}, torch.get_rng_state()
    trained = mdsdi.train(photos, "run", ["b", "a"], "coral", frozen=True, settings=settings)
    assert trained.loc["coral", ["test_accuracy(a)", "test_accuracy(b)"]].tolist() == [100, 100]
    assert read_result(Path("run")).sources == ["c", "d"] and torch.equal(state, torch.get_rng_state())
    compared = mdsdi.compare(photos, "out", ["erm"], [0], settings=settings)
    assert compared.loc["erm", "recommended"] and compared.attrs["model"] == "out/model"
    assert mdsdi.evaluate("run", photos)["accuracy"].to_dict() == dict.fromkeys([*"abcd", "(all)"], 100)


def test_a_long_run_first_says_its_cost_and_the_quicker_way(cli, photos, monkeypatch):
    monkeypatch.setattr("mdsdi.training.stopwatch.Stopwatch._measure", lambda *_: (0.5, 0.1))
    monkeypatch.setattr("mdsdi.commands.train._train_with_progress", lambda job: exit(3))
    code, _, error = cli("train", "--data", photos, "--out", "out", "-S", "resnet.weights=none")
    # 5,000 steps of 4 × 32 images, at half a second each
    assert code == 3 and "about 3.7 days" in error and "mdsdi train --frozen" in error
