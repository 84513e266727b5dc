"""A study's estimates as the cells of a table."""

from mdsdi.linear.stats import spread
from mdsdi.pages.tables import TableCell
from mdsdi.reporting.study import Estimate, Study


def method_heading(study: Study) -> str:
    return "Method (oracle selection)" if study.rule == "oracle" else "Method"


def number_cell(study: Study, estimate: Estimate, digits: int = 1) -> TableCell:
    if estimate.problem:
        return TableCell(estimate.problem, runs=estimate.runs, final=study.is_final(estimate.problem))
    error = spread(estimate.values, study.plan.report.spread)
    text = f"{estimate.mean:.{digits}f}" + ("" if error is None else f" ± {error:.2f}")
    if len(estimate.values) < len(study.plan.seeds):
        text += f" (n = {len(estimate.values)})"
    return TableCell(text, runs=estimate.runs, value=round(estimate.mean, digits))
