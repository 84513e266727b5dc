"""Placing groups in training or validation over all domains at once, with each class in proportion."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

ATTEMPTS = 50
# For each unit, its number of images in each cell: a domain, or a class in a domain.
Cells = Mapping[int, Counter[Hashable]]


def place_jointly(
    domains: Sequence[np.ndarray], units: np.ndarray, labels: np.ndarray, fraction: float, random: np.random.RandomState
) -> np.ndarray:
    """True for the rows that validate. `domains` holds each one's rows, and `units` and `labels` have every row."""
    by_class: dict[int, Counter[Hashable]] = defaultdict(Counter)
    by_domain: dict[int, Counter[Hashable]] = defaultdict(Counter)
    for domain, rows in enumerate(domains):
        for unit, label in zip(units[rows].tolist(), labels[rows].tolist(), strict=True):
            by_class[unit][domain, label] += 1
            by_domain[unit][domain] += 1
    members = sorted((np.unique(units[rows]) for rows in domains), key=len)
    indispensable = _sole_holders(np.concatenate(domains), units, labels)
    for _ in range(ATTEMPTS):
        validates = _anchors([random.permutation(own).tolist() for own in members], indispensable)
        if all(len({validates[unit] for unit in own if unit in validates}) == min(2, len(own)) for own in members):
            break
    order = [unit for unit in random.permutation(list(by_class)).tolist() if unit not in indispensable]
    # Classes of a few images each ask for none, so the second pass tops up each domain as a whole.
    for cells in (by_class, by_domain):
        _fill(validates, order, cells, fraction)
    return np.isin(units, [unit for unit, side in validates.items() if side])


def _sole_holders(rows: np.ndarray, units: np.ndarray, labels: np.ndarray) -> set[int]:
    """The units that hold all the images of a class, and so should train."""
    pairs = np.unique(np.stack([labels[rows], units[rows]], 1), axis=0)
    is_alone = np.bincount(pairs[:, 0])[pairs[:, 0]] == 1
    return set(pairs[is_alone, 1].tolist())


def _anchors(members: list[list[int]], indispensable: set[int]) -> dict[int, bool]:
    """One unit on each side for every domain, as far as the earlier domains leave that open."""
    validates: dict[int, bool] = {}
    for own in members:
        undecided = sorted((unit for unit in own if unit not in validates), key=lambda unit: unit in indispensable)
        sides = {validates.get(unit) for unit in own}
        if undecided and False not in sides:
            validates[undecided.pop()] = False
        if undecided and True not in sides:
            validates[undecided[0]] = True
    return validates


def _fill(validates: dict[int, bool], order: list[int], cells: Cells, fraction: float) -> None:
    """Move to validation each undecided unit that brings its cells nearer to their share, in squared error."""
    excess: dict[Hashable, float] = defaultdict(float)
    for unit, counts in cells.items():
        for cell, count in counts.items():
            excess[cell] -= fraction * count
            if validates.get(unit):
                excess[cell] += count
    for unit in order:
        if unit in validates:
            continue
        if sum(count * (2 * excess[cell] + count) for cell, count in cells[unit].items()) < 0:
            validates[unit] = True
            for cell, count in cells[unit].items():
                excess[cell] += count
