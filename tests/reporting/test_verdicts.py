"""The verdict against a published cell, and the cells of records/."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from mdsdi.errors import UserError
from mdsdi.pipeline.records import records
from mdsdi.reporting import formats, html
from mdsdi.reporting.evidence import Evidence
from mdsdi.reporting.paper_tables import all_tables
from mdsdi.reporting.published import Published, published_span
from mdsdi.reporting.recorded import CHART_FILE, recorded_cells, recorded_metrics, recorded_table
from mdsdi.reporting.run_records import records_in
from mdsdi.reporting.verdicts import judge
from mdsdi.spec.records import write_json
from mdsdi.util.seeds import stream
from tests.harness import ROOT
from tests.reporting.test_tables import seeds, study

TRIALS = 4000
RECORDS = records_in(ROOT / "records")
ERM_ON_COLOURS = [record for record in RECORDS if (record.dataset.name, record.run.name) == ("colored_mnist", "erm")]


def share_called_different(seed_count, own_deviation, their_deviation, true_difference=0.0):
    """The paper's side is printed as the paper does: three seeds, the population deviation over √3, one decimal."""
    random = stream("verdicts", seed_count, own_deviation, their_deviation)
    calls = 0
    for _ in range(TRIALS):
        true_accuracy = random.uniform(60, 90)
        theirs = random.normal(true_accuracy, their_deviation, 3)
        printed = Published(round(theirs.mean(), 1), round(theirs.std() / np.sqrt(3), 1))
        ours = random.normal(true_accuracy + true_difference, own_deviation, seed_count)
        calls += judge(ours.tolist(), printed).verdict in ("above", "below")
    return calls / TRIALS


@pytest.mark.parametrize("seed_count", [1, 2, 3, 5])
@pytest.mark.parametrize("deviation", [0.05, 0.3, 1.5, 8])
def test_a_true_match_is_called_above_or_below_at_most_once_in_twenty(seed_count, deviation):
    assert share_called_different(seed_count, deviation, deviation) <= 0.05


def test_a_real_difference_is_found():
    assert share_called_different(3, 1, 1, true_difference=5) > 0.9


def test_the_interval_is_welchs_widened_by_the_papers_rounding():
    ours, theirs = [70.0, 75.0, 77.0], np.array([80.0, 82.0, 84.0])
    low, high = scipy.stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    found = judge(ours, Published(82, theirs.std() / np.sqrt(3)))
    assert found.interval == pytest.approx((low - 0.05, high + 0.05))


def test_an_interval_that_could_hold_every_method_is_inconclusive():
    span = published_span(2, "background_colored_mnist", "orange")
    assert span == pytest.approx(89.7 - 63.6)
    assert judge([56.8, 81.5, 61.4], Published(65.7, 4.6), span).verdict == "inconclusive"
    assert judge([88.8, 89.9, 90.4], Published(89.7, 0.8), span).verdict == "within the errors"
    assert judge([80.0], Published(80, None)).interval is None


def changed(record, **spec):
    result = replace(record.run.result, spec=replace(record.run.result.spec, **spec))
    return replace(record, key=record.key + "x", run=replace(record.run, result=result))


def test_a_shorter_run_has_its_own_line_with_its_budget_and_no_verdict():
    full = ERM_ON_COLOURS[0]
    short = changed(full, backbone=replace(full.run.result.spec.backbone, steps=150))
    cells = recorded_cells([short, full])
    assert [(cell.steps, cell.outcome) for cell in cells] == [(5000, "Reproduced"), (150, "No verdict")]
    assert cells[1].judgement.interval is None and "150 steps" in recorded_table(cells).notes[1]
    assert recorded_metrics(cells)["colored_mnist"]["erm"]["flip10"]["steps"] == 5000


def test_two_settings_of_one_seed_get_no_verdict():
    record = ERM_ON_COLOURS[0]
    other = changed(record, backbone=replace(record.run.result.spec.backbone, lr=0.5))
    assert [cell.outcome for cell in recorded_cells([record, other])] == ["No verdict"]


def test_the_report_and_the_tables_open_with_the_records_and_then_show_the_grid(tmp_path):
    evidence, grid = Evidence.of(RECORDS), study(seeds(80, 82, 84))
    write_json(tmp_path / "captions.json", "figures", {"captions": {}})
    (tmp_path / CHART_FILE).write_bytes(b"a chart")
    readme = formats.files(all_tables(grid), evidence.tables, evidence.opening(CHART_FILE))["README.md"]
    for page in (html.render_report(grid, tmp_path, evidence), readme):
        assert page.index("mDSDI does not reproduce") < page.index("lead over ERM") < page.index("73.2 ± 3.30")
        assert page.index("73.2 ± 3.30") < page.index("82.0 ± 1.15")
    assert "reproduce" not in html.render_report(grid, tmp_path, Evidence())


def test_the_contents_link_to_every_table_and_figure(tmp_path):
    evidence, grid = Evidence.of(RECORDS), study(seeds(80, 82, 84))
    write_json(tmp_path / "captions.json", "figures", {"captions": {"figure3-pacs.png": "Features."}})
    for name in (CHART_FILE, "figure3-pacs.png"):
        (tmp_path / name).write_bytes(b"a picture")
    contents, main = html.render_report(grid, tmp_path, evidence).split("</nav>")
    links = set(re.findall('href="#([^"]*)"', contents))
    assert links >= {"recorded.claims", "figure3-pacs", *(table.name for table in all_tables(grid) if table.ran)}
    assert links <= set(re.findall('id="([^"]*)"', main))


def test_the_stage_takes_an_absent_folder_and_refuses_an_edited_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records()
    assert json.loads(Path("metrics/records.json").read_text()) == {}
    shutil.copytree(ROOT / "records/rotated_mnist", "records")
    records()
    assert json.loads(Path("metrics/records.json").read_text())["rotated_mnist"]["erm"]["rot0"]["accuracy"] > 95
    file = next(Path("records").rglob("erm-*.json"))
    file.write_text(file.read_text().replace('"seed": 0', '"seed": 1'))
    with pytest.raises(UserError, match="checksum fails"):
        records()
