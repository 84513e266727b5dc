"""The plan stage's outputs: for each later stage, one small file with only what that stage uses."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mdsdi.data.recipe import Recipe
from mdsdi.spec.paths import PLAN
from mdsdi.spec.records import read_record, write_record

T = TypeVar("T")


@dataclass(frozen=True)
class DownloadPlan:
    recipe: Recipe
    stamp: str


@dataclass(frozen=True)
class SplitPlan:
    seeds: list[int]
    validation_fraction: float
    test_envs: list[str]
    code: str


@dataclass(frozen=True)
class EvaluatePlan:
    """`cells` gives each train stage's id and a digest of its runs."""

    cells: dict[str, str]
    code: str


@dataclass(frozen=True)
class RecordsPlan:
    code: str


def write_plan(folder: Path, name: str, plan: object) -> None:
    write_record(folder / f"{name}.json", "plan", plan)


def read_plan(name: str, cls: type[T]) -> T:
    return read_record(PLAN / f"{name}.json", "plan", cls)
