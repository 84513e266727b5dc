"""The numbers printed in the paper. They are only ever shown under the word "published"."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mdsdi.spec.catalogue import CATALOGUE

FILE = Path(__file__).with_name("published.csv")
AVERAGE = "average"
METHOD_TABLES = {
    "colored_mnist": 4,
    "rotated_mnist": 5,
    "vlcs": 6,
    "pacs": 7,
    "office_home": 8,
    "terra_incognita": 9,
    "domain_net": 10,
}
ABLATION_TABLES = {"background_colored_mnist": 2, "pacs": 11}


class Published(NamedTuple):
    accuracy: float
    spread: float | None


@cache
def _cells() -> dict[tuple[int, str, str, str], Published]:
    with FILE.open(newline="") as stream:
        return {
            (int(row["table"]), row["dataset"], row["method"], row["test_env"]): Published(
                float(row["accuracy"]), float(row["spread"]) if row["spread"] else None
            )
            for row in csv.DictReader(stream)
        }


def published(dataset: str, method: str, test_env: str, table: int | None = None) -> Published | None:
    """A cell of `table`, or else of the first table that has it."""
    tables = [table, 1, METHOD_TABLES.get(dataset), ABLATION_TABLES.get(dataset)]
    return next((cell for number in tables if (cell := _cells().get((number or 0, dataset, method, test_env)))), None)


def published_average(dataset: str, method: str) -> Published | None:
    only = CATALOGUE[dataset].only_held_out if dataset in CATALOGUE else None
    return published(dataset, method, only or AVERAGE)
