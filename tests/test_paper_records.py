"""The committed records, and what the docs say of them."""

from mdsdi.reporting.published import published
from mdsdi.reporting.recorded import NOT_COMPARABLE, recorded_cells
from mdsdi.reporting.run_records import records_in
from tests.harness import ROOT

CELLS = recorded_cells(records_in(ROOT / "records"))
JUDGED = [cell for cell in CELLS if cell.outcome != NOT_COMPARABLE]


def table_rows(text):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line.startswith("|")]


def as_quoted(cell):
    numbers = cell.published_text, cell.measured_text, cell.judgement.interval_text
    return cell.title, cell.test_env, cell.label, *numbers, cell.judgement.verdict


def test_the_results_page_quotes_each_verdict_as_the_records_give_it():
    verdicts = ("within the errors", "above", "below", "inconclusive")
    quoted = {tuple(row) for row in table_rows((ROOT / "docs/results.md").read_text()) if row[-1] in verdicts}
    assert quoted == set(map(as_quoted, JUDGED))


def test_it_gives_pacs_as_recorded_beside_the_published_row():
    rows = {row[0]: row[1:] for row in table_rows((ROOT / "docs/results.md").read_text())}
    domains = rows["PACS"]
    recorded = {cell.test_env: cell.measured_text for cell in CELLS if (cell.dataset, cell.steps) == ("pacs", 150)}
    assert len(recorded) == 5 and dict(zip(domains, rows["measured, 150 steps"], strict=True)) == recorded
    assert rows["published, 5,000 steps"] == [published("pacs", "erm", domain).text for domain in domains]


def test_the_command_prints_the_same_verdicts(cli):
    code, said, error = cli("runs", "tables", ROOT / "records")
    assert code == 0, error
    printed = {(row[3], row[5], row[6].split(" (")[0]) for row in table_rows(said) if len(row) == 7}
    papers = [cell for cell in JUDGED if not cell.variant_of]
    assert len(papers) >= 5 and {as_quoted(cell)[4:] for cell in papers} <= printed
