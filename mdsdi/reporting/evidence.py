"""All that records/ shows, as the report's opening: the answer, the paper's claims, and the runs behind them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mdsdi.pages.escaping import markdown_text
from mdsdi.pages.tables import Table
from mdsdi.reporting.claims import answer, claims_table
from mdsdi.reporting.further_runs import FurtherRow, further_rows, further_table
from mdsdi.reporting.recorded import RecordedCell, recorded_cells, recorded_table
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
    def answer(self) -> str:
        return answer(self.cells)

    @property
    def charted(self) -> list[RecordedCell]:
        """The cells that the paper ran too, which leaves out variants."""
        return [cell for cell in self.cells if not cell.variant_of]

    @property
    def tables(self) -> list[Table]:
        tables = claims_table(self.cells), recorded_table(self.cells), further_table(self.further)
        return [table for table in tables if table.rows]

    def opening(self, chart: str) -> str:
        """As Markdown, with the picture at the path `chart`."""
        if not self.charted:
            return "# Recorded runs\n"
        parts = ["# Does the paper reproduce?", markdown_text(self.answer), f"![Measured against published]({chart})\n"]
        return "\n\n".join(filter(None, parts))
