"""metrics/summary.json, which DVC shows, and its twin of published numbers.

Every key starts with its budget. Only the paper's has a twin, so `dvc metrics diff paper` never sets a shorter run
against a published figure. There are no lists, because DVC's diff drops them.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from mdsdi.reporting.captions import is_solved
from mdsdi.reporting.comparability import PAPER_STEPS, is_comparable
from mdsdi.reporting.published import published, published_average
from mdsdi.reporting.recorded import NOT_COMPARABLE, RecordedCell
from mdsdi.reporting.study import Estimate, MethodRow, Study
from mdsdi.reporting.summary import accuracy_key, validation_accuracy
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.runs import RunSpec

PAPER_BUDGET = "paper_budget"
Keyed = dict[tuple[str, ...], float]


def measured_summary(study: Study, recorded: Iterable[RecordedCell] = ()) -> dict[str, Any]:
    """A method's average on each dataset, or its cells while there is no average."""
    values = {_record_key(cell): round(cell.mean, 2) for cell in recorded if _is_the_papers(cell)}
    for dataset in study.results:
        for row in study.rows_with_runs(dataset):
            average = _measured(study, dataset, row, None)
            values |= average
            for env in study.source_envs(dataset) if average else study.envs(dataset):
                values |= _measured(study, dataset, row, env)
    return _nested(values)


def _measured(study: Study, dataset: str, row: MethodRow, env: str | None) -> Keyed:
    def estimate_of(*measure_and_rule: Any) -> Estimate:
        if env:
            return study.cell(dataset, row, env, *measure_and_rule)
        return study.average(dataset, row, *measure_and_rule)

    estimate = estimate_of()
    if estimate.problem:
        return {}
    key = _budget(study, estimate), f"{dataset}/{env}" if env else dataset, row.name
    values: Keyed = {(*key, accuracy_key(study)): round(estimate.mean, 2)}
    # Settings are chosen for methods, and an ablation only takes them over.
    if not row.ablation and (validation := validation_accuracy(estimate_of)) is not None:
        values[(*key, "validation_accuracy")] = validation
    return values


def _budget(study: Study, estimate: Estimate) -> str:
    if is_comparable(study, estimate.runs):
        return PAPER_BUDGET
    run = estimate.runs[0]
    backbone = run.result.spec.backbone
    name = "solved" if is_solved(run.result.spec) else f"{backbone.steps}_steps"
    if backbone.kind in ("frozen", "tuned"):
        name = f"{backbone.kind}_{name}"
    return f"{name}_saw_the_test_images" if run.is_adapted else name


def published_summary(planned: Iterable[tuple[str, str, RunSpec]], recorded: Iterable[RecordedCell]) -> dict[str, Any]:
    """`planned` has the row's name, the held-out domain and the spec of each run in the grid."""
    values = {_record_key(cell): cell.published for cell in recorded if _is_the_papers(cell)}
    envs = defaultdict(set)
    runs = [(name, env, spec) for name, env, spec in planned if spec.dataset in CATALOGUE]
    at_the_budget = [(name, env, spec) for name, env, spec in runs if spec.backbone.steps == PAPER_STEPS]
    # With nothing to set them against, a shorter grid's published cells still show, on lines of their own.
    for name, env, spec in at_the_budget if at_the_budget or values else runs:
        envs[spec.dataset, name].add(env)
    for (dataset, name), held_out in envs.items():
        if held_out >= set(CATALOGUE[dataset].test_envs):
            cells = {dataset: published_average(dataset, name)}
        else:
            cells = {f"{dataset}/{env}": published(dataset, name, env) for env in sorted(held_out)}
        values |= {(PAPER_BUDGET, place, name, "accuracy"): cell.accuracy for place, cell in cells.items() if cell}
    return _nested(values)


def _is_the_papers(cell: RecordedCell) -> bool:
    return cell.outcome != NOT_COMPARABLE and not cell.variant_of


def _record_key(cell: RecordedCell) -> tuple[str, ...]:
    seeds = "1_seed" if len(cell.seeds) == 1 else f"{len(cell.seeds)}_seeds"
    return f"{PAPER_BUDGET}_records", f"{cell.dataset}/{cell.test_env}", cell.method, seeds


def _nested(values: Keyed) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for (*path, last), value in values.items():
        branch = content
        for name in path:
            branch = branch.setdefault(name, {})
        branch[last] = value
    return content
