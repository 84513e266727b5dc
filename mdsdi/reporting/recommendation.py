"""Which method to use, whether its lead is more than noise, and what to expect of it on a new site.

The best of several held-out averages flatters its method. So the estimate repeats the whole choice for each domain
in turn, among the other domains alone, and scores the winner on the one that took no part.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from mdsdi.execution.comparison import Trials, judges
from mdsdi.reporting.captions import budget_text
from mdsdi.reporting.cells import Table, TableCell
from mdsdi.reporting.statistics import ALPHA, PairedTest, spread, tests_against
from mdsdi.spec.runs import RunResult
from mdsdi.util.errors import UserError, listed


@dataclass(frozen=True)
class MethodScore:
    """Held-out accuracy in percent. `error` is the standard error over seeds."""

    accuracy: float
    error: float | None
    domains: dict[str, float]


@dataclass(frozen=True)
class Recommendation:
    """`leads` tests the recommended method against each other. `new_site` gives each domain's own choice and score."""

    trials: Trials
    methods: dict[str, MethodScore]
    diverged: list[str]
    recommended: str
    leads: dict[str, PairedTest]
    new_site: dict[str, tuple[str, float]]

    @property
    def estimate(self) -> float:
        return fmean(accuracy for _, accuracy in self.new_site.values())

    @property
    def beaten(self) -> list[str]:
        """The methods over which its lead is more than noise."""
        return [name for name, test in self.leads.items() if test.difference > 0 and test.holm_p < ALPHA]

    def as_json(self) -> dict[str, Any]:
        return {
            "format": "mdsdi-comparison",
            "version": 1,
            "methods": {name: asdict(score) for name, score in self.methods.items()},
            "diverged": self.diverged,
            "recommended": self.recommended,
            "leads": {name: asdict(test) | {"beyond_noise": name in self.beaten} for name, test in self.leads.items()},
            "new_site_accuracy": self.estimate,
            "new_site": {site: {"method": name, "accuracy": value} for site, (name, value) in self.new_site.items()},
        }


def _best(scores: Mapping[str, float]) -> str:
    """A tie goes to the method that was named first."""
    return max(scores, key=lambda name: round(scores[name], 9))


def _validation(runs: list[RunResult]) -> float:
    return fmean(max(entry.merit for entry in run.history)[0] for run in runs)


def _score(sites: Mapping[str, list[RunResult]]) -> MethodScore:
    accuracies = {site: [run.test_accuracy or 0 for run in runs] for site, runs in sites.items()}
    by_seed = [fmean(values) for values in zip(*accuracies.values(), strict=True)]
    return MethodScore(fmean(by_seed), spread(by_seed, "standard_error"), {s: fmean(v) for s, v in accuracies.items()})


def recommend(trials: Trials) -> Recommendation:
    domains = list(trials.info.domains)
    runs = {name: [run for seeds in sites.values() for run in seeds] for name, sites in trials.outer.items()}
    diverged = [name for name in runs if any(run.status == "diverged" for run in runs[name])]
    methods = {name: _score(sites) for name, sites in trials.outer.items() if name not in diverged}
    if not methods:
        raise UserError("Every method diverged in some run: a loss was not finite. Try a lower learning rate.")
    nested = any(trials.inner.values())

    def merit_without(site: str, name: str) -> float:
        if not nested:
            return _validation(trials.outer[name][site])
        inner = trials.inner[name]
        return fmean(inner[frozenset((site, judge))].test_by_domain.get(judge, 0) for judge in judges(domains, site))

    recommended = _best({name: methods[name].accuracy if nested else _validation(runs[name]) for name in methods})
    choices = {site: _best({name: merit_without(site, name) for name in methods}) for site in domains}
    leads = tests_against(recommended, {name: list(score.domains.values()) for name, score in methods.items()})
    new_site = {site: (name, methods[name].domains[site]) for site, name in choices.items()}
    return Recommendation(trials, methods, diverged, recommended, leads, new_site)


def accuracy_table(found: Recommendation) -> Table:
    info = found.trials.info
    runs = next(iter(found.trials.outer[found.recommended].values()))
    rows = []
    for name, score in found.methods.items():
        lead = found.leads.get(name)
        texts = [f"{value:.1f}" for value in score.domains.values()]
        texts.append(f"{score.accuracy:.1f}" + ("" if score.error is None else f" ± {score.error:.1f}"))
        texts.append(f"{-lead.difference:+z.1f} ({-lead.high:+z.1f} to {-lead.low:+z.1f})" if lead else "")
        rows.append([TableCell(name, bold=name == found.recommended), *map(TableCell, texts)])
    caption = (
        f"Accuracy (%) on each domain when it is held out; ± is the standard error over seeds "
        f"{listed(run.spec.seed for run in runs)}, and the interval is 95%, over domains. Measured with: "
        f"{budget_text(runs[0].spec)}, on {sum(info.sizes.values()):,} images. Checkpoints by source validation."
    )
    notes = [f"Left out, for a run diverged: {listed(found.diverged)}."] * bool(found.diverged) + info.notes
    header = ["Method", *info.domains.values(), "Average", f"Against {found.recommended}"]
    return Table("comparison", "Each domain held out", caption, header, rows, notes)


def advice(found: Recommendation) -> list[str]:
    """The conclusions, a paragraph each."""
    nested, close = any(found.trials.inner.values()), [name for name in found.leads if name not in found.beaten]
    why = "it has the best held-out average" if nested else "it validates best on its sources"
    lines = [f"Use {found.recommended}: {why if found.leads else 'it is the only method that ran'}."]
    if found.beaten:
        lines[0] += f" Its lead over {listed(found.beaten)} is more than noise."
    if close:
        lines[0] += f" It has no lead beyond noise over {listed(close)} (paired t-test over domains, Holm, {ALPHA})."
    if "erm" in close:
        lines[0] += " Plain erm would serve as well."
    values = [accuracy for _, accuracy in found.new_site.values()]
    lines.append(
        f"On a new site expect about {found.estimate:.1f}%; your {len(values)} sites gave {min(values):.1f}% to "
        f"{max(values):.1f}%. Each was scored by the method that the other sites chose without it."
    )
    return lines
