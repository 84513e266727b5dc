"""Records of variants, controls and the user's own images, in the report's opening."""

from dataclasses import replace

import pytest
import scipy.stats

from mdsdi.reporting import formats, html
from mdsdi.reporting.evidence import Evidence
from mdsdi.reporting.further_runs import further_rows, lead_text
from mdsdi.reporting.published import table_with
from mdsdi.reporting.run_records import RunRecord
from mdsdi.spec.records import read_record, write_json, write_record
from tests.reporting.test_tables import run, seeds, study
from tests.reporting.test_verdicts import RECORDS

SITES = {"north": 60.0, "south": 70.0, "west": 80.0}
INFO = study([run(80, "north", dataset="own")], {site: site for site in SITES}).results["own"].info
PAPERS = [record for record in RECORDS if table_with(record.dataset.name, record.run.name, record.run.env)]


def recorded(name, method, leads=(0, 0, 0), sites=SITES, probe=None, **backbone):
    """Three seeds. A site's balanced accuracy is its own, plus its lead, plus the seed. Plain accuracy is 5 higher."""
    records = []
    for site, lead in zip(sites, leads, strict=False):
        for seed in range(3):
            made = run(SITES[site] + lead + seed, site, seed, dataset="own", **backbone)
            score = made.scores["validation"]
            result = replace(made.result, spec=replace(made.result.spec, method=method))
            scores = {"validation": replace(score, accuracy=score.balanced + 5)}
            made = replace(made, name=name, result=result, scores=scores, probe=probe or {})
            records.append(RunRecord(f"{name}{site}{seed}{backbone}", INFO, made))
    return records


def by_name(*parts):
    return {row.name: row for row in further_rows(record for part in parts for record in part)}


def test_a_lead_is_paired_by_held_out_domain():
    control = recorded("erm_two_backbones", "erm_two_backbones", (1, 1, 1))
    ours = by_name(recorded("erm", "erm"), control, recorded("ours", "mdsdi", (1, 2, 6)))["ours"]
    assert (ours.balanced, ours.accuracy) == ([73, 74, 75], [78, 79, 80])
    for lead, pairs in ((ours.over_erm, [1, 2, 6]), (ours.over_control, [0, 1, 5])):
        assert (lead.low, lead.high) == pytest.approx(scipy.stats.ttest_1samp(pairs, 0).confidence_interval())


def test_with_one_domain_the_pairs_are_the_seeds_that_both_have():
    rows = by_name(recorded("erm", "erm")[1:], recorded("ours", "mdsdi", (2,), ["north"]))
    assert (rows["ours"].over_erm.pairs, rows["ours"].over_erm.difference) == (2, 2)


def test_a_lead_is_over_erm_itself_and_never_over_a_variant_or_another_budget():
    rows = by_name(
        recorded("erm", "erm"),
        recorded("erm_slow", "erm", (-9, -9, -9), lr=1e-6),
        recorded("slow", "mdsdi", (1, 1, 1), lr=1e-6),
        recorded("short", "mdsdi", steps=10),
    )
    leads = {name: lead_text(row.over_erm) for name, row in rows.items()}
    assert leads == {"erm": "", "erm_slow": "-9.0 (no spread)", "slow": "+1.0 (no spread)", "short": ""}


def test_two_settings_under_one_name_give_no_figure_and_no_lead():
    rows = by_name(recorded("erm", "erm"), recorded("erm", "erm", lr=0.5), recorded("ours", "mdsdi"))
    assert (rows["erm"].problem, rows["ours"].over_erm) == ("mixed settings", None)


def test_the_papers_own_cells_make_no_further_row():
    assert PAPERS and not further_rows(PAPERS)


@pytest.mark.parametrize(("spread", "has_collapsed"), [(0.1, True), (0.5, False)])
def test_a_collapse_is_named(spread, has_collapsed):
    evidence = Evidence.of(PAPERS + recorded("ours", "mdsdi", probe={"spread of Z_I": spread, "spread of Z_S": 1.0}))
    assert ("COLLAPSED in 9 of 9" in evidence.tables[-1].rows[0][-1].text) == has_collapsed


@pytest.mark.parametrize(("changes", "verdicts"), [({"lr": 1e-5}, ["below"]), ({"steps": 100}, [])])
def test_a_variant_meets_a_published_figure_only_at_the_papers_budget_and_tests_no_claim(changes, verdicts):
    [plain] = [record for record in PAPERS if (record.run.env, record.run.name) == ("rot0", "mdsdi")]
    spec = plain.run.result.spec
    result = replace(plain.run.result, spec=replace(spec, backbone=replace(spec.backbone, **changes)))
    evidence = Evidence.of([*PAPERS, replace(plain, key="other", run=replace(plain.run, name="mine", result=result))])
    assert [cell.judgement.verdict for cell in evidence.cells if cell.method == "mine"] == verdicts
    assert evidence.charted == Evidence.of(PAPERS).charted
    assert "mine" in [row.name for row in evidence.further]
    assert evidence.tables[0] == Evidence.of(PAPERS).tables[0]


def test_records_of_own_images_alone_reach_the_report_as_text(tmp_path):
    write_record(tmp_path / "stored.json", "results", Evidence.of(recorded("erm", "erm") + recorded("<b>", "mdsdi")))
    evidence = read_record(tmp_path / "stored.json", "results", Evidence)
    write_json(tmp_path / "captions.json", "figures", {"captions": {}})
    readme = formats.files([], evidence.tables, evidence.opening("chart.png"))["README.md"]
    for page in (html.render_report(study(seeds(80, 82, 84)), tmp_path, evidence), readme):
        assert "71.0 ± 0.58" in page and "reproduce?" not in page and "<b>" not in page.replace("\\<", "")
