"""A labelled dataset's likely faults, from its frozen features."""

from pathlib import Path

from mdsdi.commands.configuration import Changes
from mdsdi.commands.embed import embed_dataset
from mdsdi.methods.shared.linear import unit_length
from mdsdi.reporting import audit_report
from mdsdi.sites.audit import audit_sample
from mdsdi.sites.sample import Sample
from mdsdi.util.outputs import check_outputs, write_outputs

REPORT_FILE = "report.html"
FINDINGS_FILE = "findings.csv"


def audit(
    data: str, out: Path | None, backbone: str | None = None, changes: Changes = None, params: Path | None = None
) -> audit_report.NamedAudit:
    """`mdsdi data audit`. `out` gets the ranked findings, and a page of their pictures."""
    if out:
        check_outputs(out, (REPORT_FILE, FINDINGS_FILE))
    dataset, _, features = embed_dataset(data, backbone, changes, params)
    sample = Sample(unit_length(features), dataset.labels, dataset.domains)
    found = audit_report.NamedAudit(audit_sample(sample, dataset.groups), dataset)
    if out:
        write_outputs(out, {REPORT_FILE: found.as_page(), FINDINGS_FILE: found.as_csv()})
    return found
