"""What is compared, and how each did on the sites that it never saw."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from mdsdi.linear.folds import Folds
from mdsdi.spec.backbone_config import TIMM_PREFIX
from mdsdi.spec.runs import AVERAGE, BackboneSpec


class Encoder(NamedTuple):
    """A backbone, whose features are averaged over this many views of a picture, and may come from several blocks."""

    arch: str
    views: int = 1
    blocks: int | None = None

    @staticmethod
    def of(backbone: BackboneSpec) -> "Encoder":
        return Encoder(backbone.arch, backbone.views, backbone.blocks)

    @property
    def full_name(self) -> str:
        return self._described(self.arch)

    def __str__(self) -> str:
        return self._described(short_name(self.arch))

    def _described(self, name: str) -> str:
        parts = [f"{self.views} views"] if self.views > 1 else []
        if self.blocks:
            parts.append(f"{self.blocks} block{'s' if self.blocks > 1 else ''}")
        return f"{name} with {' and '.join(parts)}" if parts else name


class Candidate(NamedTuple):
    """A linear head, a method or a tuning, on the backbone with this `arch`. An ensemble has `members` instead."""

    method: str
    backbone: str
    views: int = 1
    blocks: int | None = None
    members: tuple["Candidate", ...] = ()

    @staticmethod
    def ensemble_of(members: Sequence["Candidate"]) -> "Candidate":
        return Candidate(AVERAGE, "", members=tuple(members))

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.backbone, self.views, self.blocks)

    @property
    def backbone_name(self) -> str:
        return f"{len(self.members)} candidates" if self.members else str(self.encoder)

    def __str__(self) -> str:
        return f"an ensemble of {self.backbone_name}" if self.members else f"{self.method} on {self.backbone_name}"

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"members": [member.as_json() for member in self.members]}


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
