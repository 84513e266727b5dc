"""The verdicts on the paper's leads, the sentence that sums them up, and the metrics that DVC shows."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

from mdsdi.planning.grid import plan_stages
from mdsdi.planning.params import load_config
from mdsdi.reporting.claims import Claim, answer, claims_in, claims_table
from mdsdi.reporting.headline import measured_summary, published_summary
from mdsdi.reporting.recorded import recorded_cells
from mdsdi.reporting.summary import metrics
from mdsdi.reporting.verdicts import Judgement
from tests.harness import ROOT
from tests.reporting.test_tables import PACS, cell, run, study, table
from tests.reporting.test_verdicts import RECORDS
from tests.test_paper_records import table_rows

CELLS = recorded_cells(RECORDS)
[FLIP10] = [claim for claim in claims_in(CELLS) if claim.ours.test_env == "flip10"]  # the paper claims 1.7 points
ERM = [70.0, 75.0, 80.0]


def with_leads(*leads):
    rival = replace(FLIP10.rival, seeds=[0, 1, 2], accuracies=ERM)
    return Claim(replace(FLIP10.ours, seeds=[2, 1, 0], accuracies=list(np.add(ERM, leads))[::-1]), rival)


def keys(content, path=""):
    if not isinstance(content, dict):
        return [path]
    return [key for name, value in content.items() for key in keys(value, f"{path}.{name}".lstrip("."))]


@pytest.mark.parametrize(
    ("leads", "verdict"),
    [
        ((1.6, 1.7, 1.9), "holds"),
        ((0.4, 0.5, 0.6), "holds, but smaller"),
        ((-0.1, 0, 0.2), "not as claimed"),
        ((-1.0, -1.1, -1.2), "reversed"),
        ((-1, 1, 3), "undecided"),
    ],
)
def test_a_lead_is_judged_by_its_seeds_pairs(leads, verdict):
    claim = with_leads(*leads)
    assert claim.verdict == verdict
    assert claim.interval == pytest.approx(scipy.stats.ttest_1samp(leads, 0).confidence_interval())


def test_a_claim_needs_the_papers_budget_and_a_seed_in_common():
    for changes in ({"judgement": Judgement("not comparable: budget")}, {"seeds": [1]}):
        assert not claims_in([FLIP10.ours, replace(FLIP10.rival, **changes)])


@pytest.mark.parametrize(
    ("leads", "accuracy", "opening", "counts"),
    [
        ((1.6, 1.7, 1.9), "within the errors", "mDSDI reproduces so far", (2, 0, 0)),
        ((1.6, 1.7, 1.9), "below", "mDSDI reproduces in part", (1, 1, 0)),
        ((-1.0, -1.1, -1.2), "within the errors", "mDSDI does not reproduce", (1, 1, 0)),
        ((-1, 1, 3), "within the errors", "It is too early", (1, 0, 1)),
    ],
)
def test_the_answer_counts_the_rows_of_the_table_and_needs_a_lead(leads, accuracy, opening, counts):
    claim = with_leads(*leads)
    cells = [replace(claim.ours, judgement=Judgement(accuracy)), claim.rival]
    assert answer(cells).startswith(opening) and tuple(map(int, re.findall(r"\d+", answer(cells)))) == (2, *counts)
    assert [row[-1].text for row in claims_table(cells).rows] == [accuracy, claim.verdict]
    assert answer([claim.rival]) == ""


def test_the_readme_has_the_table_of_claims_as_the_records_give_it():
    quoted = table_rows((ROOT / "README.md").read_text())
    start = quoted.index(claims_table(CELLS).header) + 2
    expected = [[cell.text for cell in row] for row in claims_table(CELLS).rows]
    assert quoted[start : start + len(expected)] == expected


@pytest.mark.parametrize(("envs", "place"), [(PACS, "pacs"), (["photo"], "pacs/photo")])
def test_only_the_papers_budget_meets_a_published_figure(envs, place):
    for steps, budget, shared in ((5000, "paper_budget", 1), (200, "200_steps", 0)):
        runs = [run(80, env, steps=steps) for env in envs]
        measured = keys(measured_summary(study(runs)))
        assert measured == [f"{budget}.{place}.erm.accuracy", f"{budget}.{place}.erm.validation_accuracy"]
        planned = [(entry.name, entry.env, entry.result.spec) for entry in runs]
        printed = keys(published_summary(planned, []))
        assert printed == [f"paper_budget.{place}.erm.accuracy"] and len(set(printed) & set(measured)) == shared
        assert ("gap_to_paper" in metrics(study(runs))["pacs"]["erm"]["cells"]["photo"]) == bool(shared)
        assert (cell(table(study(runs), "table07-comparison"), "Difference") != "n/a") == bool(shared)


def test_the_default_grid_beside_the_paper_fits_on_one_screen():
    stages = plan_stages(load_config(ROOT / "params.yaml"))
    planned = [(stage.name, stage.env, entry.spec) for stage in stages for entry in stage.runs]
    printed = set(keys(published_summary(planned, CELLS)))
    measured = set(keys(json.loads((ROOT / "metrics/summary.json").read_text())))
    assert printed < measured and len(measured) < 40
    assert {key.partition(".")[0] for key in measured - printed} == {"200_steps"}
