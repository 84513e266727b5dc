"""A table, before it takes any format."""

from dataclasses import dataclass, field

from mdsdi.evaluation.results import ScoredRun
from mdsdi.reporting.statistics import spread
from mdsdi.reporting.study import Estimate, Study


@dataclass(frozen=True)
class TableCell:
    """`text` is plain; each format escapes it. `runs` are those behind it, and `value` its mean, if it has one.

    A `final` cell has no value and never will, as its text explains.
    """

    text: str
    bold: bool = False
    runs: list[ScoredRun] = field(default_factory=list)
    value: float | None = None
    final: bool = False

    @property
    def competes(self) -> bool:
        """Whether it may be called the best of its column. A run that saw the held-out images may not."""
        return self.value is not None and not any(run.is_adapted for run in self.runs)


@dataclass(frozen=True)
class Table:
    """`name` is its files' stem. The first `labels` columns are text, and the rest numbers."""

    name: str
    title: str
    caption: str
    header: list[str]
    rows: list[list[TableCell]]
    notes: list[str] = field(default_factory=list)
    labels: int = 1
    ran: bool = True
    detail: bool = False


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
