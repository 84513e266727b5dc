"""Signs that the best candidate is still no use: it guesses, or it never finds a class."""

from collections.abc import Sequence

import numpy as np

from mdsdi.comparison.holding_out import HeldOut
from mdsdi.errors import listed, shortened
from mdsdi.linear.metrics import balanced_accuracy

# Of the way from guessing to being always right.
LEAST_SKILL = 0.15
# Fewer images than this may all be missed by bad luck.
FEWEST_OF_A_CLASS = 10


def flaws(held_out: HeldOut, classes: Sequence[str], answers: np.ndarray) -> list[str]:
    """Sentences on held-out answers. There are none where the model is of some use."""
    labels = held_out.folds.labels
    found = []
    if guessing := _near_chance(labels, answers):
        found.append(f"It is hardly better than guessing: {guessing}.")
    elif held_out.kind != "cross-validation":
        guessed_sites = []
        for site, rows in zip(held_out.names.values(), held_out.folds.site_rows, strict=True):
            if guessing := _near_chance(labels[rows], answers[rows]):
                guessed_sites.append(f"{shortened(site)} ({guessing})")
        if guessed_sites:
            found.append(f"It is hardly better than guessing at {listed(guessed_sites, 3)}.")
    sizes = np.bincount(labels, minlength=len(classes))
    hits = np.bincount(labels[answers == labels], minlength=len(classes))
    if lost := np.flatnonzero((sizes >= FEWEST_OF_A_CLASS) & (hits == 0)).tolist():
        names = (f"'{shortened(classes[label])}' ({sizes[label]:,} images)" for label in lost)
        found.append(f"It never finds {listed(names, 3)}.")
    return found


def _near_chance(labels: np.ndarray, answers: np.ndarray) -> str | None:
    """Balanced accuracy, since always answering the commonest class can have a high plain one."""
    is_counted = np.bincount(labels)[labels] >= FEWEST_OF_A_CLASS
    present = len(np.unique(labels[is_counted]))
    if present < 2:
        return None
    chance = 100 / present
    score = balanced_accuracy(labels[is_counted], answers[is_counted])
    if score >= chance + LEAST_SKILL * (100 - chance):
        return None
    return f"a balanced accuracy of {score:.1f}%, against {chance:.1f}%"
