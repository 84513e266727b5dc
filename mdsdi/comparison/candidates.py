"""What is compared, and how each did on the sites that it never saw."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from mdsdi.evaluation.folds import Folds
from mdsdi.spec.backbone_config import TIMM_PREFIX


class Encoder(NamedTuple):
    """A backbone, whose features are averaged over this many views of a picture."""

    arch: str
    views: int = 1

    @property
    def full_name(self) -> str:
        return self._with_views(self.arch)

    def __str__(self) -> str:
        return self._with_views(short_name(self.arch))

    def _with_views(self, name: str) -> str:
        return name if self.views == 1 else f"{name} with {self.views} views"


class Candidate(NamedTuple):
    """A linear head or a method, on the backbone with this `arch`."""

    method: str
    backbone: str
    views: int = 1

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.backbone, self.views)

    @property
    def backbone_name(self) -> str:
        return str(self.encoder)

    def __str__(self) -> str:
        return f"{self.method} on {self.backbone_name}"


def short_name(arch: str) -> str:
    return PurePath(arch.partition("@")[0].removeprefix(TIMM_PREFIX)).name or arch


@dataclass(frozen=True)
class HeldOutScores:
    """`scores` in the comparison's metric and plain `accuracies` are [seeds, sites], and NaN where not scored.

    `hits` is the share of the seeds that got each image right.
    """

    scores: np.ndarray
    accuracies: np.ndarray
    hits: np.ndarray | None = None

    @staticmethod
    def of(folds: Folds, metric: str, predictions: np.ndarray) -> "HeldOutScores":
        """`predictions` is [seeds, images]."""
        return HeldOutScores(
            np.stack([folds.scores(metric, of_seed) for of_seed in predictions]),
            np.stack([folds.scores("accuracy", of_seed) for of_seed in predictions]),
            (predictions == folds.labels).mean(0),
        )

    @property
    def by_site(self) -> np.ndarray:
        return np.asarray(self.scores.mean(0))
