"""The classes that a model loses at each site, and what it takes them for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from mdsdi.comparison.holding_out import HeldOut
from mdsdi.errors import shortened

WEAKEST_OF_A_SITE = 2
PICTURES = 6


@dataclass(frozen=True)
class Weakness:
    """Of the `images` of a class at a site, `missed` were wrong, and `confused` of those were `read_as` one class.

    `examples` are the most confident mistakes, each as its row and the answer.
    """

    site: str
    label: str
    images: int
    missed: int
    read_as: str
    confused: int
    examples: list[tuple[int, str]]

    @property
    def share_missed(self) -> float:
        return self.missed / self.images

    def __str__(self) -> str:
        return (
            f"At {shortened(self.site)}, {self.missed} of {self.images} '{shortened(self.label)}' were missed, "
            f"{self.confused} of them read as '{shortened(self.read_as)}'."
        )

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "examples"}


def weaknesses(held_out: HeldOut, classes: Sequence[str], logits: np.ndarray) -> list[Weakness]:
    """The worst first. Parts drawn at random are no sites, and are pooled."""
    labels = held_out.folds.labels
    places = dict(zip(held_out.names.values(), held_out.folds.site_rows, strict=True))
    if held_out.kind == "cross-validation":
        places = {"this site": np.arange(len(labels))}
    answers = logits.argmax(1)
    margins = logits.max(1) - logits[np.arange(len(labels)), labels]
    found = []
    for site, rows in places.items():
        wrong = rows[answers[rows] != labels[rows]]
        wrong = wrong[np.argsort(-margins[wrong], kind="stable")]
        at_site = []
        for label in np.unique(labels[wrong]):
            missed = wrong[labels[wrong] == label]
            taken_for = np.bincount(answers[missed])
            at_site.append(
                Weakness(
                    site=site,
                    label=classes[label],
                    images=int((labels[rows] == label).sum()),
                    missed=len(missed),
                    read_as=classes[int(taken_for.argmax())],
                    confused=int(taken_for.max()),
                    examples=[(int(row), classes[answers[row]]) for row in missed[:PICTURES]],
                )
            )
        found += sorted(at_site, key=_gravity, reverse=True)[:WEAKEST_OF_A_SITE]
    return sorted(found, key=_gravity, reverse=True)


def _gravity(weakness: Weakness) -> float:
    """One mistake in one image must not outrank 23 in 35."""
    return weakness.missed / (weakness.images + 2)
