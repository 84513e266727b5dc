"""The plan stage's outputs: for each later stage, one small file with only what that stage uses."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mdsdi.data.cache_validation import READER
from mdsdi.data.recipe import Recipe, recipe_for
from mdsdi.errors import UserError
from mdsdi.spec.config import Config
from mdsdi.spec.paths import PLAN
from mdsdi.spec.records import read_record, write_record

T = TypeVar("T")
DOWNLOAD_PLAN = "download"  # its copy, in the stage's output


@dataclass(frozen=True)
class DownloadPlan:
    """`stamp` changes with the user's files behind the dataset, and `reader` when a benchmark may be read otherwise."""

    recipe: Recipe
    stamp: str
    reader: int = 0

    @staticmethod
    def of(config: Config, dataset: str) -> "DownloadPlan":
        recipe = recipe_for(config, dataset)
        return DownloadPlan(recipe, stamp_of(config, dataset), 0 if recipe.own or recipe.digits else READER)

    def made(self, folder: Path) -> bool:
        """Whether `folder` is the output of a download stage with this plan."""
        try:
            return read_record(folder / f"{DOWNLOAD_PLAN}.json", "plan", DownloadPlan) == self
        except (FileNotFoundError, UserError):
            return False


def stamp_of(config: Config, dataset: str) -> str:
    """Of the user's files behind a dataset of the grid. Empty where there are none."""
    if dataset not in config.grid.datasets or not (dataset in config.own_datasets or config.data.root):
        return ""
    from mdsdi.data.sources import source_stamp

    try:
        return source_stamp(recipe_for(config, dataset))
    except (UserError, OSError):  # the stages of that dataset report it, and the others go on
        return "unreadable"


@dataclass(frozen=True)
class SweepPlan:
    """A digest of each dataset's download plan and runs."""

    datasets: dict[str, str]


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
