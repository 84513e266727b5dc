"""The runs that a configuration implies."""

import importlib.util
import re
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from mdsdi.config import TIMM_PREFIX, Compute, Config
from mdsdi.data.catalogue import CATALOGUE
from mdsdi.errors import UserError, nearest
from mdsdi.files import file_digest
from mdsdi.methods import lookup
from mdsdi.project import MODELS, user_path
from mdsdi.runs import BackboneSpec, RunSpec, training_code
from mdsdi.search import backbone_space, sample
from mdsdi.settings import MethodSettings, parse

VALIDATE_EVERY = {"convnet": 100, "resnet": 300, "domain_net": 1000}
ABLATION_PREFIX = "ablation-"


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    draw: int

    @property
    def folder_name(self) -> str:
        return f"seed{self.spec.seed}" + (f"-draw{self.draw}" if self.draw else "")


@dataclass(frozen=True)
class Cell:
    """One train stage: the seeds and draws of a method, or variant, on one held-out domain."""

    dataset: str
    test_env: str
    name: str
    ablation: bool
    method_file: str | None
    runs: list[PlannedRun]

    @property
    def id(self) -> str:
        return f"{self.dataset}/{self.test_env}/{ABLATION_PREFIX if self.ablation else ''}{self.name}"

    def folder(self, run: PlannedRun) -> Path:
        return MODELS / self.id / run.folder_name

    def label(self, run: PlannedRun) -> str:
        return f"{self.dataset}/{self.test_env} {self.name} {run.folder_name}"


def plan_cells(config: Config) -> list[Cell]:
    _check_grid(config)
    grid = config.grid
    cells = []
    for ablation, envs, names in ((False, grid.test_envs, grid.methods), (True, grid.ablation_envs, grid.ablations)):
        for name in names:
            planner = Planner(config, name)
            for env in envs:
                dataset, test_env = env.split("/")
                runs = [
                    PlannedRun(planner.spec(dataset, test_env, seed, draw), draw)
                    for seed in grid.seeds
                    for draw in range(grid.draws)
                ]
                cells.append(Cell(dataset, test_env, name, ablation, config.own_methods.get(planner.method), runs))
    if not cells:
        raise UserError("The grid is empty. Fill grid.test_envs and grid.methods, or run `mdsdi profile quick`.")
    return cells


def distinct_runs(cells: list[Cell]) -> list[tuple[Cell, PlannedRun]]:
    """Each run once, though two tables may show it."""
    found: dict[str, tuple[Cell, PlannedRun]] = {}
    for cell in cells:
        for run in cell.runs:
            found.setdefault(run.spec.identity, (cell, run))
    return list(found.values())


def backbone_section(config: Config, dataset: str) -> str:
    if dataset in config.own_datasets:
        return config.own_datasets[dataset].backbone
    return config.grid.digit_backbone if CATALOGUE[dataset].digits else "resnet"


class Planner:
    """Makes the specs of one method or variant, from only the values that its runs use."""

    def __init__(self, config: Config, name: str) -> None:
        if name not in config.method_names:
            raise UserError(f"Unknown method '{name}'. {nearest(name, config.method_names)}")
        variant = config.variants.get(name)
        self.method, self.config = (variant.method, variant.config) if variant else (name, config)
        file = config.method_file(self.method)
        self.settings_class = lookup.settings_class(self.method, file)
        self.values = self.config.method_values[lookup.module_name(self.method)] | lookup.preset(self.method)
        self.code = training_code(self.method, file)

    def spec(self, dataset: str, test_env: str | None, seed: int, draw: int = 0) -> RunSpec:
        config = self.config
        section = backbone_section(config, dataset)
        kind = "resnet" if section == "resnet" else "convnet"
        network, values = asdict(getattr(config, section)), dict(self.values)
        if draw:
            space = backbone_space(kind, dataset)
            own_rates = {key: space["lr"] for key in values if key.endswith("_lr")}
            network |= sample(space, dataset, seed, draw)
            values |= sample(own_rates | dict(self.settings_class.search), dataset, seed, draw)
        settings = parse(self.settings_class, values, self.method)
        replacements = {key: value for key, value in values.items() if key.startswith("resnet_")}
        if kind == "resnet":
            network |= _resnet_replacements(replacements, network, self.method)
        backbone = _backbone(network, kind, dataset)
        self._check(settings, backbone, section)
        left_out = settings.unused() | set(replacements)
        return RunSpec(
            dataset=dataset,
            test_env=test_env,
            method=self.method,
            seed=seed,
            settings={key: value for key, value in values.items() if key not in left_out},
            backbone=backbone,
            training=config.training,
            validation_fraction=config.data.validation_fraction,
            oracle=config.report.selection == "oracle" and test_env is not None,
            code=self.code,
        )

    def _check(self, settings: MethodSettings, backbone: BackboneSpec, section: str) -> None:
        if backbone.batch_size < settings.min_batch_size:
            raise UserError(
                f"{section}.batch_size is {backbone.batch_size}, and {self.method} needs at least "
                f"{settings.min_batch_size} images from each source. Raise it."
            )
        for key in ("average_from", "head_steps"):
            start = getattr(self.config.training, key)
            if start is not None and start >= backbone.steps:
                raise UserError(f"training.{key} is {start}. It must be below {section}.steps, {backbone.steps}.")
        check_compute(self.config.compute, settings, backbone)


