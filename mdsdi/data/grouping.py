"""Which images must stay on one side of a split: a patient's, and the copies of one picture."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from mdsdi.util.errors import listed

# Roboflow names the altered copies of NAME.jpg as NAME_jpg.rf.HASH.jpg.
_ALTERED_COPY = re.compile(r"([^/]+)\.rf\.\w+\.\w+$")
# Duplicates up to this share can move a validation score by little more, which is worth no other split.
HARMLESS_DUPLICATES = 0.02


class Seen(NamedTuple):
    """An image that decodes. `first` is the earliest row of its domain with the same pixels."""

    domain: str
    label: str
    name: str
    group: str | None
    patient: str | None
    first: int


class Groups(NamedTuple):
    """`names` has one for each row, or None. `shared` are those that stand in several domains."""

    names: list[str | None]
    shared: list[str]
    notes: list[str]


def conflicts(rows: list[Seen]) -> list[list[Seen]]:
    """The pictures that have several labels in one domain, each as its rows."""
    return [copies for copies in _copies(rows) if len({row.label for row in copies}) > 1]


def _copies(rows: list[Seen]) -> list[list[Seen]]:
    copies: dict[int, list[Seen]] = {}
    for number, row in enumerate(rows):
        if row.first != number:
            copies.setdefault(row.first, [rows[row.first]]).append(row)
    return list(copies.values())


def find_groups(rows: list[Seen]) -> Groups:
    """A row's own group or else its DICOM patient, joined with those of its copies."""
    names, notes = _with_patients(rows)
    given = list(names)
    altered = _sets_by((row.domain, found[1]) if (found := _ALTERED_COPY.search(row.name)) else None for row in rows)
    if altered:
        count = sum(map(len, altered))
        notes.append(f"{count:,} images are altered copies of {len(altered):,}, and stay on one side of the split.")
    identical = _sets_by(row.first for row in rows)
    if conflicts(rows) or sum(len(same) - 1 for same in identical) > HARMLESS_DUPLICATES * len(rows):
        names = _joined(names, altered + identical)
    else:
        names = _joined(names, altered)
    domains = defaultdict(set)
    for row, name in zip(rows, given, strict=True):
        domains[name].add(row.domain)
    return Groups(names, sorted(name for name, its in domains.items() if name and len(its) > 1), notes)


def _with_patients(rows: list[Seen]) -> tuple[list[str | None], list[str]]:
    patients = {row.patient for row in rows if row.patient and not row.group}
    if len(patients) > 1:
        note = f"The DICOM files name {len(patients):,} patients, and each stays on one side of the split."
        return [row.group or row.patient for row in rows], [note]
    notes = []
    if patients:
        notes.append(
            f"Every DICOM file names the patient {listed(patients)}, as after anonymising, so that makes no group. "
            "Give the patients in a manifest's `group` column."
        )
    return [row.group for row in rows], notes


def _sets_by(keys: Iterable[Hashable]) -> list[list[int]]:
    """The rows that share a key other than None."""
    sets = defaultdict(list)
    for number, key in enumerate(keys):
        if key is not None:
            sets[key].append(number)
    return [numbers for numbers in sets.values() if len(numbers) > 1]


def _joined(names: list[str | None], sets: list[list[int]]) -> list[str | None]:
    """The groups once each set of rows has one. Two groups that share a picture become one."""
    names = list(names)
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        path = []
        while name in parents:
            path.append(name)
            name = parents[name]
        parents.update(dict.fromkeys(path, name))
        return name

    for numbers in sets:
        roots = set()
        for number in numbers:
            names[number] = name = names[number] or f"copies of row {number}"
            roots.add(root(name))
        first, *others = sorted(roots)
        parents.update(dict.fromkeys(others, first))
    return [name and root(name) for name in names]
