"""The cells that records/ shares with the paper, each judged. They never enter a table of the user's own grid."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from mdsdi.linear.stats import spread
from mdsdi.pages.tables import Table, TableCell
from mdsdi.reporting.captions import budget_text
from mdsdi.reporting.comparability import judgement
from mdsdi.reporting.published import AVERAGE, Published, published, published_span, table_with
from mdsdi.reporting.results import DatasetResults, ScoredRun
from mdsdi.reporting.run_records import RunRecord
from mdsdi.reporting.study import Estimate, MethodRow, ReportPlan, Study, budget
from mdsdi.reporting.verdicts import ABOVE, BELOW, INCONCLUSIVE, PAPER_SEEDS, WITHIN, Judgement
from mdsdi.spec.config import Report

REPRODUCED = "Reproduced"
NOT_REPRODUCED = "Not reproduced"
UNDECIDED = "Undecided"
NOT_COMPARABLE = "No verdict"
CHART_FILE = "records.png"
OUTCOME_OF_VERDICT = {WITHIN: REPRODUCED, ABOVE: NOT_REPRODUCED, BELOW: NOT_REPRODUCED, INCONCLUSIVE: UNDECIDED}


@dataclass(frozen=True)
class RecordedCell:
    """`test_env` may be AVERAGE. `accuracies` has one for each of `seeds`, and `budget` says how they were trained.

    `method` is the row's name. A variant's cell is judged against the figure of the method that it is a `variant_of`.
    """

    dataset: str
    title: str
    method: str
    test_env: str
    published: float
    published_spread: float | None
    seeds: list[int]
    accuracies: list[float]
    steps: int
    budget: str
    judgement: Judgement
    variant_of: str = ""

    @property
    def label(self) -> str:
        return MethodRow(self.method).label

    @property
    def mean(self) -> float:
        return sum(self.accuracies) / len(self.accuracies)

    @property
    def error(self) -> float | None:
        return spread(self.accuracies, "standard_error")

    @property
    def outcome(self) -> str:
        return OUTCOME_OF_VERDICT.get(self.judgement.verdict, NOT_COMPARABLE)

    @property
    def measured_text(self) -> str:
        error = "" if self.error is None else f" ± {self.error:.2f}"
        seeds = "" if len(self.accuracies) == PAPER_SEEDS else f" (n = {len(self.accuracies)})"
        return f"{self.mean:.1f}{error}{seeds}"

    @property
    def published_text(self) -> str:
        return Published(self.published, self.published_spread).text


def recorded_cells(records: Iterable[RunRecord]) -> list[RecordedCell]:
    """Runs on other images or with another budget make lines of their own. Those with a verdict come first.

    A variant has a line only if it has a verdict.
    """
    groups: dict[tuple[object, ...], dict[str, RunRecord]] = defaultdict(dict)
    for record in records:
        run = record.run
        info = record.dataset
        if table_with(info.name, _as_published(run), run.env):
            groups[info.name, info.fingerprint, run.name, budget(run.result.spec.backbone)][record.key] = record
    cells = [cell for group in groups.values() for cell in _cells_of(list(group.values()))]
    cells = [cell for cell in cells if not (cell.variant_of and cell.outcome == NOT_COMPARABLE)]
    return sorted(cells, key=lambda cell: (cell.outcome == NOT_COMPARABLE, cell.dataset, cell.label.lower()))


def _as_published(run: ScoredRun) -> str:
    """The method whose published figure a run stands against. The paper does not say which trainer gave mDSDI's."""
    name = run.result.spec.wrapped_name
    return "mdsdi" if name == "mdsdi_domainbed" else name


def study_of_row(records: list[RunRecord]) -> Study:
    """The records share their name, dataset and budget."""
    info = records[0].dataset
    runs = [replace(record.run, ablation=False) for record in records]
    seeds = sorted({run.seed for run in runs})
    plan = ReportPlan("records", [info.name], [runs[0].name], [], seeds, 1, Report(), {}, {}, "", uneven_seeds=True)
    return Study(plan, [DatasetResults(info, runs)])


