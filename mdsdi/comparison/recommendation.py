"""What a comparison found, as Python and as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any

from mdsdi.comparison.candidates import Candidate, Encoder
from mdsdi.comparison.holding_out import HeldOut
from mdsdi.comparison.leads import FEWEST_TO_TEST, Forecast, Lead, forecast
from mdsdi.comparison.mistakes import Weakness
from mdsdi.comparison.runs import MethodRuns
from mdsdi.comparison.selection import Choice
from mdsdi.comparison.time_budget import Untried
from mdsdi.linear.stats import COVERAGE, spread
from mdsdi.training.encoding import Speed


@dataclass(frozen=True)
class MethodScore:
    """Held-out accuracy in percent. `error` is the standard error over seeds."""

    accuracy: float
    error: float | None
    domains: dict[str, float]


@dataclass(frozen=True)
class Recommendation:
    """`weaknesses`, `balanced_accuracy` and `flaws` are of the shipped candidate, held out. Only a tuned model or
    an ensemble has `seconds_an_image`; any other takes its backbone's.

    `remarks` and `extras` are what preparing the model for a new site adds to the advice and to the JSON.
    """

    runs: MethodRuns
    held_out: HeldOut
    metric: str
    choice: Choice
    speeds: dict[Encoder, Speed] = field(default_factory=dict)
    embeddings: dict[Encoder, str] = field(default_factory=dict)
    seconds_an_image: float | None = None
    weaknesses: list[Weakness] = field(default_factory=list)
    balanced_accuracy: float | None = None
    flaws: list[str] = field(default_factory=list)
    untried: Untried | None = None
    remarks: list[str] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def recommended(self) -> str:
        return self.choice.shipped.method

    @property
    def diverged(self) -> list[str]:
        return [candidate.method for candidate in self.choice.diverged]

    @property
    def named(self) -> dict[str, Candidate]:
        """The methods, and the heads on the backbone that was chosen, by name."""
        shipped = self.choice.shipped
        is_head = not (shipped.members or shipped.method in self.runs.by_method)
        encoder = (shipped if is_head else self.choice.baseline).encoder
        found = {}
        for candidate in self.choice.standings:
            if candidate.encoder == encoder or candidate.members or candidate.method in self.runs.by_method:
                found[candidate.method] = candidate
        return found

    @property
    def methods(self) -> dict[str, MethodScore]:
        return {name: self.accuracy_of(candidate) for name, candidate in self.named.items()}

    @property
    def leads(self) -> dict[str, Lead]:
        """Of the recommended one over each other of `methods`."""
        return {name: lead for name, candidate in self.named.items() if (lead := self.lead_over(candidate))}

    @property
    def beaten(self) -> list[str]:
        """Those over which its lead is more than noise."""
        return [name for name, lead in self.leads.items() if lead.beyond_noise]

    @property
    def new_site(self) -> dict[str, tuple[str, float]]:
        """For each site, what the others chose without it, and the accuracy of that."""
        return {site: (chosen.method, accuracy) for site, (chosen, accuracy) in self._nested.items()}

    @property
    def estimate(self) -> float:
        """The accuracy to expect on a new site."""
        return self.held_out.folds.average(self.choice.new_site.accuracies[0])

    @property
    def forecast(self) -> Forecast:
        """The same in `metric`, with its interval. Two sites forecast nothing: each model knew only one."""
        found = forecast(self.held_out.folds, self.choice.new_site.by_site)
        return found if self.held_out.folds.count >= FEWEST_TO_TEST else found._replace(low=0.0, high=100.0)

    @property
    def _nested(self) -> dict[str, tuple[Candidate, float]]:
        chosen = [self.choice.by_fold[fold] for fold in self.held_out.folds.fold_of_site]
        outcomes = zip(chosen, self.choice.new_site.accuracies[0].tolist(), strict=True)
        return dict(zip(self.held_out.names, outcomes, strict=True))

    def lead_over(self, candidate: Candidate) -> Lead | None:
        return self.choice.leads.get((self.choice.shipped, candidate))

    def score_of(self, candidate: Candidate) -> float:
        """Its average in `metric`."""
        return self.held_out.folds.average(self.choice.standings[candidate].by_site)

    def accuracy_of(self, candidate: Candidate) -> MethodScore:
        accuracies = self.choice.standings[candidate].accuracies
        by_seed = [self.held_out.folds.average(of_seed) for of_seed in accuracies]
        by_site = dict(zip(self.held_out.names, accuracies.mean(0).tolist(), strict=True))
        return MethodScore(self.held_out.folds.average(accuracies.mean(0)), spread(by_seed, "standard_error"), by_site)

    def as_json(self) -> dict[str, Any]:
        return {
            "format": "mdsdi-comparison",
            "version": 1,
            "methods": {name: asdict(score) for name, score in self.methods.items()},
            "diverged": self.diverged,
            "recommended": self.recommended,
            "backbone": self.choice.shipped.backbone,
            "views": self.choice.shipped.views,
            "blocks": self.choice.shipped.blocks,
            "members": self.choice.shipped.as_json()["members"],
            "seconds_an_image": self.seconds_an_image,
            "flaws": self.flaws,
            "leads": {name: _lead_json(lead) for name, lead in self.leads.items()},
            "new_site_accuracy": self.estimate,
            "new_site": self._new_site_json(),
            "held_out": self.held_out.kind,
            "metric": self.metric,
            "forecast": self.forecast._asdict() | {"coverage": COVERAGE},
            "candidates": [self._candidate_json(candidate) for candidate in self.choice.standings],
            "backbones": {
                encoder.full_name: {"weights": speed.weights, "seconds_an_image": speed.seconds_an_image}
                for encoder, speed in self.speeds.items()
            },
            "weakest_classes": [weakness.as_json() for weakness in self.weaknesses],
            **self.extras,
        }

    def _new_site_json(self) -> dict[str, Any]:
        scores = dict(zip(self.held_out.names, self.choice.new_site.by_site.tolist(), strict=True))
        return {
            site: {**chosen.as_json(), "accuracy": accuracy, "score": scores[site]}
            for site, (chosen, accuracy) in self._nested.items()
        }

    def _candidate_json(self, candidate: Candidate) -> dict[str, Any]:
        lead = self.lead_over(candidate)
        scores = asdict(self.accuracy_of(candidate)) | {"score": self.score_of(candidate)}
        return {**candidate.as_json(), **scores, "lead_of_recommended": _lead_json(lead) if lead else None}


def _lead_json(lead: Lead) -> dict[str, Any]:
    return asdict(lead) | {"beyond_noise": lead.beyond_noise}
