"""All of a grid's results, and the one place where runs are pooled into a number."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from mdsdi.reporting.results import DatasetResults, ScoredRun, best_draw
from mdsdi.spec import method_names
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.config import Report
from mdsdi.spec.runs import BackboneSpec

NOT_RUN = "not run"
ADAPTED = "(saw the test images)"
Measure = Callable[[ScoredRun], float | None]


@dataclass(frozen=True)
class ReportPlan:
    """`sections` names each dataset's backbone section, and `settings` holds those that Table 3 shows.

    `replacements` gives each method's keys that replace one of `resnet`. With `uneven_seeds` a cell pools the
    seeds that it has; otherwise it needs them all. `foreign` names another tool whose accuracies these are.
    `skipped` gives the reason for each cell that cannot run, by "dataset/env/name". `searched` is as in the grid.
    `already_applied` are the assignments that keep a run's own values from being scaled a second time.
    """

    profile: str
    datasets: list[str]
    methods: list[str]
    ablations: list[str]
    seeds: list[int]
    draws: int
    report: Report
    sections: dict[str, str]
    settings: dict[str, dict[str, Any]]
    code: str
    display_names: dict[str, str] = field(default_factory=dict)
    replacements: dict[str, dict[str, str]] = field(default_factory=dict)
    uneven_seeds: bool = False
    foreign: str = ""
    skipped: dict[str, str] = field(default_factory=dict)
    searched: list[str] = field(default_factory=list)
    already_applied: dict[str, list[str]] = field(default_factory=dict)
    scale_warmups: bool = False

    def is_searched(self, name: str) -> bool:
        return self.draws > 1 and (name in self.searched or not self.searched)


class MethodRow(NamedTuple):
    """A method or variant, in the tables of methods or in those of ablations."""

    name: str
    ablation: bool = False

    @property
    def label(self) -> str:
        return (method_names.ABLATIONS if self.ablation else {}).get(self.name) or method_names.label(self.name)


@dataclass(frozen=True)
class Estimate:
    """A value for each seed, or else the `problem` that prevents one. `missing` names the runs that are lacking."""

    by_seed: dict[int, float] = field(default_factory=dict)
    runs: list[ScoredRun] = field(default_factory=list)
    problem: str | None = None
    missing: list[str] = field(default_factory=list)

    @property
    def values(self) -> list[float]:
        return list(self.by_seed.values())

    @property
    def mean(self) -> float:
        return fmean(self.values)


def budget(backbone: BackboneSpec) -> tuple[object, ...]:
    """What must be equal for runs to be pooled. A search may vary the rest."""
    network = (
        backbone.kind,
        backbone.arch,
        backbone.width,
        backbone.weights,
        backbone.image_size,
        backbone.views,
        backbone.blocks,
    )
    return *network, backbone.steps


def averaged(parts: Sequence[Estimate]) -> Estimate:
    """Each seed's mean over the parts. There is none unless every part has a value."""
    runs = [run for part in parts for run in part.runs]
    missing = [name for part in parts for name in part.missing]
    if problems := [part.problem for part in parts if part.problem]:
        problem = next((problem for problem in problems if problem != NOT_RUN), "incomplete" if runs else NOT_RUN)
        return Estimate(runs=runs, problem=problem, missing=missing)
    seeds = [seed for seed in parts[0].by_seed if all(seed in part.by_seed for part in parts)]
    if not seeds:
        return Estimate(runs=runs, problem="incomplete")
    return Estimate({seed: fmean(part.by_seed[seed] for part in parts) for seed in seeds}, runs)


