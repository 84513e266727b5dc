"""Each domain's split into training and validation rows, from the dataset and the seed alone."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mdsdi.data.joint_split import place_jointly
from mdsdi.data.stored import StoredDataset, as_units
from mdsdi.spec.records import read_arrays, write_arrays
from mdsdi.util.errors import UserError, listed
from mdsdi.util.files import digest
from mdsdi.util.seeds import stream


class SourceSplit(NamedTuple):
    """`train` and `validation` hold the rows of each of `sources`. `note` tells what was left out, if anything."""

    sources: list[str]
    train: list[np.ndarray]
    validation: list[np.ndarray]
    note: str | None


def rows_apart_from(dataset: StoredDataset, held_out: Sequence[str]) -> dict[str, np.ndarray]:
    """Each other domain's rows, without the groups that a held-out domain has too. A domain may be left with none."""
    rows = {domain: dataset.rows_of(domain) for domain in dataset.info.domains if domain not in held_out}
    if not (held_out and dataset.info.hides_groups):
        return rows
    hidden = np.concatenate([dataset.units[dataset.rows_of(domain)] for domain in held_out])
    return {domain: own[~np.isin(dataset.units[own], hidden)] for domain, own in rows.items()}


def split_sources(
    dataset: StoredDataset, held_out: Sequence[str], seed: int, fraction: float, mask: np.ndarray | None = None
) -> SourceSplit:
    """A run's rows. `mask` is the first draw, where a split file holds it.

    A source that loses all its groups but one to the held-out domains is left out whole.
    """
    rows = rows_apart_from(dataset, held_out)
    lost = {domain: len(dataset.rows_of(domain)) - len(own) for domain, own in rows.items()}
    spent = [domain for domain, own in rows.items() if lost[domain] and len(np.unique(dataset.units[own])) < 2]
    rows = {domain: own for domain, own in rows.items() if domain not in spent}
    if spent and not rows:
        raise nothing_left_error(listed(held_out))
    mask = _mended(_first_draw(dataset, seed, fraction) if mask is None else mask, dataset, rows, seed, fraction)
    sides = [_two_sides(dataset, mask, domain, own) for domain, own in rows.items()]
    note = None
    if total := sum(lost.values()):
        note = f"Left out {total:,} image(s) of the sources, whose groups also stand in {listed(held_out)}."
    if spent:
        note = f"{note} That leaves too few groups of {listed(spent)} to train and validate on, so it is no source."
    return SourceSplit(list(rows), [train for train, _ in sides], [validation for _, validation in sides], note)


def nothing_left_error(held_out: str) -> UserError:
    return UserError(
        f"Holding out {held_out} leaves nothing to train on, since the other domains have the same groups, or copies "
        "of the same pictures. `mdsdi data check` names them. If each site numbers its own groups, set the dataset's "
        "`shared_groups: keep`; if the sites are meant to show the same pictures, `group_copies: false`."
    )


def validation_mask(dataset: StoredDataset, seed: int, fraction: float) -> np.ndarray:
    """True for the rows that validate when all domains train. A group has one side, in every domain."""
    return _mended(_first_draw(dataset, seed, fraction), dataset, rows_apart_from(dataset, []), seed, fraction)


def _first_draw(dataset: StoredDataset, seed: int, fraction: float) -> np.ndarray:
    """Domain by domain. Stored runs were split so, which is why this stands wherever it works."""
    mask = np.zeros(len(dataset.labels), bool)
    group_validates: dict[int, bool] = {}
    for domain in dataset.info.domains:
        rows = dataset.rows_of(domain)
        names, inverse, sizes = np.unique(as_units(dataset.groups[rows]), return_inverse=True, return_counts=True)
        sides = [group_validates.get(name) for name in names.tolist()]
        wanted = max(1, round(fraction * len(rows)))
        taken = sum(size for size, side in zip(sizes, sides, strict=True) if side)
        open_units = [unit for unit in stream("split", seed, domain).permutation(len(names)) if sides[unit] is None]
        if open_units and False not in sides:
            sides[open_units.pop()] = False  # something must be left to train on
        for unit in open_units:
            sides[unit] = bool(taken == 0 or taken + sizes[unit] / 2 <= wanted)
            if sides[unit]:
                taken += sizes[unit]
        group_validates |= {name: bool(side) for name, side in zip(names.tolist(), sides, strict=True) if name >= 0}
        mask[rows] = np.array(sides, bool)[inverse]
    return mask


def _mended(
    mask: np.ndarray, dataset: StoredDataset, rows: Mapping[str, np.ndarray], seed: int, fraction: float
) -> np.ndarray:
    """`mask`, unless it leaves on one side a domain that has groups for both."""
    units = as_units(dataset.groups)
    if all(_has_both_sides(mask[own]) or len(np.unique(units[own])) < 2 for own in rows.values()):
        return mask
    return place_jointly(list(rows.values()), units, dataset.labels, fraction, stream("joint split", seed))


def _has_both_sides(validates: np.ndarray) -> bool:
    return bool(validates.any() and not validates.all())


def source_rows(dataset: StoredDataset, mask: np.ndarray, domain: str) -> tuple[np.ndarray, np.ndarray]:
    """A source's training rows and validation rows, with nothing held out."""
    return _two_sides(dataset, mask, domain, dataset.rows_of(domain))


def _two_sides(
    dataset: StoredDataset, mask: np.ndarray, domain: str, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if not _has_both_sides(mask[rows]):
        raise UserError(
            f"Domain {domain} of {dataset.info.name} cannot give both a training and a validation image: it has "
            f"{len(rows)} image(s), and a group stays on one side. Add images or groups, or hold this domain out."
        )
    return rows[~mask[rows]], rows[mask[rows]]


def write_split(file: Path, dataset: StoredDataset, seed: int, fraction: float) -> None:
    """The first draw, which a run mends if one of its own sources needs that."""
    # The fingerprint makes the file, and so the train stages, change with any image.
    header = {"dataset": dataset.info.fingerprint}
    if dataset.info.hazards:
        header["hazards"] = digest(asdict(dataset.info.hazards))
    write_arrays(file, "split", {"validation": _first_draw(dataset, seed, fraction)}, header)


def read_split(file: Path) -> np.ndarray:
    return read_arrays(file, "split")[0]["validation"]
