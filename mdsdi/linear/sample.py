"""Labelled features from one site or several."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mdsdi.util.seeds import stream

FOLDS = 5
SAMPLE_SIZE = 2000
LEAST_FOR_A_CLASS = 20


class Sample(NamedTuple):
    """One row for each image. Features have a length of about 1."""

    features: np.ndarray
    labels: np.ndarray
    sites: np.ndarray

    def take(self, rows: np.ndarray) -> "Sample":
        return Sample(self.features[rows], self.labels[rows], self.sites[rows])

    def with_site(self, features: np.ndarray, labels: np.ndarray) -> "Sample":
        """These rows too, as one more site."""
        sites = np.full(len(labels), self.sites.max() + 1)
        return Sample(*(np.concatenate(pair) for pair in zip(self, (features, labels, sites), strict=True)))


def sample_rows(labels: np.ndarray, sites: np.ndarray, size: int = SAMPLE_SIZE) -> np.ndarray:
    """The rows that stand for a dataset of any size. Each class of each site gives one in turn."""
    size = max(size, LEAST_FOR_A_CLASS * size // SAMPLE_SIZE * len(np.unique(labels)))
    cells = labels.astype(np.int64) * (sites.max() + 1) + sites
    shuffled = stream("sample").permutation(len(labels))
    by_cell = shuffled[np.argsort(cells[shuffled], kind="stable")]
    turn = np.empty(len(labels), int)
    turn[by_cell] = np.arange(len(labels)) - np.searchsorted(cells[by_cell], cells[by_cell])
    return np.sort(shuffled[np.argsort(turn[shuffled], kind="stable")[:size]])


def in_real_mix(labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A mask that thins the sample `rows`, which favours rare classes, back to the mix of all `labels`."""
    sampled = np.bincount(labels[rows], minlength=labels.max() + 1)
    stands_for = np.bincount(labels) / np.maximum(sampled, 1)
    return np.asarray(stream("real mix").rand(len(rows)) < stands_for[labels[rows]] / stands_for.max())


def group_sums(features: np.ndarray, groups: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's summed features, and its size as a column."""
    from scipy.sparse import csr_array

    rows = len(groups)
    members = csr_array((np.ones(rows, features.dtype), (groups, np.arange(rows))), shape=(count, rows))
    return members @ features, np.bincount(groups, minlength=count).astype(features.dtype)[:, None]


def group_means(features: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Zero for a group without a row."""
    sums, sizes = group_sums(features, groups, count)
    return sums / np.maximum(sizes, 1)


def folds(groups: np.ndarray, labels: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Up to FOLDS masks that deal the groups out in turn. With `labels` they go class by class, by their first row."""
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    place = np.arange(len(first_rows)) if labels is None else np.argsort(np.argsort(labels[first_rows], kind="stable"))
    fold_of_row = place[group_of_row] % FOLDS
    for fold in np.unique(fold_of_row):
        yield fold_of_row == fold
