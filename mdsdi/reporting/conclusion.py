"""What the records say of mDSDI, in the paragraph that opens the report."""

from collections import defaultdict
from collections.abc import Sequence

from mdsdi.reporting.claims import ABSENT, HOLDS, REVERSED, SMALLER, UNDECIDED, Claim, claims_in
from mdsdi.reporting.further_runs import FurtherRow, lead_text
from mdsdi.reporting.published import METHOD_TABLES
from mdsdi.reporting.recorded import NOT_COMPARABLE, NOT_REPRODUCED, REPRODUCED, RecordedCell
from mdsdi.reporting.verdicts import ABOVE, BELOW
from mdsdi.spec.catalogue import CATALOGUE

MOST_NAMED = 4
PHRASES = {
    HOLDS: "holds",
    SMALLER: "holds, but is smaller than claimed,",
    REVERSED: "is reversed",
    ABSENT: "falls short of the claim",
    UNDECIDED: "is undecided",
}


def conclusion(cells: Sequence[RecordedCell], further: Sequence[FurtherRow] = ()) -> str:
    """Empty if no run of mDSDI is the paper's."""
    ours = [cell for cell in cells if cell.method == "mdsdi" and cell.outcome != NOT_COMPARABLE]
    if not ours:
        return ""
    claims = claims_in(cells)
    ours_further = [row for row in further if row.method == "mdsdi"]
    on_photos = [row for row in ours_further if row.over_erm and not _is_of_digits(row)]
    sentences = [_advice(claims, on_photos)]
    for verdict, phrase in PHRASES.items():
        if leads := [_lead(claim) for claim in claims if claim.verdict == verdict]:
            sentences.append(f"Its lead {phrase} {_joined(leads)}.")
    for outcome, verb in ((REPRODUCED, "matches"), (NOT_REPRODUCED, "misses")):
        if places := [_accuracy(cell) for cell in ours if cell.outcome == outcome]:
            sentences.append(f"Its own accuracy {verb} the paper's {_joined(places)}.")
    sentences += _variants([cell for cell in cells if cell.variant_of == "mdsdi"])[:MOST_NAMED]
    sentences += _collapses(ours_further)
    sentences += _leads_on_photos(on_photos)[:MOST_NAMED]
    recorded = {cell.dataset for cell in ours}
    if absent := [CATALOGUE[dataset].title for dataset in METHOD_TABLES if dataset not in recorded]:
        sentences.append(f"It has no run at the paper's budget on {_joined(absent, len(absent), 'or')}.")
    return " ".join(sentences)


def _advice(claims: list[Claim], on_photos: list[FurtherRow]) -> str:
    held = [claim for claim in claims if claim.verdict in (HOLDS, SMALLER)]
    won = {claim.ours.title for claim in held if claim.rival.method == "erm"}
    ahead = set()
    for row in on_photos:
        leads = [lead for lead in (row.over_erm, row.over_control) if lead]
        if all(lead.testable and lead.low > 0 for lead in leads):
            won.add(row.title)
        if all(lead.difference > 0 for lead in leads):
            ahead.add(row.title)
    erm = "ERM, which trains one backbone and not two"
    if won:
        advice = f"On this evidence, mDSDI is worth trying in the place of ERM on data like {_joined(sorted(won))}."
    elif ahead:
        advice = (
            f"On this evidence, mDSDI is nowhere clearly better than {erm}. It is ahead within noise on "
            f"{_joined(sorted(ahead))}, so try it only on such images, and only with time to spare."
        )
    elif any(claim.rival.method == "erm" for claim in claims):
        advice = f"On this evidence, there is no case in which to pick mDSDI over {erm}."
    else:
        advice = "These records cannot say whether to pick mDSDI over ERM."
    return (
        f"{advice} Runs at the paper's budget test {len(claims)} of the leads that the paper claims, and confirm "
        f"{len(held) or 'none'}."
    )


def _lead(claim: Claim) -> str:
    figures = f"{claim.measured:+z.1f} in {_seeds(len(claim.leads))}, against {claim.published:+z.1f} published"
    return f"over {claim.rival.label} on {_place(claim.ours)} ({figures})"


def _seeds(count: int) -> str:
    return "1 seed" if count == 1 else f"{count} seeds"


def _variants(cells: list[RecordedCell]) -> list[str]:
    """A sentence for those that share a place, a number of seeds and a verdict."""
    scores = defaultdict(list)
    for cell in cells:
        verdict = cell.judgement.verdict
        relation = verdict if verdict in (ABOVE, BELOW) else "within noise of"
        scores[f"{_place(cell)} ({_seeds(len(cell.seeds))})", relation].append(f"{cell.mean:.1f} as {cell.method}")
    return [
        f"In variants on {place}, it scores {_joined(found)}, {relation} the paper's figure."
        for (place, relation), found in scores.items()
    ]


def _collapses(rows: list[FurtherRow]) -> list[str]:
    """Where features collapse, and the variants in which they were measured and never did."""
    titles = defaultdict(set)
    for row in rows:
        if row.collapses:
            titles[row.name].add(row.title)
    if not titles:
        return []
    places = [f"as {name} on {_joined(sorted(found))}" for name, found in titles.items()]
    sentences = [f"One of its two sets of features collapses {_joined(places)}."]
    if spared := sorted({row.name for row in rows if row.spreads and row.name not in titles}):
        sentences.append(f"Neither does as {_joined(spared, word='or')}.")
    return sentences


def _is_of_digits(row: FurtherRow) -> bool:
    return row.dataset in CATALOGUE and CATALOGUE[row.dataset].digits


def _under_its_name(row: FurtherRow) -> str:
    return "" if row.name == row.method else f" as {row.name}"


def _leads_on_photos(rows: list[FurtherRow]) -> list[str]:
    """A sentence for each dataset and budget."""
    leads = defaultdict(list)
    for row in rows:
        place = f"{row.title} ({row.steps:,} steps, {_seeds(len(row.balanced))})"
        leads[place].append(lead_text(row.over_erm) + _under_its_name(row))
    return [
        f"On {place}, its lead over ERM in balanced accuracy is {_joined(found)}." for place, found in leads.items()
    ]


def _accuracy(cell: RecordedCell) -> str:
    return f"on {_place(cell)} ({cell.mean:.1f} against {cell.published:.1f})"


def _place(cell: RecordedCell) -> str:
    return cell.title if CATALOGUE[cell.dataset].only_held_out else f"{cell.title}'s {cell.test_env}"


def _joined(parts: list[str], most: int = MOST_NAMED, word: str = "and") -> str:
    if len(parts) > most:
        parts = [*parts[:most], f"{len(parts) - most} more"]
    return f"{', '.join(parts[:-1])} {word} {parts[-1]}" if len(parts) > 1 else parts[0]
