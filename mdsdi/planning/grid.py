"""The runs that a configuration implies."""

import re
from dataclasses import dataclass
from pathlib import Path

from mdsdi.planning.planner import Planner
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.config import Config
from mdsdi.spec.paths import MODELS
from mdsdi.spec.runs import RunSpec
from mdsdi.util.errors import UserError, nearest

ABLATION_PREFIX = "ablation-"


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    draw: int

    @property
    def folder_name(self) -> str:
        return f"seed{self.spec.seed}" + (f"-draw{self.draw}" if self.draw else "")


@dataclass(frozen=True)
class TrainStage:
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


def plan_stages(config: Config) -> list[TrainStage]:
    _check_grid(config)
    grid = config.grid
    stages = []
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
                stages.append(
                    TrainStage(dataset, test_env, name, ablation, config.own_methods.get(planner.method), runs)
                )
            if planner.file and envs:
                from mdsdi.planning.trial import try_one_step

                try_one_step(runs[0].spec, planner.file)
    if not stages:
        raise UserError("The grid is empty. Fill grid.test_envs and grid.methods, or run `mdsdi profile quick`.")
    return stages


def distinct_runs(stages: list[TrainStage]) -> list[tuple[TrainStage, PlannedRun]]:
    """Each run once, though two tables may show it."""
    found: dict[str, tuple[TrainStage, PlannedRun]] = {}
    for stage in stages:
        for run in stage.runs:
            found.setdefault(run.spec.identity, (stage, run))
    return list(found.values())


def _check_grid(config: Config) -> None:
    grid = config.grid
    for key in ("datasets", "test_envs", "methods", "ablation_envs", "ablations", "seeds"):
        items = getattr(grid, key)
        for item in items:
            if items.count(item) > 1:
                raise UserError(f"grid.{key} names {item} twice. Remove one.")
    if not grid.seeds:
        raise UserError("grid.seeds is empty. Give at least one, such as [0].")
    for name in grid.datasets:
        if name not in config.dataset_names:
            raise UserError(f"grid.datasets names the unknown '{name}'. {nearest(name, config.dataset_names)}")
    for key in ("methods", "ablations"):
        for name in getattr(grid, key):
            config.unwrap(name, f"grid.{key} names the unknown '{name}'.")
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
