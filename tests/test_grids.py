"""Grids beyond the paper's: frozen features, a search for some rows, subsets of sources. Stages run in this process."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mdsdi.errors import UserError
from mdsdi.pipeline import datasets, evaluate, planning, publish, train
from mdsdi.planning.grid import plan_stages
from mdsdi.planning.params import load_config, parse_config
from mdsdi.planning.profiles import PROFILES
from mdsdi.spec.runs import read_result
from tests.harness import ROOT
from tests.projects import set_params


@pytest.fixture
def profile(cli):
    """Run `mdsdi profile` on the shipped params.yaml, and return what it said."""
    shutil.copy(ROOT / "params.yaml", ".")

    def run(*arguments):
        code, said, error = cli("profile", *arguments)
        assert code == 0, error
        return said

    return run


def rows_of(table):
    lines = Path(f"metrics/tables/{table}.md").read_text().splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")][2:]


def stages_of(**grid):
    return plan_stages(parse_config({"grid": {"datasets": ["pacs"], "methods": ["erm"], "seeds": [0], **grid}}))


@pytest.mark.slow
def test_a_frozen_grid_with_a_skipped_row_and_single_sources_reaches_its_tables(profile, photos, vit):
    options = ["--datasets", f"own={photos}", "--backbone", vit, "--seeds", 0, "--steps", 2]
    assert "arm needs pixels" in profile("frozen", "--methods", "erm,coral,arm", *options)
    set_params(Path(), grid={"test_envs": ["own/d", "own/from+a"]})
    planning.plan()
    datasets.download("own")
    datasets.split("own")
    for stage in plan_stages(load_config()):
        train.train(stage.id)
    evaluate.evaluate("own")
    publish.tables()

    assert Path("data/models/own/d/arm/skipped.txt").read_text() == "arm needs pixels.\n"
    assert rows_of("own-methods")[2] == ["ARM", "not run", "not run", "not run", "needs pixels", "needs pixels"]
    result = read_result(Path("data/models/own/from+a/erm/seed0"))
    expected = [f"{value:.1f}" for value in (*result.test_by_domain.values(), result.test_accuracy)]
    erm, coral, _ = rows_of("own-sources")
    assert result.sources == ["a"] and erm == ["ERM", "a", "source", *expected]
    assert coral[-1] == "needs 2 sources"
    cells = json.loads(Path("metrics/results.json").read_text())["own"]["erm"]["cells"]
    assert cells["from+a"]["validation_accuracy"] == round(result.validation_accuracy, 2) and "d" in cells
    readme = Path("metrics/tables/README.md").read_text()
    assert "needs pixels" in readme and "PAPER'S BUDGET" not in readme and "VLCS" not in readme
    assert not list(Path("metrics/tables").glob("table0[4-9]*"))


def test_the_profile_frozen_plans_every_method_and_searches_four(profile, vit):
    profile("frozen", "--datasets", "pacs", "--backbone", vit, "--seeds", 0, "--draws", 3)
    stages = {stage.name: stage for stage in plan_stages(load_config())}
    assert {name for name, stage in stages.items() if len(stage.runs) == 3} == {"erm", "coral", "swad", "mdsdi"}
    assert (stages["arm"].skipped, stages["mixstyle"].skipped) == ("needs pixels", "needs pixels")
    assert len(stages["probe"].runs) == 1 and load_config().report.under_test == "probe"
    assert [stages[name].runs[0].spec.settings["warmup"] for name in ("irm", "eqrm")] == [20, 100]


@pytest.mark.parametrize("name", ["quick", "digits", "paper", "modern", "frozen"])
def test_a_profile_that_sets_mdsdi_against_erm_has_the_control(name):
    assert {"erm", "erm_two_backbones", "mdsdi"} <= set(PROFILES[name].methods)


def test_a_warm_up_that_outlasts_the_budget_is_named(profile):
    assert "The warm-up of irm outlasts" in profile("quick", "--methods", "erm,irm")
    assert "warm-up" not in profile("quick", "--methods", "erm,irm", "--scale-warmups")


def test_a_grid_in_which_nothing_can_run_is_refused():
    with pytest.raises(UserError, match="coral needs 2 sources"):
        stages_of(test_envs=["pacs/from+photo"], methods=["coral"])


def test_a_profile_keeps_frozen_features_or_says_that_it_does_not(profile, vit):
    options = ["--datasets", "pacs", "--methods", "erm"]
    profile("frozen", "--backbone", vit, *options)
    assert "frozen.steps = 200" in profile("quick", *options)
    assert "grid.photo_backbone was frozen, and is now resnet." in profile("paper", *options)


def test_sources_are_given_by_count_or_by_name(profile):
    def envs(sources):
        profile("paper", "--datasets", "pacs", "--methods", "erm", "--sources", sources)
        return load_config().grid.test_envs

    assert envs(1) == [f"pacs/from+{name}" for name in ("art_painting", "cartoon", "photo", "sketch")]
    assert len(envs(2)) == 6
    assert envs("sketch,photo") == ["pacs/from+photo+sketch"]
    assert plan_stages(load_config())[0].runs[0].spec.held_out == ["art_painting", "cartoon"]
    assert envs("photo,cartoon,sketch") == ["pacs/art_painting"]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"test_envs": ["pacs/from+foto"]}, "Did you mean 'photo'"),
        ({"test_envs": ["pacs/from+sketch+photo"]}, r"Write it as pacs/from\+photo\+sketch"),
        ({"test_envs": ["pacs/from+art_painting+cartoon+photo+sketch"]}, "leaves none to test on"),
        ({"test_envs": ["pacs/photo+sketch"]}, "name the sources"),
        ({"test_envs": ["pacs/photo"], "searched": ["emr"]}, "grid.searched names 'emr'"),
    ],
)
def test_a_mistake_in_the_grid_is_named(grid, message):
    with pytest.raises(UserError, match=message):
        stages_of(**grid)


SMALL_GRID = "quick --datasets rotated_mnist --methods erm,coral --seeds 0".split()


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ("--seeds 0,1,2,3,4", {"seeds": [0, 1, 2, 3, 4]}),
        ("--methods erm,irm", {"methods": ["erm", "irm"]}),
        ("--draws 3", {"draws": 3}),
        ("--steps 7", {}),
        (
            "--datasets rotated_mnist,background_colored_mnist",
            {
                "datasets": ["rotated_mnist", "background_colored_mnist"],
                "test_envs": ["rotated_mnist/rot0", "background_colored_mnist/orange"],
            },
        ),
    ],
)
def test_without_a_profile_only_what_the_options_name_changes(options, changed, profile):
    profile(*SMALL_GRID)
    set_params(Path(), grid={"test_envs": ["rotated_mnist/rot0"], "draws": 2}, small_convnet={"steps": 9})
    before = load_config()
    profile(*options.split())
    assert load_config().grid == replace(before.grid, **changed)
    assert load_config().small_convnet.steps == (7 if "--steps" in options else 9)


def test_a_profile_says_what_it_replaced_and_how_to_change_less(profile):
    profile(*SMALL_GRID)
    said = profile("quick", "--seeds", "0,1,2,3,4")
    assert "grid.methods was [erm, coral], and is now [erm, erm_two_backbones, mdsdi]." in said
    assert "grid.datasets was [rotated_mnist]" in said and "leave out `quick`" in said
