"""The stages `tables`, `figures` and `report`."""

import json

from mdsdi.errors import warn
from mdsdi.planning.stage_plans import read_plan
from mdsdi.reporting.evidence import Evidence
from mdsdi.reporting.recorded import CHART_FILE
from mdsdi.reporting.results import RESULTS_FILE, DatasetResults
from mdsdi.reporting.study import ReportPlan, Study
from mdsdi.spec.paths import METRICS, RECORDED_CELLS, RESULTS
from mdsdi.spec.records import read_record
from mdsdi.util.files import atomic, write_file


def _study() -> Study:
    plan = read_plan("report", ReportPlan)
    return Study(
        plan, [read_record(RESULTS / name / RESULTS_FILE, "results", DatasetResults) for name in plan.datasets]
    )


def _evidence() -> Evidence:
    """There is none under a dvc.yaml from before the stage `records`."""
    return read_record(RECORDED_CELLS, "results", Evidence) if RECORDED_CELLS.exists() else Evidence()


def tables() -> None:
    from mdsdi.reporting import formats, plots
    from mdsdi.reporting.captions import mixed_versions
    from mdsdi.reporting.headline import measured_summary
    from mdsdi.reporting.paper_tables import all_tables
    from mdsdi.reporting.summary import metrics, winning_commands

    study = _study()
    evidence = _evidence()
    made = formats.files(all_tables(study), evidence.tables, evidence.opening(f"../figures/{CHART_FILE}"))
    for note in mixed_versions([study.cell(d, row, env) for d, row, env in study.places()]):
        warn(note)
    with atomic(METRICS / "tables") as folder:
        for name, text in made.items():
            write_file(folder / name, text)
        if commands := winning_commands(study):
            write_file(folder / "winners.sh", commands)
    with atomic(METRICS / "plots") as folder:
        for name, text in plots.files(study).items():
            write_file(folder / name, text)
    write_file(METRICS / "results.json", json.dumps(metrics(study), indent=1) + "\n")
    write_file(METRICS / "summary.json", json.dumps(measured_summary(study, evidence.cells), indent=1) + "\n")
    print(f"Wrote {METRICS / 'tables/README.md'}, with each table also as LaTeX and CSV.")


def figures() -> None:
    from mdsdi.reporting.figures import draw_all

    with atomic(METRICS / "figures") as folder:
        draw_all(_study(), RESULTS, folder, _evidence().charted)


def report() -> None:
    from mdsdi.reporting.html import render_report

    write_file(METRICS / "report.html", render_report(_study(), METRICS / "figures", _evidence()))
    print(f"Wrote {METRICS / 'report.html'}.")
