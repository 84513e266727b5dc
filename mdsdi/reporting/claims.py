"""The leads that the paper claims for mDSDI, each judged from recorded runs that are paired by seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from mdsdi.pages.tables import Table, TableCell
from mdsdi.reporting.recorded import NOT_COMPARABLE, RecordedCell
from mdsdi.reporting.verdicts import PAPER_SEEDS, ROUNDING, lead_margin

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


def claims_table(claims: Sequence[Claim]) -> Table:
    rows = []
    for claim in claims:
        interval = "{:+z.1f} to {:+z.1f}".format(*claim.interval) if claim.interval else "n/a"
        texts = [claim.ours.title, claim.ours.test_env, claim.rival.label, f"{claim.published:+z.1f}"]
        texts += [f"{claim.measured:+z.1f}", str(len(claim.leads)), interval, claim.verdict]
        rows.append([TableCell(text) for text in texts])
    caption = (
        "mDSDI's lead in held-out accuracy, in points, from the runs in records/ at the paper's budget. The interval "
        f"is Student's, paired by seed; under {PAPER_SEEDS} seeds it borrows the paper's spreads."
    )
    header = "Dataset,Held out,Lead over,Published,Measured,Seeds,95% interval,Verdict".split(",")
    return Table("claims", "The leads that the paper claims", caption, header, rows, labels=3)
