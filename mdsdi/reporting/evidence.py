"""All that records/ shows, as the report's opening: the conclusion, each cell's outcome, and the tables."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from mdsdi.errors import listed
from mdsdi.pages.escaping import markdown_text
from mdsdi.pages.tables import Table
from mdsdi.reporting import claims
from mdsdi.reporting.comparability import PAPER_STEPS
from mdsdi.reporting.conclusion import conclusion
from mdsdi.reporting.further_runs import FurtherRow, further_rows, further_table
from mdsdi.reporting.recorded import (
    NOT_REPRODUCED,
    OUTCOMES,
    REPRODUCED,
    UNDECIDED,
    RecordedCell,
    recorded_cells,
    recorded_table,
)
from mdsdi.reporting.run_records import RunRecord


@dataclass(frozen=True)
class Evidence:
    """What the stage `records` writes."""

    cells: list[RecordedCell] = field(default_factory=list)
    further: list[FurtherRow] = field(default_factory=list)

    @classmethod
    def of(cls, records: Iterable[RunRecord]) -> "Evidence":
        records = list(records)
        return cls(recorded_cells(records), further_rows(records))

    @property
    def conclusion(self) -> str:
        return conclusion(self.cells, self.further)

    @property
    def tables(self) -> list[Table]:
        leads = claims.claims_table(claims.claims_in(self.cells))
        return [table for table in (leads, recorded_table(self.cells), further_table(self.further)) if table.rows]

    @property
    def by_outcome(self) -> dict[str, list[str]]:
        """For each outcome, a line for each method and dataset, such as "ERM on Colored-MNIST: flip10, flip20"."""
        places: dict[str, dict[str, list[str]]] = {outcome: defaultdict(list) for outcome in OUTCOMES}
        tested = claims.claims_in(self.cells)
        for cell in self.cells:
            subject = f"{cell.label} on {cell.title}"
            if cell.steps != PAPER_STEPS:
                subject += f" after {cell.steps:,} steps"
            outcome, remark = _outcome(cell, [claim for claim in tested if claim.ours is cell])
            places[outcome][subject].append(f"{cell.test_env} ({remark})" if remark else cell.test_env)
        return {
            outcome: [f"{subject}: {', '.join(envs)}" for subject, envs in subjects.items()]
            for outcome, subjects in places.items()
        }

    def opening(self, chart: str) -> str:
        """As Markdown, above the picture at the path `chart`."""
        if not self.cells:
            return "# Recorded runs\n"
        parts = ["# What has been reproduced", markdown_text(self.conclusion), "Cell by cell:"]
        items = [
            f"- **{name}.** {markdown_text('; '.join(lines))}." for name, lines in self.by_outcome.items() if lines
        ]
        parts += ["\n".join(items), f"![Measured against published]({chart})\n"]
        return "\n\n".join(filter(None, parts))


def _outcome(cell: RecordedCell, its_claims: list[claims.Claim]) -> tuple[str, str]:
    """With a remark. A matching accuracy is not enough where the paper also claims a lead."""
    if cell.outcome == NOT_REPRODUCED:
        return NOT_REPRODUCED, f"{cell.mean:.1f} against {cell.published:.1f} published"
    if cell.outcome == REPRODUCED:
        if rivals := [claim.rival.label for claim in its_claims if claim.verdict in (claims.ABSENT, claims.REVERSED)]:
            return NOT_REPRODUCED, f"the accuracy matches, but not the lead over {listed(rivals)}"
        if rivals := [claim.rival.label for claim in its_claims if claim.verdict == claims.UNDECIDED]:
            return UNDECIDED, f"the accuracy matches, but the lead over {listed(rivals)} is undecided"
    return cell.outcome, ""
