"""What the paper claims for mDSDI, judged from recorded runs: its accuracies, and its leads, paired by seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from mdsdi.pages.tables import Table, TableCell
from mdsdi.reporting.recorded import NOT_COMPARABLE, RecordedCell
from mdsdi.reporting.verdicts import ABOVE, BELOW, PAPER_SEEDS, ROUNDING, WITHIN, lead_margin

HOLDS = "holds"
SMALLER = "holds, but smaller"
ABSENT = "not as claimed"
REVERSED = "reversed"
UNDECIDED = "undecided"


@dataclass(frozen=True)
class Claim:
    """The paper prints `ours`, which is mDSDI, above `rival` in one column."""

    ours: RecordedCell
    rival: RecordedCell

    @property
    def published(self) -> float:
        return self.ours.published - self.rival.published

    @property
    def leads(self) -> list[float]:
        """One for each seed that both have."""
        theirs = dict(zip(self.rival.seeds, self.rival.accuracies, strict=True))
        ours = zip(self.ours.seeds, self.ours.accuracies, strict=True)
        return [accuracy - theirs[seed] for seed, accuracy in ours if seed in theirs]

    @property
    def measured(self) -> float:
        return fmean(self.leads)

    @property
    def interval(self) -> tuple[float, float] | None:
        margin = lead_margin(self.leads, self.ours.published_spread, self.rival.published_spread)
        return None if margin is None else (self.measured - margin, self.measured + margin)

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return UNDECIDED
        low, high = self.interval
        falls_short = high < self.published - 2 * ROUNDING
        if high < 0:
            return REVERSED
        if low > 0:
            return SMALLER if falls_short else HOLDS
        return ABSENT if falls_short else UNDECIDED


def claims_in(cells: Sequence[RecordedCell]) -> list[Claim]:
    """Only runs that are the paper's can test what it claims."""
    judged = [cell for cell in cells if cell.outcome != NOT_COMPARABLE and not cell.variant_of]
    pairs = [
        Claim(ours, rival)
        for ours in judged
        for rival in judged
        if ours.method == "mdsdi" and (ours.dataset, ours.test_env) == (rival.dataset, rival.test_env)
    ]
    return [claim for claim in pairs if claim.published > 0 and claim.leads]


def _accuracies(cells: Sequence[RecordedCell]) -> list[RecordedCell]:
    return [cell for cell in cells if cell.method == "mdsdi" and cell.outcome != NOT_COMPARABLE]


def answer(cells: Sequence[RecordedCell]) -> str:
    """Whether mDSDI reproduces, in one sentence. Empty if none of its runs is the paper's."""
    accuracies = [cell.judgement.verdict for cell in _accuracies(cells)]
    if not accuracies:
        return ""
    leads = [claim.verdict for claim in claims_in(cells)]
    verdicts = accuracies + leads
    held = sum(verdict in (WITHIN, ABOVE, HOLDS, SMALLER) for verdict in verdicts)
    failed = sum(verdict in (BELOW, REVERSED, ABSENT) for verdict in verdicts)
    # A matching accuracy is not enough, for the paper's point is the lead.
    leads_somewhere = any(verdict in (HOLDS, SMALLER) for verdict in leads)
    if failed:
        opening = "mDSDI reproduces in part" if leads_somewhere else "mDSDI does not reproduce so far"
    else:
        opening = "mDSDI reproduces so far" if leads_somewhere else "It is too early to say whether mDSDI reproduces"
    return (
        f"{opening}: runs at the paper's budget test {len(verdicts)} of its claims, confirm {held}, contradict "
        f"{failed} and leave {len(verdicts) - held - failed} undecided."
    )


def claims_table(cells: Sequence[RecordedCell]) -> Table:
    """Each of mDSDI's accuracies, followed by its leads in that column."""
    rows = []
    for cell in _accuracies(cells):
        place = [cell.title, cell.test_env]
        figures = [f"{cell.published:.1f}", f"{cell.mean:.1f}", str(len(cell.seeds))]
        interval = _around(cell.published, cell.judgement.interval)
        rows.append([*place, "accuracy", *figures, interval, cell.judgement.verdict])
        for claim in claims_in(cells):
            if claim.ours is cell:
                figures = [f"{claim.published:+z.1f}", f"{claim.measured:+z.1f}", str(len(claim.leads))]
                interval = "{:+z.1f} to {:+z.1f}".format(*claim.interval) if claim.interval else "n/a"
                rows.append([*place, f"lead over {claim.rival.label}", *figures, interval, claim.verdict])
    caption = (
        "Held-out accuracy (%) and leads (points), from the runs in records/. Under "
        f"{PAPER_SEEDS} seeds, an interval borrows the paper's spread."
    )
    header = "Dataset,Held out,Claim,Published,Measured,Seeds,95% interval,Verdict".split(",")
    texts = [[TableCell(text) for text in row] for row in rows]
    return Table("claims", "What the paper claims for mDSDI", caption, header, texts, labels=3)


def _around(published: float, difference: tuple[float, float] | None) -> str:
    """An interval of measured minus published, as one of the accuracy."""
    return f"{published + difference[0]:.1f} to {published + difference[1]:.1f}" if difference else "n/a"