def has_two_settings(records: list[RunRecord], chosen: list[ScoredRun]) -> bool:
    """Choosing among several settings of one seed would be a search that nobody declared."""
    counts = Counter((record.run.env, record.run.seed, record.run.draw) for record in records)
    return any(counts[run.env, run.seed, run.draw] > 1 for run in chosen)


def _cells_of(records: list[RunRecord]) -> Iterator[RecordedCell]:
    """Of one method, dataset and budget: each held-out domain that has a value, and their average."""
    study = study_of_row(records)
    dataset = records[0].dataset.name
    row = MethodRow(records[0].run.name)
    estimates = {env: study.cell(dataset, row, env) for env in study.test_envs(dataset)}
    if len(estimates) > 1:
        estimates[AVERAGE] = study.average(dataset, row)
    for env, estimate in estimates.items():
        if estimate.by_seed:
            cell = _cell(study, estimate, env)
            if has_two_settings(records, estimate.runs):
                cell = replace(cell, judgement=Judgement("not comparable: mixed settings"))
            yield cell


def _cell(study: Study, estimate: Estimate, test_env: str) -> RecordedCell:
    run = estimate.runs[0]
    dataset = run.result.spec.dataset
    method = _as_published(run)
    number = table_with(dataset, method, test_env)
    printed = published(dataset, method, test_env, number)
    assert number and printed
    return RecordedCell(
        dataset=dataset,
        title=study.title(dataset),
        method=run.name,
        test_env=test_env,
        published=printed.accuracy,
        published_spread=printed.spread,
        seeds=list(estimate.by_seed),
        accuracies=estimate.values,
        steps=run.result.spec.backbone.steps,
        budget=budget_text(run.result.spec, searched=any(entry.draw for entry in estimate.runs)),
        judgement=judgement(study, estimate, printed, published_span(number, dataset, test_env)),
        variant_of="" if run.name == method else method,
    )


def recorded_table(cells: list[RecordedCell]) -> Table:
    rows = []
    budgets: dict[str, dict[str, None]] = defaultdict(dict)
    for cell in cells:
        texts = [cell.title, cell.test_env, cell.label, f"{cell.steps:,}", cell.published_text, cell.measured_text]
        difference = "n/a" if cell.outcome == NOT_COMPARABLE else f"{cell.mean - cell.published:+z.1f}"
        texts += [difference, cell.judgement.interval_text, cell.judgement.verdict]
        rows.append([TableCell(text) for text in texts])
        budgets[cell.budget][f"{cell.label} on {cell.title}" if cell.variant_of else cell.title] = None
    caption = (
        "From the runs in records/, not from this grid. Held-out accuracy (%), selected by source validation, ± the "
        f"standard error of {PAPER_SEEDS} seeds unless n is given. The interval is Welch's, of measured minus "
        f"published (Bui et al., 2021); under {PAPER_SEEDS} seeds it borrows the paper's spread."
    )
    header = "Dataset,Held out,Method,Steps,Published,Measured,Difference,95% interval,Verdict".split(",")
    notes = [f"{', '.join(titles)}: {text}." for text, titles in budgets.items()]
    return Table("records", "Recorded runs against the paper", caption, header, rows, notes, labels=3)


def recorded_metrics(cells: list[RecordedCell]) -> dict[str, Any]:
    """metrics/records.json. Of two lines for a cell, the first counts."""
    content: dict[str, Any] = {}
    for cell in cells:
        entry = {"accuracy": round(cell.mean, 2), "steps": cell.steps, "verdict": cell.judgement.verdict}
        content.setdefault(cell.dataset, {}).setdefault(cell.method, {}).setdefault(cell.test_env, entry)
    return content
