"""metrics/results.json, and the winners of a search as commands."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from mdsdi.reporting.comparability import is_comparable
from mdsdi.reporting.published import Published, published, published_average
from mdsdi.reporting.results import ScoredRun
from mdsdi.reporting.study import Estimate, Study
from mdsdi.spec import method_names
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.config import Augmentation


def metrics(study: Study) -> dict[str, Any]:
    """Each cell that has a value, and a dataset's average once all have."""
    content: dict[str, Any] = {"profile": study.plan.profile}
    for dataset in study.results:
        for row in study.rows() + study.rows(ablation=True):
            entry = _values(study, partial(study.average, dataset, row), published_average(dataset, row.name))
            for env in study.envs(dataset):
                values = _values(study, partial(study.cell, dataset, row, env), published(dataset, row.name, env))
                if values and _is_one_of_several(dataset):
                    entry.setdefault("cells", {})[env] = values
            if entry:
                content.setdefault(dataset, {}).setdefault(row.name, {}).update(entry)
    return content


def _is_one_of_several(dataset: str) -> bool:
    """Where only one domain can be held out, its cell is the dataset's average."""
    return dataset not in CATALOGUE or not CATALOGUE[dataset].only_held_out


def _values(study: Study, estimate_of: Callable[..., Estimate], printed: Published | None) -> dict[str, Any]:
    estimate = estimate_of()
    if estimate.problem:
        return {}
    accuracy = round(estimate.mean, 2)
    values: dict[str, Any] = {accuracy_key(study): accuracy}
    if (validation := validation_accuracy(estimate_of)) is not None:
        values["validation_accuracy"] = validation
    if any(run.is_adapted for run in estimate.runs):
        values["saw_the_test_images"] = True
    elif printed and is_comparable(study, estimate.runs):
        values["gap_to_paper"] = round(accuracy - printed.accuracy, 2)
    if imported := sum(run.imported for run in estimate.runs):
        values["imported_runs"] = imported
    return values


def accuracy_key(study: Study) -> str:
    return "oracle_accuracy" if study.rule == "oracle" else "accuracy"


def validation_accuracy(estimate_of: Callable[..., Estimate]) -> float | None:
    """Always of the run that the sources choose, so that tuning by it never reads the held-out domain."""
    validation = estimate_of(lambda run: run.validation_accuracy, "validation")
    return None if validation.problem else round(validation.mean, 2)


def winning_commands(study: Study) -> str:
    """A script that trains each search's winner again. Empty without a search."""
    if study.plan.draws == 1:
        return ""
    winners = [run for place in study.places() for run in study.cell(*place).runs if run.scores]
    lines = [_command(study, run) for run in winners if study.plan.is_searched(run.name)]
    rule = "the ORACLE, on the held-out domain" if study.rule == "oracle" else "the sources"
    return "\n".join([f"# Each search's winner, chosen by {rule}. Run a line in the project's folder.", *lines, ""])


def _command(study: Study, run: ScoredRun) -> str:
    spec = run.result.spec
    section = study.plan.sections[spec.dataset]
    module = method_names.module_name(spec.method)
    backbone = {key: value for key, value in asdict(spec.backbone).items() if key in study.plan.settings[section]}
    settings = {key: value for key, value in spec.settings.items() if key not in method_names.preset(spec.method)}
    if section == "resnet":
        settings |= {key: backbone[replaced] for key, replaced in study.plan.replacements.get(module, {}).items()}
    words = ["mdsdi", "train", "--params", "params.yaml", "--data", spec.dataset, "--test-env", ",".join(spec.held_out)]
    words += ["--method", spec.wrapped_name, "--seed", str(spec.seed)]
    words += ["--out", f"winners/{spec.dataset}/{run.env}/{run.name}/seed{spec.seed}"]
    changed = {section: backbone, module: settings, "training": asdict(spec.training)}
    if spec.augmentation != Augmentation():
        changed["augmentation"] = asdict(spec.augmentation)
    changed |= {name: asdict(values) for name, values in (("swad", spec.swad), ("mixstyle", spec.mixstyle)) if values}
    if spec.recipe and not run.is_adapted:
        probe = {} if spec.recipe == "eoa" else {"probe_lr": spec.training.probe_lr}
        changed[spec.recipe.removesuffix("_greedy")] = {"members": len(spec.members), **probe}
    for name, values in changed.items():
        words += [word for key, value in values.items() for word in ("-S", f"{name}.{key}={json.dumps(value)}")]
    for assignment in study.plan.already_applied.get(module, []):
        words += ["-S", assignment]
    if study.plan.scale_warmups:
        words += ["-S", "grid.scale_warmups=false"]
    return f"{shlex.join(words)}  # draw {run.draw}"
