"""What a reader must know about the runs behind a table."""

from collections import defaultdict

from mdsdi.evaluation.results import ScoredRun
from mdsdi.reporting.comparability import departures
from mdsdi.reporting.statistics import SPREAD_NAMES, at_chance
from mdsdi.reporting.study import Estimate, MethodRow, Study
from mdsdi.spec.config import Augmentation
from mdsdi.spec.runs import RunSpec
from mdsdi.util.errors import listed

RULES = {
    "validation": "Selected by source validation.",
    "last": "The last step's model.",
    "leave_one_out": "Selected by leave-one-domain-out cross-validation.",
    "oracle": "ORACLE: selected on the held-out domain, so the numbers are optimistic.",
}


def network(spec: RunSpec) -> str:
    backbone = spec.backbone
    name = (
        f"ConvNet of width {backbone.width}" if backbone.width else f"{backbone.arch} with weights {backbone.weights}"
    )
    if backbone.architecture:
        name = backbone.arch.partition("@")[0] + " from a random start" * (backbone.weights == "none")
    if backbone.adapter_width:
        name = f"adapters of width {backbone.adapter_width} on frozen {name}"
    return f"{name} at {backbone.image_size} px, {backbone.steps:,} steps"


def budget_text(spec: RunSpec, searched: bool = False) -> str:
    training = spec.training
    parts = [network(spec) if searched else f"{network(spec)} of {spec.backbone.batch_size} images a source"]
    parts += [] if searched else [f"learning rate {spec.backbone.lr:g}"]
    parts += [] if training.precision == "float32" else [training.precision]
    parts += [] if training.average_from is None else [f"weights averaged from step {training.average_from}"]
    parts += [f"{training.head_steps} steps of heads alone"] if training.head_steps else []
    parts += [f"{len(spec.members)} members"] * bool(spec.members)
    parts += ["classes balanced"] * training.balance_classes
    parts += [] if training.select_by == "accuracy" else [f"validated by {training.select_by.replace('_', ' ')}"]
    parts += [] if spec.augmentation == Augmentation() else ["not the paper's augmentation"]
    return ", ".join(parts)


def _grouped(groups: dict[str, dict[str, None]]) -> str:
    """Descriptions with those that they apply to, unless one applies to all."""
    return "; ".join(text if len(groups) == 1 else f"{text} ({listed(who, None)})" for text, who in groups.items())


def provenance(study: Study, runs: list[ScoredRun], rule: str | None = None) -> str:
    """Budget, data, seeds, selection rule and the kind of ±."""
    if not runs:
        return "Not run."
    plan = study.plan
    datasets = list(dict.fromkeys(run.result.spec.dataset for run in runs))
    by_dataset: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        by_dataset[run.result.spec.dataset].add(budget_text(run.result.spec, plan.draws > 1))
    budgets: dict[str, dict[str, None]] = defaultdict(dict)
    origins: dict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        dataset = run.result.spec.dataset
        who = [study.title(dataset)] * (len(datasets) > 1) + [study.label(MethodRow(run.name))] * (
            len(by_dataset[dataset]) > 1
        )
        budgets[budget_text(run.result.spec, plan.draws > 1)][" ".join(who)] = None
    for dataset in datasets:
        info = study.results[dataset].info
        origins[info.origin if info.digit_shape else f"{sum(info.sizes.values()):,} images from {info.origin}"][
            info.title
        ] = None
    reasons = departures(study, runs)
    lead = "NOT THE PAPER'S BUDGET. " if {"budget", "network"} & set(reasons) else ""
    uneven = plan.uneven_seeds and len(plan.seeds) > 1
    search = f" Best of {plan.draws} random draws for each seed." if plan.draws > 1 else ""
    spread = f"; ± is {SPREAD_NAMES[plan.report.spread]} over seeds" if len(plan.seeds) > 1 else ", so no ±"
    distinct = {id(run.result): run for run in runs}.values()
    imported = sum(run.imported for run in distinct)
    rule = rule or study.rule
    if rule == "validation" and all(run.result.spec.leave_one_out for run in runs):
        rule = "leave_one_out"
    source = f"IMPORTED: measured by {plan.foreign}, with" if plan.foreign else "Measured with"
    data = "" if plan.foreign else f" Data: {_grouped(origins)}."
    return (
        f"{lead}{source}: {_grouped(budgets)}.{data} {RULES[rule]}{search} "
        f"Seeds: {listed(plan.seeds, None)} (n = {len(plan.seeds)}{' unless said' * uneven}){spread}."
        + (f" Imported: {imported:,} of {len(distinct):,} runs." if imported and not plan.foreign else "")
    )


def warnings(study: Study, estimates: list[Estimate]) -> list[str]:
    """Missing runs, diverged ones, seeds at chance, and what was off in the data."""
    notes = []
    if missing := [name for estimate in estimates if estimate.runs for name in estimate.missing]:
        notes.append(f"No average where runs are missing: {listed(dict.fromkeys(missing), 30)}.")
    cells: dict[str, dict[int, ScoredRun]] = defaultdict(dict)
    for run in (run for estimate in estimates for run in estimate.runs):
        cells[f"{run.result.spec.dataset}/{run.test_env} {run.name}"][run.seed] = run
    for place, runs in cells.items():
        seeds = {seed: _seed_outcome(run, study.rule) for seed, run in runs.items()}
        if any(flagged for _, flagged in seeds.values()):
            notes.append(f"{place}: {'; '.join(f'seed {seed} {text}' for seed, (text, _) in seeds.items())}.")
    notes += mixed_versions(estimates)
    datasets = dict.fromkeys(run.result.spec.dataset for estimate in estimates for run in estimate.runs)
    return notes + [note for dataset in datasets for note in study.results[dataset].info.notes]


def mixed_versions(estimates: list[Estimate]) -> list[str]:
    """A note for each method and dataset of which one cell pools runs of different versions of torch."""
    notes = {}
    for estimate in (estimate for estimate in estimates if not estimate.problem):
        # What follows the + names the build, such as cu130.
        versions = sorted({run.result.environment.get("torch", "unknown").partition("+")[0] for run in estimate.runs})
        if len(versions) > 1:
            place = f"{listed(dict.fromkeys(run.result.spec.dataset for run in estimate.runs))} {estimate.runs[0].name}"
            notes[place] = f"{place} pools runs of different torch versions: {listed(versions)}."
    return list(notes.values())


def _seed_outcome(run: ScoredRun, rule: str) -> tuple[str, bool]:
    if rule not in run.scores:
        return f"diverged at step {run.result.diverged_at}", True
    accuracy = run.scores[rule].accuracy
    guessing = bool(run.result.classes) and at_chance(accuracy, len(run.result.classes), run.result.test_images)
    return f"gave {accuracy:.1f}" + " (at chance)" * guessing, guessing
