"""A labelled dataset's likely faults, from its frozen features."""

from pathlib import Path

from mdsdi.commands.configuration import Changes
from mdsdi.commands.embed import embed_dataset
from mdsdi.data.sketches import SketchFile
from mdsdi.methods.shared.linear import unit_length
from mdsdi.reporting import audit_report
from mdsdi.sites.audit import audit_sample
from mdsdi.sites.sample import Sample
from mdsdi.util.outputs import Outputs
from mdsdi.util.progress import track

REPORT_FILE = "report.html"
FINDINGS_FILE = "findings.csv"


def audit(
    data: str, out: Path | None, backbone: str | None = None, changes: Changes = None, params: Path | None = None
) -> audit_report.NamedAudit:
    """`mdsdi data audit`. `out` gets the ranked findings, and a page of their pictures."""
    if out:
        Outputs(out, "data audit", [data]).check((REPORT_FILE, FINDINGS_FILE))
    dataset, _, features = embed_dataset(data, backbone, changes, params)
    sample = Sample(unit_length(features), dataset.labels, dataset.domains)
    sketches = SketchFile()
    for row in track(range(len(features)), "Reading images", len(features)):
        sketches.add(dataset.picture(row))
    found = audit_report.NamedAudit(audit_sample(sample, dataset.groups, sketches.as_array()), dataset)
    if out:
        Outputs(out, "data audit").write({REPORT_FILE: found.as_page(), FINDINGS_FILE: found.as_csv()})
    return found
