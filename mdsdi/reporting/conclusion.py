"""What the records say of mDSDI, in the paragraph that opens the report."""

from collections.abc import Sequence

from mdsdi.pages.escaping import markdown_text
from mdsdi.pages.tables import Table
from mdsdi.reporting.claims import ABSENT, HOLDS, REVERSED, SMALLER, UNDECIDED, Claim, claims_in, claims_table
from mdsdi.reporting.published import METHOD_TABLES
from mdsdi.reporting.recorded import (
    NOT_COMPARABLE,
    NOT_REPRODUCED,
    REPRODUCED,
    RecordedCell,
    by_outcome,
    recorded_table,
)
from mdsdi.spec.catalogue import CATALOGUE

MOST_NAMED = 4
PHRASES = {
    HOLDS: "holds",
    SMALLER: "holds, but is smaller than claimed,",
    REVERSED: "is reversed",
    ABSENT: "falls short of the claim",
    UNDECIDED: "is undecided",
}


def conclusion(cells: Sequence[RecordedCell]) -> str:
    """Empty if no run of mDSDI is the paper's."""
    ours = [cell for cell in cells if cell.method == "mdsdi" and cell.outcome != NOT_COMPARABLE]
    if not ours:
        return ""
    claims = claims_in(cells)
    sentences = [_advice(claims)]
    for verdict, phrase in PHRASES.items():
        if leads := [_lead(claim) for claim in claims if claim.verdict == verdict]:
            sentences.append(f"Its lead {phrase} {_joined(leads)}.")
    for outcome, verb in ((REPRODUCED, "matches"), (NOT_REPRODUCED, "misses")):
        if places := [_accuracy(cell) for cell in ours if cell.outcome == outcome]:
            sentences.append(f"Its own accuracy {verb} the paper's {_joined(places)}.")
    recorded = {cell.dataset for cell in ours}
    if absent := [CATALOGUE[dataset].title for dataset in METHOD_TABLES if dataset not in recorded]:
        sentences.append(f"It has no such run on {_joined(absent, len(absent), 'or')}.")
    return " ".join(sentences)


def _advice(claims: list[Claim]) -> str:
    held = [claim for claim in claims if claim.verdict in (HOLDS, SMALLER)]
    over_erm = sorted({claim.ours.title for claim in held if claim.rival.method == "erm"})
    advice = (
        "On this evidence, there is no case in which to pick mDSDI over ERM, which trains one backbone and not two."
    )
    if not any(claim.rival.method == "erm" for claim in claims):
        advice = "These records cannot say whether to pick mDSDI over ERM."
    if over_erm:
        advice = f"On this evidence, mDSDI is worth trying in the place of ERM on data like {_joined(over_erm)}."
    return (
        f"{advice} Runs at the paper's budget test {len(claims)} of the leads that it claims for mDSDI, and confirm "
        f"{len(held) or 'none'}."
    )


def _lead(claim: Claim) -> str:
    seeds = "1 seed" if len(claim.leads) == 1 else f"{len(claim.leads)} seeds"
    figures = f"{claim.measured:+z.1f} in {seeds}, against {claim.published:+z.1f} published"
    return f"over {claim.rival.label} on {_place(claim.ours)} ({figures})"


def _accuracy(cell: RecordedCell) -> str:
    return f"on {_place(cell)} ({cell.mean:.1f} against {cell.published:.1f})"


def _place(cell: RecordedCell) -> str:
    return cell.title if CATALOGUE[cell.dataset].only_held_out else f"{cell.title}'s {cell.test_env}"


def _joined(parts: list[str], most: int = MOST_NAMED, word: str = "and") -> str:
    if len(parts) > most:
        parts = [*parts[:most], f"{len(parts) - most} more"]
    return f"{', '.join(parts[:-1])} {word} {parts[-1]}" if len(parts) > 1 else parts[0]


def evidence_tables(cells: list[RecordedCell]) -> list[Table]:
    return [table for table in (claims_table(claims_in(cells)), recorded_table(cells)) if table.rows]


def opening(cells: list[RecordedCell], chart: str) -> str:
    """The conclusion and each cell's outcome as Markdown, above the picture at the path `chart`."""
    parts = ["# What has been reproduced", markdown_text(conclusion(cells)), "Cell by cell:"]
    items = [f"- **{name}.** {markdown_text('; '.join(lines))}." for name, lines in by_outcome(cells).items() if lines]
    parts += ["\n".join(items), f"![Measured against published]({chart})\n"]
    return "\n\n".join(filter(None, parts))
