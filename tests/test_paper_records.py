"""The committed runs at the paper's budget, and what the docs say of them."""

import pytest

from tests.harness import ROOT


def table_rows(text):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line.startswith("|")]


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_a_page_quotes_every_cell_as_the_records_give_it(cli, page):
    code, said, error = cli("runs", "tables", ROOT / "records")
    assert code == 0 and "NOT THE PAPER'S BUDGET" not in said, error
    held_out = {folder.name for folder in (ROOT / "records").glob("*/*")}
    judged = [row for row in table_rows(said) if len(row) == 6 and row[1] in held_out and " ± " in row[2]]
    expected = {(row[1], row[0].split("-Meta DS")[0], row[2], row[3], row[5].split(" (")[0]) for row in judged}
    quoted = {tuple(row[1:]) for row in table_rows((ROOT / page).read_text()) if len(row) == 6 and row[1] in held_out}
    assert len(expected) >= 5 and quoted == expected
