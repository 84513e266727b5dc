"""What can be said of a new site without a label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdsdi.sites.expectation import COVERAGE, Expectation, expect
from mdsdi.sites.neighbours import distance_to_nearest
from mdsdi.sites.picking import pick_rows
from mdsdi.sites.shift import Shift, measure_shift
from mdsdi.sites.study import SourceStudy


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
