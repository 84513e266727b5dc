"""The pipeline's report, in which each cell leads to its runs."""

import base64
import re
from dataclasses import asdict
from pathlib import Path

from mdsdi.pages.html import render
from mdsdi.pages.tables import Table
from mdsdi.reporting.captions import RULES
from mdsdi.reporting.evidence import Evidence
from mdsdi.reporting.paper_tables import all_tables, setting_text
from mdsdi.reporting.recorded import CHART_FILE
from mdsdi.reporting.results import ScoredRun, best_draw
from mdsdi.reporting.study import Study
from mdsdi.spec.records import read_json


def _settings(run: ScoredRun) -> str:
    spec = run.result.spec
    values = asdict(spec.backbone) | asdict(spec.training) | {f"{spec.method}.{k}": v for k, v in spec.settings.items()}
    return ", ".join(
        f"{key} {setting_text(value)}" for key, value in values.items() if value is not None and key != "architecture"
    )


def _run_lists(study: Study) -> dict[str, dict[str, dict[str, list[tuple[ScoredRun, bool]]]]]:
    """By dataset, method and held-out domain: each run, and whether it is its seed's winner."""
    lists: dict[str, dict[str, dict[str, list[tuple[ScoredRun, bool]]]]] = {}
    for dataset, results in study.results.items():
        searches: dict[tuple[str, str, int], dict[int, ScoredRun]] = {}
        for run in results.runs:
            searches.setdefault((run.name, run.env, run.seed), {})[run.draw] = run
        for (name, test_env, _), draws in searches.items():
            winner = best_draw(list(draws.values()), study.rule)
            entries = lists.setdefault(dataset, {}).setdefault(name, {}).setdefault(test_env, [])
            entries += [(run, run is winner) for run in draws.values()]
    return lists


def _verdicts(tables: list[Table]) -> dict[str, int]:
    verdicts = [row[-1].text for table in tables if table.name.endswith("-comparison") for row in table.rows]
    return {verdict: verdicts.count(verdict) for verdict in sorted(set(verdicts))}


def _encoded(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()


def _figure(file: Path, caption: str) -> dict[str, str]:
    title = re.sub(r"^figure(\d+)", r"Figure \1", file.stem).replace("-", " ")
    return {"name": file.stem, "title": title, "image": _encoded(file), "caption": caption}


def render_report(study: Study, figures_folder: Path, evidence: Evidence) -> str:
    captions = read_json(figures_folder / "captions.json", "figures")["captions"]
    figures = [_figure(figures_folder / name, caption) for name, caption in captions.items()]
    tables = all_tables(study)
    return render(
        "reporting/report",
        study=study,
        evidence=evidence,
        chart=_encoded(figures_folder / CHART_FILE) if evidence.charted else "",
        rule=RULES[study.rule],
        tables=tables,
        verdicts=_verdicts(tables),
        figures=figures,
        run_lists=_run_lists(study),
        settings=_settings,
    )
