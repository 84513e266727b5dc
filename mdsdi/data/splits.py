"""Each domain's split into training and validation rows, from the dataset and the seed alone."""

from pathlib import Path

import numpy as np

from mdsdi.data.stored import NO_GROUP, StoredDataset
from mdsdi.spec.records import read_arrays, write_arrays
from mdsdi.util.errors import UserError
from mdsdi.util.seeds import stream


def validation_mask(dataset: StoredDataset, seed: int, fraction: float) -> np.ndarray:
    """True for the rows that validate. A group has one side, in every domain that it appears in."""
    mask = np.zeros(len(dataset.labels), bool)
    group_validates: dict[int, bool] = {}
    for domain in dataset.info.domains:
        rows = dataset.rows_of(domain)
        # A row without a group is a unit of its own, under a number that no group has.
        units = np.where(dataset.groups[rows] == NO_GROUP, np.arange(len(rows)) - len(rows), dataset.groups[rows])
        names, inverse, sizes = np.unique(units, return_inverse=True, return_counts=True)
        sides = [group_validates.get(name) for name in names.tolist()]
        wanted = max(1, round(fraction * len(rows)))
        taken = sum(size for size, side in zip(sizes, sides, strict=True) if side)
        open_units = [unit for unit in stream("split", seed, domain).permutation(len(names)) if sides[unit] is None]
        if open_units and False not in sides:
            sides[open_units.pop()] = False  # something must be left to train on
        for unit in open_units:
            sides[unit] = bool(taken == 0 or taken + sizes[unit] / 2 <= wanted)
            taken += sizes[unit] * bool(sides[unit])
        group_validates |= {name: bool(side) for name, side in zip(names.tolist(), sides, strict=True) if name >= 0}
        mask[rows] = np.array(sides, bool)[inverse]
    return mask


def source_rows(dataset: StoredDataset, mask: np.ndarray, domain: str) -> tuple[np.ndarray, np.ndarray]:
    """A source's training rows and validation rows."""
    rows = dataset.rows_of(domain)
    if mask[rows].all() or not mask[rows].any():
        raise UserError(
            f"Domain {domain} of {dataset.info.name} cannot give both a training and a validation image: it has "
            f"{len(rows)} image(s), and a group stays on one side. Add images or groups, or hold this domain out."
        )
    return rows[~mask[rows]], rows[mask[rows]]


def write_split(file: Path, dataset: StoredDataset, seed: int, fraction: float) -> None:
    # The fingerprint makes the file, and so the train stages, change with any image.
    header = {"dataset": dataset.info.fingerprint}
    write_arrays(file, "split", {"validation": validation_mask(dataset, seed, fraction)}, header)


def read_split(file: Path) -> np.ndarray:
    return read_arrays(file, "split")[0]["validation"]