class Study:
    def __init__(self, plan: ReportPlan, results: Iterable[DatasetResults]) -> None:
        self.plan = plan
        # A leave-one-out run has made that choice itself, where others select by validation.
        self.rule = "validation" if plan.report.selection == "leave_one_out" else plan.report.selection
        self.results = {entry.info.name: entry for entry in results}
        self._draws: dict[tuple[str, MethodRow, str, int], list[ScoredRun]] = defaultdict(list)
        self._adapted = {run.name for entry in self.results.values() for run in entry.runs if run.is_adapted}
        self._source_envs: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for dataset, entry in self.results.items():
            for run in entry.runs:
                if run.result.spec.also_held_out:
                    self._source_envs[dataset][run.env] = run.result.sources
                self._draws[dataset, MethodRow(run.name, run.ablation), run.env, run.seed].append(run)

    def rows(self, ablation: bool = False) -> list[MethodRow]:
        """The grid's methods or ablations, those of the paper first and in its order."""
        order = list(method_names.ABLATIONS if ablation else method_names.PAPER_METHODS)
        names = self.plan.ablations if ablation else self.plan.methods
        return [
            MethodRow(name, ablation)
            for name in sorted(names, key=lambda n: order.index(n) if n in order else len(order))
        ]

    def rows_with_runs(self, dataset: str) -> list[MethodRow]:
        """Methods, then the ablations that are not among them."""
        present = {MethodRow(run.name, run.ablation) for run in self.results[dataset].runs}
        rows = [row for row in self.rows() + self.rows(ablation=True) if row in present]
        return [row for row in rows if not (row.ablation and MethodRow(row.name) in present)]

    def label(self, row: MethodRow) -> str:
        """A row that saw the held-out images says so, whatever it is called, as does one with more draws."""
        label = self.plan.display_names.get(row.name) or row.label
        if row.name in self._adapted and ADAPTED not in label:
            label += f" {ADAPTED}"
        if self.plan.is_searched(row.name) and not all(map(self.plan.is_searched, self.plan.methods)):
            label += f" (best of {self.plan.draws})"
        return label

    def is_final(self, problem: str | None) -> bool:
        """Whether more training would leave this problem as it is."""
        return problem is not None and (problem.startswith("diverged") or problem in self.plan.skipped.values())

    def title(self, dataset: str) -> str:
        return CATALOGUE[dataset].title if dataset in CATALOGUE else dataset

    def test_envs(self, dataset: str) -> dict[str, str]:
        """Every domain that can be held out, run or not: its id, and its name in a table."""
        if dataset in CATALOGUE:
            return {domain: domain for domain in CATALOGUE[dataset].test_envs}
        return self.results[dataset].info.domains

    def source_envs(self, dataset: str) -> dict[str, list[str]]:
        """The grid's entries that hold out several domains, each with its sources."""
        return self._source_envs[dataset]

    def envs(self, dataset: str) -> list[str]:
        return [*self.test_envs(dataset), *self.source_envs(dataset)]

    def places(self) -> list[tuple[str, MethodRow, str]]:
        """The dataset, row and held-out domain of each cell, in the order of the tables."""
        return [(d, row, env) for d in self.results for row in self.rows_with_runs(d) for env in self.envs(d)]

    def cell(
        self, dataset: str, row: MethodRow, test_env: str, measure: Measure | None = None, rule: str | None = None
    ) -> Estimate:
        """By default, held-out accuracy under the report's selection rule."""
        rule = rule or self.rule
        draws = {seed: self._draws.get((dataset, row, test_env, seed)) for seed in self.plan.seeds}
        runs = [best_draw(found, rule) for found in draws.values() if found]
        place = f"{dataset}/{test_env} {row.name}"
        if reason := self.plan.skipped.get(f"{dataset}/{test_env}/{row.name}"):
            return Estimate(problem=reason)
        if not runs:
            return Estimate(problem=NOT_RUN, missing=[place])
        if len(runs) < len(draws) and not self.plan.uneven_seeds:
            missing = [f"{place} seed {seed}" for seed, found in draws.items() if not found]
            return Estimate(runs=runs, problem="incomplete", missing=missing)
        # A mean of the survivors would flatter a method that diverges.
        if diverged := sum(run.result.status == "diverged" for run in runs):
            return Estimate(runs=runs, problem=f"diverged ({diverged} of {len(runs)})")
        values = {run.seed: measure(run) if measure else run.scores[rule].accuracy for run in runs}
        known = {seed: value for seed, value in values.items() if value is not None}
        return _unless_mixed(Estimate(known, runs) if known == values else Estimate(runs=runs, problem="n/a"))

    def average(
        self, dataset: str, row: MethodRow, measure: Measure | None = None, rule: str | None = None
    ) -> Estimate:
        """Over all of the dataset's held-out domains, or not at all."""
        return _unless_mixed(averaged([self.cell(dataset, row, env, measure, rule) for env in self.test_envs(dataset)]))


def _unless_mixed(estimate: Estimate) -> Estimate:
    if len({budget(run.result.spec.backbone) for run in estimate.runs}) > 1:
        return Estimate(runs=estimate.runs, problem="mixed budgets")
    unsearched = [run.result.spec for run in estimate.runs if not run.draw]
    if len({replace(spec, test_env=None, seed=0, oracle=False).key("") for spec in unsearched}) > 1:
        return Estimate(runs=estimate.runs, problem="mixed settings")
    return estimate
