"""Tables that the paper does not print: tests, the worst domain, classes, the probe, the swapped background."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mdsdi.data.digits import SWAPPED_CLASS
from mdsdi.evaluation.results import ScoredRun
from mdsdi.evaluation.selection import by_tie_rules
from mdsdi.reporting.captions import provenance
from mdsdi.reporting.cells import Table, TableCell, method_heading, number_cell
from mdsdi.reporting.later_papers import beside_later_papers
from mdsdi.reporting.statistics import tests_against
from mdsdi.reporting.study import Estimate, MethodRow, Study, averaged


def tables(study: Study) -> list[Table]:
    made = [_significance(study), beside_later_papers(study)]
    for dataset in () if study.plan.foreign else study.results:
        made += [
            make(study, dataset) for make in (_beyond_the_mean, _per_class, _probe, _swapped_background, _tie_rules)
        ]
    return [table for table in made if table.rows]


def _table(
    study: Study,
    name: str,
    title: str,
    what: str,
    header: list[str],
    rows: list[list[TableCell]],
    rule: str | None = None,
) -> Table:
    runs = [run for cells in rows for cell in cells for run in cell.runs]
    return Table(name, title, f"{what} {provenance(study, runs, rule)}", header, rows, detail=True)


def _significance(study: Study) -> Table:
    rows = study.rows()

    def complete(units: list[Callable[[MethodRow], Estimate]]) -> list[dict[MethodRow, Estimate]]:
        found = [{row: unit(row) for row in rows} for unit in units]
        return [unit for unit in found if not any(estimate.problem for estimate in unit.values())]

    over, units = "datasets", complete([partial(study.average, dataset) for dataset in study.results])
    if len(units) < 2:
        cells = [
            partial(study.cell, dataset, test_env=env) for dataset in study.results for env in study.test_envs(dataset)
        ]
        over, units = "held-out domains, which share training data and so are not independent", complete(list(cells))
    lines = []
    if len(rows) > 1 and len(units) > 1:
        scores = {row.name: [unit[row].mean for unit in units] for row in rows}
        reference = "mdsdi" if "mdsdi" in scores else max(scores, key=lambda name: sum(scores[name]))
        for name, test in tests_against(reference, scores).items():
            runs = [run for unit in units for run in unit[MethodRow(name)].runs + unit[MethodRow(reference)].runs]
            numbers = [f"{test.low:+z.1f} to {test.high:+z.1f}", f"{test.p:.3f}", f"{test.holm_p:.3f}", str(test.pairs)]
            label = TableCell(f"{study.label(MethodRow(reference))} minus {study.label(MethodRow(name))}")
            lines.append([label, TableCell(f"{test.difference:+z.1f}", runs=runs), *map(TableCell, numbers)])
    what = f"Two-sided t-tests of held-out accuracy, paired over {over}. The intervals are not corrected."
    header = [method_heading(study), "Difference", "95% interval", "p", "Holm's p", "Pairs"]
    return _table(study, "significance", "Paired tests", what, header, lines)


def _beyond_the_mean(study: Study, dataset: str) -> Table:
    def validation(run: ScoredRun) -> float:
        return run.result.validation_at(run.scores[study.rule].step).accuracy

    lines = []
    for row in study.rows_with_runs(dataset):
        mean = study.average(dataset, row)
        worst = number_cell(study, mean)
        if not mean.problem:
            cells = {title: study.cell(dataset, row, env) for env, title in study.test_envs(dataset).items()}
            domain = min(cells, key=lambda title: cells[title].mean)
            worst = number_cell(study, cells[domain])
            worst = replace(worst, text=f"{worst.text} ({domain})")
        others = (
            study.average(dataset, row, lambda run: run.scores[study.rule].balanced),
            study.average(dataset, row, rule="last"),
            study.average(dataset, row, validation),
        )
        lines.append(
            [
                TableCell(study.label(row)),
                number_cell(study, mean),
                worst,
                *(number_cell(study, other) for other in others),
            ]
        )
    header = [method_heading(study), "Held-out", "Worst domain", "Balanced", "Last step", "Source validation"]
    what = "Accuracy (%), averaged over held-out domains. Balanced is the mean over classes."
    return _table(study, f"{dataset}-summary", f"{study.title(dataset)}: beyond the mean", what, header, lines)


def _where_measured(
    study: Study, dataset: str, row: MethodRow, measure: Callable[[ScoredRun], float | None], rule: str
) -> Estimate:
    """The average over held-out domains, leaving out those on which the measure has no meaning."""
    cells = [study.cell(dataset, row, env, measure, rule) for env in study.test_envs(dataset)]
    return averaged([cell for cell in cells if cell.problem != "n/a"] or cells)


def _per_class(study: Study, dataset: str) -> Table:
    rows = study.rows_with_runs(dataset)

    def of_class(index: int, row: MethodRow) -> TableCell:
        return number_cell(
            study, _where_measured(study, dataset, row, lambda run: run.scores[study.rule].per_class[index], study.rule)
        )

    classes = study.results[dataset].info.classes
    lines = [[TableCell(name), *(of_class(index, row) for row in rows)] for index, name in enumerate(classes)]
    header = [method_heading(study).replace("Method", "Class"), *(study.label(row) for row in rows)]
    what = "Accuracy (%) of each class, averaged over the held-out domains that have it."
    return _table(study, f"{dataset}-classes", f"{study.title(dataset)}: by class", what, header, lines)


def _probe(study: Study, dataset: str) -> Table:
    runs = study.results[dataset].runs
    names = sorted({name for run in runs for name in run.probe}, key=lambda name: (name == "correlation", name))

    def measured(row: MethodRow, name: str) -> TableCell:
        estimate = _where_measured(study, dataset, row, lambda run: run.probe.get(name), "validation")
        return number_cell(study, estimate, digits=2 if name == "correlation" else 1)

    chance = TableCell(f"{100 / len(runs[0].result.sources):.1f}")
    lines = [
        [TableCell(study.label(row)), chance, *(measured(row, name) for name in names)]
        for row in study.rows_with_runs(dataset)
        if any(run.probe for run in runs if run.name == row.name)
    ]
    header = ["Method", "Chance", *("Mean |r|" if name == "correlation" else f"Domain from {name}" for name in names)]
    what = (
        "Balanced accuracy (%) of a fresh linear probe for the source domain, on validation images, and the mean "
        "absolute correlation between the two sets of features. The paper's claim: Z_I near chance, Z_S high, |r| low."
    )
    return _table(
        study, f"{dataset}-probe", f"{study.title(dataset)}: what the features know", what, header, lines, "validation"
    )


def _swapped_background(study: Study, dataset: str) -> Table:
    def own(run: ScoredRun) -> float | None:
        return run.scores["validation"].per_class[SWAPPED_CLASS]

    def change(run: ScoredRun) -> float | None:
        before = own(run)
        return None if before is None or run.swapped_accuracy is None else run.swapped_accuracy - before

    lines = []
    if any(run.swapped_accuracy is not None for run in study.results[dataset].runs):
        for row in study.rows_with_runs(dataset):
            estimates = [
                study.average(dataset, row, m, "validation") for m in (own, lambda run: run.swapped_accuracy, change)
            ]
            lines.append([TableCell(study.label(row)), *(number_cell(study, estimate) for estimate in estimates)])
    what = (
        "Accuracy (%) on the held-out ones, on their own background and on that of the blue source's twos. "
        "Published for mDSDI: a loss of about 40."
    )
    header = ["Method", "Own background", "Swapped", "Change"]
    return _table(study, "swapped-background", "Appendix B.1: a swapped background", what, header, lines, "validation")


def _tie_rules(study: Study, dataset: str) -> Table:
    traced = [run for run in study.results[dataset].runs if run.result.spec.oracle and run.scores]
    rules = list(by_tie_rules(traced[0].result.history)) if traced else []

    def held_out(rule: str, run: ScoredRun) -> float | None:
        return by_tie_rules(run.result.history)[rule].held_out_accuracy

    lines = [
        [
            TableCell(study.label(row)),
            *(number_cell(study, study.average(dataset, row, partial(held_out, rule), "validation")) for rule in rules),
        ]
        for row in study.rows_with_runs(dataset)
        if any(run.name == row.name for run in traced)
    ]
    what = (
        "Held-out accuracy (%) by the rule that breaks ties in validation accuracy. The released code ignores accuracy "
        "and takes the lowest validation loss. For diagnosis: no rule may be chosen by this table."
    )
    return _table(study, f"{dataset}-ties", f"{study.title(dataset)}: breaking ties", what, ["Method", *rules], lines)
