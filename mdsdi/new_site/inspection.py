"""What can be said of a new site without a label."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdsdi.new_site.expectation import COVERAGE, Expectation, expect
from mdsdi.new_site.shift import Shift, distance_to_nearest, measure_shift
from mdsdi.new_site.study import SourceStudy

LEAST_DOUBT = 1e-3


@dataclass(frozen=True)
class Inspection:
    """`names`, `probabilities` and `distances` to the nearest source image have a row for each. `picks` are rows."""

    classes: list[str]
    names: list[str]
    probabilities: np.ndarray
    distances: np.ndarray
    is_unfamiliar: np.ndarray
    shift: Shift
    expectation: Expectation
    picks: list[int]
    rehearsal: str
    notes: list[str]

    @property
    def predicted(self) -> list[str]:
        return [self.classes[label] for label in self.probabilities.argmax(1)]

    @property
    def class_mix(self) -> dict[str, float]:
        """The share of the images that is taken for each class, in percent."""
        counts = np.bincount(self.probabilities.argmax(1), minlength=len(self.classes))
        return dict(zip(self.classes, (100 * counts / len(self.names)).tolist(), strict=True))

    @property
    def unfamiliar(self) -> list[int]:
        """The rows that resemble nothing in training, the strangest first."""
        order = np.argsort(-self.distances, kind="stable")
        return [int(row) for row in order[self.is_unfamiliar[order]]]

    def as_json(self) -> dict[str, Any]:
        shift = self.shift
        return {
            "format": "mdsdi-inspection",
            "version": 1,
            "images": len(self.names),
            "shift": {
                "verdict": shift.verdict,
                "alarm": shift.is_alarm,
                "distance": shift.distance,
                "between_sources": shift.between_sources,
            },
            "expected_accuracy": self.expectation._asdict() | {"coverage": COVERAGE},
            "class_mix": self.class_mix,
            "unfamiliar": [self.names[row] for row in self.unfamiliar],
            "picks": [self.names[row] for row in self.picks],
            "notes": self.notes,
        }


def inspect_site(
    study: SourceStudy,
    classes: list[str],
    names: list[str],
    features: np.ndarray,
    logits: np.ndarray,
    pick: int = 0,
    notes: Sequence[str] = (),
) -> Inspection:
    """`logits` are the model's, before calibration."""
    statistics = study.statistics
    probabilities = study.calibration.probabilities(logits)
    distances = distance_to_nearest(features, statistics.sample.features)
    return Inspection(
        classes=classes,
        names=names,
        probabilities=probabilities,
        distances=distances,
        is_unfamiliar=distances > statistics.findings.familiar_distance,
        shift=measure_shift(statistics.sample, features, logits.argmax(1)),
        expectation=expect(probabilities, statistics.findings.misses),
        picks=pick_rows(features, probabilities, pick),
        rehearsal=statistics.findings.rehearsal.verdict,
        notes=list(notes),
    )


def pick_rows(features: np.ndarray, probabilities: np.ndarray, count: int) -> list[int]:
    """Distinct rows, the one that stands for the most doubt first."""
    if not count:
        return []
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    second, first = np.sort(probabilities, 1)[:, -2:].T
    doubt = 1 - (first - second) + LEAST_DOUBT
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct features than picks
        clusters = KMeans(count, n_init=1, random_state=0).fit(features, sample_weight=doubt)
    distances = clusters.transform(features)
    picks = []
    for cluster in np.argsort(-np.bincount(clusters.labels_, doubt, count), kind="stable"):
        picks.append(int(distances[:, cluster].argmin()))
        distances[picks[-1]] = np.inf
    return picks
