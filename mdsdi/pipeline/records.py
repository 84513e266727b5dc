"""The stage `records`: judge the runs of records/ against the paper."""

import json

from mdsdi.reporting.evidence import Evidence
from mdsdi.reporting.recorded import recorded_metrics
from mdsdi.reporting.run_records import records_in
from mdsdi.spec.paths import METRICS, RECORDED_CELLS, RECORDS
from mdsdi.spec.records import write_record
from mdsdi.util.files import write_file


def records() -> None:
    found = records_in(RECORDS)
    evidence = Evidence.of(found)
    cells = evidence.cells
    write_record(RECORDED_CELLS, "results", evidence)
    write_file(METRICS / "records.json", json.dumps(recorded_metrics(cells), indent=1) + "\n")
    print(f"{RECORDS}/ holds {len(found):,} runs, which give {len(cells):,} of the paper's cells.")