def check_compute(compute: Compute, settings: MethodSettings, backbone: BackboneSpec) -> None:
    if settings.second_order() and (compute.processes > 1 or compute.compile):
        raise UserError(
            "Second-order gradients (mdsdi.meta_rule: paper) work neither on several processes nor compiled. "
            "Set compute.processes: 1 and compute.compile: false, or use the released rule."
        )
    if backbone.arch.startswith(TIMM_PREFIX):
        if importlib.util.find_spec("timm") is None:
            raise UserError(f"resnet.arch is {backbone.arch}, which needs timm. Run `pip install timm`.")
        if compute.save_memory:
            raise UserError("compute.save_memory works on the ConvNet and torchvision's ResNets only. Turn it off.")


def _resnet_replacements(replacements: dict[str, Any], network: dict[str, Any], method: str) -> dict[str, Any]:
    changes = {key.removeprefix("resnet_"): value for key, value in replacements.items() if value is not None}
    for key in changes.keys() - network.keys():
        raise UserError(f"{method}.resnet_{key} replaces no key of `resnet`. {nearest(key, network)}")
    return changes


def _backbone(network: dict[str, Any], kind: str, dataset: str) -> BackboneSpec:
    interval = network["validate_every"] or VALIDATE_EVERY.get(dataset, VALIDATE_EVERY[kind])
    backbone = BackboneSpec(**{"arch": "convnet", **network, "validate_every": interval})
    if backbone.weights and backbone.weights.endswith(".safetensors"):
        file = user_path(backbone.weights)
        if not file.is_file():
            raise UserError(f"resnet.weights is {backbone.weights}, and there is no such file. Correct the path.")
        return replace(backbone, weights_sha256=_weights_digest(file.resolve(), file.stat().st_mtime_ns))
    if backbone.weights and not re.fullmatch(r"none|DEFAULT|IMAGENET1K_V\d|[\w.-]+/[\w.-]+", backbone.weights):
        choices = ["IMAGENET1K_V1", "IMAGENET1K_V2", "none", "OWNER/HUB_MODEL", "FILE.safetensors"]
        raise UserError(f"resnet.weights is '{backbone.weights}'. {nearest(backbone.weights, choices)}")
    return backbone


@cache
def _weights_digest(file: Path, _modified: int) -> str:
    return file_digest(file)


def _check_grid(config: Config) -> None:
    grid = config.grid
    for key in ("datasets", "test_envs", "methods", "ablation_envs", "ablations", "seeds"):
        items = getattr(grid, key)
        for item in items:
            if items.count(item) > 1:
                raise UserError(f"grid.{key} names {item} twice. Remove one.")
    if not grid.seeds:
        raise UserError("grid.seeds is empty. Give at least one, such as [0].")
    for key, known in (
        ("datasets", config.dataset_names),
        ("methods", config.method_names),
        ("ablations", config.method_names),
    ):
        for name in getattr(grid, key):
            if name not in known:
                raise UserError(f"grid.{key} names the unknown '{name}'. {nearest(name, known)}")
    for key in ("test_envs", "ablation_envs"):
        for env in getattr(grid, key):
            _check_env(env, f"grid.{key}", grid.datasets)
    envs = (grid.test_envs if grid.methods else []) + (grid.ablation_envs if grid.ablations else [])
    for dataset in set(grid.datasets) - {env.split("/")[0] for env in envs}:
        raise UserError(
            f"grid.datasets names {dataset}, but no run uses it. Give it grid.test_envs and grid.methods, or let "
            f"`mdsdi profile quick --datasets {','.join(grid.datasets)}` write the grid."
        )


def _check_env(env: str, key: str, datasets: list[str]) -> None:
    if not re.fullmatch(r"\w+/[\w-]+", env):
        raise UserError(f"{key} names '{env}'. Write dataset/domain, such as rotated_mnist/rot30.")
    dataset, domain = env.split("/")
    if dataset not in datasets:
        raise UserError(f"{key} names '{env}', but grid.datasets lacks {dataset}. {nearest(dataset, datasets)}")
    if dataset in CATALOGUE and domain not in (known := CATALOGUE[dataset].test_envs):
        raise UserError(f"{key} names '{env}', which cannot be held out. {nearest(domain, known)}")
