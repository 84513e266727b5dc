"""Names of earlier releases. Each still works, with a DeprecationWarning that gives its successor."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# An old module, and those that now hold its names. All are below `mdsdi`.
MOVED = {
    "code_digest": ["spec.code_digest"],
    "config": ["spec.config", "spec.backbone_config", "planning.params"],
    "data.catalogue": ["spec.catalogue"],
    "errors": ["util.errors"],
    "execution.comparison": ["comparison.runs", "comparison.released"],
    "files": ["util.files"],
    "methods.lookup": ["spec.method_names"],
    "models.fused": ["models.kernels.fused"],
    "models.winograd": ["models.kernels.winograd"],
    "params_file": ["spec.params_file", "planning.params"],
    "pipeline.estimate": ["commands.estimate"],
    "pipeline.garbage": ["commands.gc"],
    "pipeline.paper_ref": ["commands.paper_ref"],
    "pipeline.plans": ["planning.stage_plans"],
    "pipeline.profiles": ["planning.profiles"],
    "pipeline.recommend": ["comparison.whole", "comparison.delivery", "comparison.released"],
    "pipeline.scaffold": ["commands.init"],
    "pipeline.single": ["commands.train", "commands.configuration"],
    "pipeline.sweep": ["planning.status", "execution.jobs"],
    "plan": ["planning.grid", "planning.planner"],
    "progress": ["util.progress"],
    "project": ["spec.paths"],
    "records": ["spec.records"],
    "reporting.recommendation": ["comparison.released", "comparison.recommendation"],
    "reporting.table": ["reporting.cells"],
    "reporting.tables": ["reporting.paper_tables"],
    "runs": ["spec.runs", "spec.identity"],
    "seeds": ["util.seeds"],
    "training.cost": ["planning.cost"],
    "training.launch": ["execution.launch", "util.machine"],
    "training.local": ["execution.local"],
    "training.monitor": ["execution.monitor"],
    "training.signals": ["util.signals"],
    "training.slurm": ["execution.slurm"],
}
# By old module: an old name, and the new one.
RENAMED = {
    "methods.mdsdi": {"Rows": "SourceRows"},
    "models.sharing": {"Team": "ProcessGroup"},
    "pipeline.sweep": {"Standing": "RunStatus", "standings": "run_statuses"},
    "plan": {"Cell": "TrainStage", "plan_cells": "plan_stages"},
    "reporting.study": {"Row": "MethodRow"},
    "reporting.table": {"Cell": "TableCell"},
    "store": {"State": "RunState"},
    "training.averaging": {"wearing": "with_weights"},
    "training.checkpoint": {"State": "TrainingState"},
    "training.slurm": {"Task": "ArrayTask"},
}
# By module: a class, an attribute's old name, and the new one.
RENAMED_MEMBERS = {"store": [("Slot", "taken", "being_trained")], "planning.status": [("RunStatus", "cell", "stage")]}


def present_modules(name: str) -> list[str]:
    """The modules that took over an old one's names."""
    return [f"mdsdi.{module}" for module in MOVED.get(name.removeprefix("mdsdi."), [])]


def _replaces_resnet(key: str, default: Any) -> Any:
    return _overrides("resnet", key, default)


def _replaces_small_convnet(key: str, default: Any) -> Any:
    return _overrides("small_convnet", key, default)


def _scales_small_convnet(key: str) -> Any:
    return _overrides("small_convnet", key, 1, multiplies=True)


def _overrides(*arguments: Any, **options: Any) -> Any:
    return importlib.import_module("mdsdi.settings").overrides(*arguments, **options)


# Names whose successor takes other arguments: what stands in for each, and that successor.
STAND_INS: dict[str, dict[str, tuple[Any, str]]] = {
    "settings": {
        "replaces_resnet": (_replaces_resnet, 'overrides("resnet", key, default)'),
        "replaces_small_convnet": (_replaces_small_convnet, 'overrides("small_convnet", key, default)'),
        "scales_small_convnet": (_scales_small_convnet, 'overrides("small_convnet", key, 1, multiplies=True)'),
    },
}


def implied_declarations(key: str) -> dict[str, object]:
    return dict(importlib.import_module("mdsdi.settings").implied_declarations(key))


def _warn(old: str, new: str) -> None:
    warnings.warn(f"{old} is now {new}.", DeprecationWarning, stacklevel=3)


def _successor(old_module: str, name: str) -> Any:
    short = old_module.removeprefix("mdsdi.")
    if name in STAND_INS.get(short, {}):
        stand_in, successor = STAND_INS[short][name]
        _warn(f"{old_module}.{name}", successor)
        return stand_in
    if not name.startswith("__"):
        new_name = RENAMED.get(short, {}).get(name, name)
        for module in [old_module, *present_modules(old_module)]:
            names = vars(importlib.import_module(module))
            if new_name in names:
                _warn(f"{old_module}.{name}", f"{module}.{new_name}")
                return names[new_name]
    raise AttributeError(f"module '{old_module}' has no attribute '{name}'")


def _member(new: str, old: str, instance: object) -> Any:
    _warn(f"{type(instance).__name__}.{old}", new)
    return getattr(instance, new)


class _Loader(SourceFileLoader):
    """Runs the module, if it still has a file, and then gives it its old names."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_successor, self.name)
        for cls, old, new in RENAMED_MEMBERS.get(self.name.removeprefix("mdsdi."), []):
            setattr(getattr(module, cls), old, property(partial(_member, new, old)))


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "mdsdi" or module not in {*MOVED, *RENAMED, *RENAMED_MEMBERS, *STAND_INS}:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder)
