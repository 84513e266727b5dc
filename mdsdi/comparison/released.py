"""The interface of release 0.2, which trained every run first and chose afterwards. The choice is today's."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from mdsdi.comparison import advice as words
from mdsdi.comparison import recommendation
from mdsdi.comparison.candidates import Candidate, Showing
from mdsdi.comparison.choice import Trial, choose
from mdsdi.comparison.holding_out import HeldOut
from mdsdi.comparison.runs import Announce, Bench, Trials, result_of
from mdsdi.comparison.whole import compare_on
from mdsdi.data.stored import NO_GROUP
from mdsdi.evaluation.folds import Folds
from mdsdi.planning.planner import Planner
from mdsdi.reporting.cells import Table
from mdsdi.reporting.statistics import ALPHA, PairedTest
from mdsdi.spec.config import Config
from mdsdi.spec.runs import RunResult
from mdsdi.store import Store
from mdsdi.training.job import Job
from mdsdi.util.errors import UserError

# With fewer, holding out two leaves a single source, which most methods cannot take.
FEWEST_FOR_NESTING = 4


def judges(domains: Sequence[str], site: str) -> list[str]:
    """The other domains on which the choice is made, when `site` plays the new one."""
    if len(domains) < FEWEST_FOR_NESTING:
        return []
    at = domains.index(site)
    return [domains[(at + step) % len(domains)] for step in (1, -1, 2)]


class Comparison(Bench):
    def __init__(
        self, config: Config, dataset: str, folder: Path, store: Store, methods: Sequence[str], seeds: Sequence[int]
    ) -> None:
        super().__init__(config, dataset, folder, store)
        self.seeds = list(seeds)
        planners = {name: Planner(config, name) for name in methods}
        self.planners = {
            name: planner
            for name, planner in planners.items()
            if planner.settings_class.min_sources < len(self.domains)
        }
        if not self.planners:
            raise UserError(f"None of these methods can train on {len(self.domains) - 1} domain(s). Add a domain.")

    def job(self, method: str, held_out: Sequence[str], seed: int) -> Job:
        return self.planned(self.planners[method], method, held_out, seed)

    def trials(self, announce: Announce = lambda jobs: None) -> Trials:
        """`announce` is shown the jobs before any starts."""
        pairs = dict.fromkeys(frozenset((site, judge)) for site in self.domains for judge in judges(self.domains, site))
        most_sources = max(planner.settings_class.min_sources for planner in self.planners.values())
        outer = {}
        inner = {}
        for name in self.planners:
            outer[name] = {site: [self.job(name, [site], seed) for seed in self.seeds] for site in self.domains}
            if len(self.planners) > 1 and most_sources <= len(self.domains) - 2:
                inner[name] = {pair: self.job(name, list(pair), self.seeds[0]) for pair in pairs}
        jobs = [job for sites in outer.values() for seeds in sites.values() for job in seeds]
        jobs += [job for by_pair in inner.values() for job in by_pair.values()]
        announce(jobs)
        self.train(jobs)
        return Trials(
            self.info,
            {
                name: {site: list(map(result_of, seeds)) for site, seeds in sites.items()}
                for name, sites in outer.items()
            },
            {name: {pair: result_of(job) for pair, job in by_pair.items()} for name, by_pair in inner.items()},
        )

    def train_on_all(self, method: str) -> Job:
        job = self.job(method, [], self.seeds[0])
        self.train([job])
        if (result := result_of(job)).status == "diverged":
            raise UserError(f"{job.label}: {result.summary}")
        return job


@dataclass(frozen=True)
class Recommendation:
    """`leads` tests the recommended method against each other. `new_site` gives each domain's own choice and score."""

    trials: Trials
    methods: dict[str, recommendation.MethodScore]
    diverged: list[str]
    recommended: str
    leads: Mapping[str, PairedTest]
    new_site: dict[str, tuple[str, float]]

    @property
    def estimate(self) -> float:
        return fmean(accuracy for _, accuracy in self.new_site.values())

    @property
    def beaten(self) -> list[str]:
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


AnyRecommendation = Recommendation | recommendation.Recommendation


def compare_into(
    comparison: Comparison, out: Path, announce: Announce = lambda jobs: None
) -> recommendation.Recommendation:
    return compare_on(comparison, out, list(comparison.planners), comparison.seeds, announce=announce)


class _Finished:
    """The `Evidence` of runs that are over. A trial that none of them made counts as lost."""

    metric = "accuracy"

    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.sites = list(trials.info.domains)
        of_image = np.repeat(np.arange(len(self.sites)), [trials.info.sizes[site] for site in self.sites])
        nothing = np.zeros_like(of_image)
        self.folds = Folds(nothing, of_image, nothing + NO_GROUP, np.arange(len(self.sites)))

    @property
    def heads(self) -> list[Candidate]:
        return []

    def methods(self, head: Candidate | None) -> list[Candidate]:
        names = sorted(self.trials.outer, key=lambda name: name != "erm")
        return [Candidate(name, self.trials.outer[name][self.sites[0]][0].spec.backbone.arch) for name in names]

    def show(self, trials: Sequence[Trial]) -> list[Showing | None]:
        return [self._showing(trial) for trial in trials]

    def _showing(self, trial: Trial) -> Showing | None:
        runs = {fold: self._runs(trial, self.sites[fold]) for fold in trial.folds}
        if not all(seeds and all(run.status == "finished" for run in seeds) for seeds in runs.values()):
            return None
        accuracies = np.full((len(runs[trial.folds[0]]), len(self.sites)), np.nan)
        for fold, seeds in runs.items():
            accuracies[:, fold] = [run.test_by_domain[self.sites[fold]] for run in seeds]
        return Showing(accuracies, accuracies)

    def _runs(self, trial: Trial, site: str) -> list[RunResult]:
        if trial.without is None:
            return self.trials.outer[trial.candidate.method][site]
        run = self.trials.inner.get(trial.candidate.method, {}).get(frozenset((site, self.sites[trial.without])))
        return [run] if run else []


def _chosen_from(trials: Trials) -> recommendation.Recommendation:
    evidence = _Finished(trials)
    held_out = HeldOut("sites", trials.info.domains, evidence.folds)
    return recommendation.Recommendation(trials, held_out, "accuracy", choose(evidence))


def _in_full(found: AnyRecommendation) -> recommendation.Recommendation:
    if isinstance(found, Recommendation):
        return _chosen_from(found.trials)
    return found


def recommend(trials: Trials) -> Recommendation:
    found = _chosen_from(trials)
    return Recommendation(trials, found.methods, found.diverged, found.recommended, found.leads, found.new_site)


def accuracy_table(found: AnyRecommendation) -> Table:
    return words.accuracy_table(_in_full(found))


def advice(found: AnyRecommendation) -> list[str]:
    return words.advice(_in_full(found))
