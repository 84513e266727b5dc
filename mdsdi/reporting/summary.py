"""metrics/results.json, and the winners of a search as commands."""

import json
import shlex
from dataclasses import asdict
from typing import Any

from mdsdi.evaluation.results import ScoredRun
from mdsdi.reporting.published import published_average
from mdsdi.reporting.study import Study
from mdsdi.spec import method_names
from mdsdi.spec.config import Augmentation


def metrics(study: Study) -> dict[str, Any]:
    """Measured values alone, and a dataset's only when every held-out domain ran. No lists: DVC's diff drops them."""
    content: dict[str, Any] = {"profile": study.plan.profile}
    for dataset in study.results:
        for row in study.rows() + study.rows(ablation=True):
            estimate, printed = study.average(dataset, row), published_average(dataset, row.name)
            if estimate.problem:
                continue
            accuracy = round(estimate.mean, 2)
            entry = {"oracle_accuracy" if study.rule == "oracle" else "accuracy": accuracy}
            if printed and study.rule != "oracle":
                entry["gap_to_paper"] = round(accuracy - printed.accuracy, 2)
            if imported := sum(run.imported for run in estimate.runs):
                entry["imported_runs"] = imported
            content.setdefault(dataset, {})[row.name] = entry
    return content


def winning_commands(study: Study) -> str:
    """A script that trains each search's winner again. Empty without a search."""
    if study.plan.draws == 1:
        return ""
    lines = [_command(study, run) for place in study.places() for run in study.cell(*place).runs if run.scores]
    rule = "the ORACLE, on the held-out domain" if study.rule == "oracle" else "the sources"
    return "\n".join([f"# Each search's winner, chosen by {rule}. Run a line in the project's folder.", *lines, ""])


def _command(study: Study, run: ScoredRun) -> str:
    spec = run.result.spec
    section, module = study.plan.sections[spec.dataset], method_names.module_name(spec.method)
    backbone = {key: value for key, value in asdict(spec.backbone).items() if key in study.plan.settings[section]}
    settings = {key: value for key, value in spec.settings.items() if key not in method_names.preset(spec.method)}
    if section == "resnet":
        settings |= {key: backbone[replaced] for key, replaced in study.plan.replacements.get(module, {}).items()}
    words = ["mdsdi", "train", "--params", "params.yaml", "--data", spec.dataset, "--test-env", run.test_env]
    words += ["--method", spec.wrapped_name, "--seed", str(spec.seed)]
    words += ["--out", f"winners/{spec.dataset}/{run.test_env}/{run.name}/seed{spec.seed}"]
    changed = {section: backbone, module: settings, "training": asdict(spec.training)}
    if spec.augmentation != Augmentation():
        changed["augmentation"] = asdict(spec.augmentation)
    changed |= {name: asdict(values) for name, values in (("swad", spec.swad), ("mixstyle", spec.mixstyle)) if values}
    if spec.recipe:
        probe = {} if spec.recipe == "eoa" else {"probe_lr": spec.training.probe_lr}
        changed[spec.recipe.removesuffix("_greedy")] = {"members": len(spec.members), **probe}
    for name, values in changed.items():
        words += [word for key, value in values.items() for word in ("-S", f"{name}.{key}={json.dumps(value)}")]
    return f"{shlex.join(words)}  # draw {run.draw}"
