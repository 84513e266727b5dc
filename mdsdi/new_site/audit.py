"""A labelled dataset's likely faults, from its frozen features."""

import pandas as pd

from mdsdi.data.sketches import SketchFile
from mdsdi.linear.sample import Sample
from mdsdi.methods.shared.linear import unit_length
from mdsdi.new_site import audit_page
from mdsdi.new_site.embed import embed_dataset
from mdsdi.new_site.findings import audit_sample
from mdsdi.pages.results import ResultTable, with_summary
from mdsdi.spec.command_line import Changes, Place, optional_path
from mdsdi.util.outputs import Outputs
from mdsdi.util.progress import track

REPORT_FILE = "report.html"
FINDINGS_FILE = "findings.csv"


def audit(
    data: Place,
    out: Place | None = None,
    *,
    backbone: Place | None = None,
    settings: Changes = None,
    params: Place | None = None,
) -> ResultTable:
    """Rank a dataset's likely faults. Returns a row for each finding; `out` gets them, and a page of their pictures."""
    out = optional_path(out)
    if out:
        Outputs(out, "data audit", [data]).check((REPORT_FILE, FINDINGS_FILE))
    dataset, _, features = embed_dataset(data, backbone, settings, params)
    sample = Sample(unit_length(features), dataset.labels, dataset.domains)
    sketches = SketchFile()
    for row in track(range(len(features)), "Reading images", len(features)):
        sketches.add(dataset.picture(row))
    found = audit_page.NamedAudit(audit_sample(sample, dataset.groups, sketches.as_array()), dataset)
    lines = found.sentences()
    if out:
        lines += ["", f"The pictures are in {out / REPORT_FILE}, and the ranking in {out / FINDINGS_FILE}."]
        Outputs(out, "data audit").write({REPORT_FILE: found.as_page(), FINDINGS_FILE: found.as_csv()})
    return with_summary(pd.DataFrame(found.rows(), columns=audit_page.COLUMNS), found.as_json(), "\n".join(lines))
