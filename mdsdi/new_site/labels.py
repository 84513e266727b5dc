"""The labels that a person gave to some images of a new site."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from mdsdi.data.images import UnreadableImageError
from mdsdi.data.manifest import read_manifest
from mdsdi.data.names import class_finder, refuse_near_misses, usual_names
from mdsdi.data.sifting import refuse_joined_labels
from mdsdi.errors import UserError, warn
from mdsdi.spec.data_config import LABELS_SECTION, OwnDataset


@dataclass(frozen=True)
class SiteLabels:
    """`classes` are the model's, and then any new ones. `by_digest` gives the class of each file's content."""

    classes: list[str]
    files: list[Path] = field(default_factory=list)
    by_digest: dict[bytes, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_labels(file: Path, known: list[str], open_image: Callable[[Path], object], entry: OwnDataset) -> SiteLabels:
    """From a table with the columns path and label. `entry` says how to read it."""
    if not file.is_file():
        raise UserError(f"--labels {file} is no file. Give a CSV with the columns path and label.")
    examples = list(read_manifest(file, entry, LABELS_SECTION).examples)
    found = SiteLabels([*known, *_new_classes(Counter(example.label for example in examples), known, entry)])
    number_of = class_finder(found.classes)
    first_names: dict[bytes, str] = {}
    for example in examples:
        label = number_of(example.label)
        assert label is not None
        assert isinstance(example.image, Path)
        try:
            open_image(example.image)
        except UnreadableImageError as error:
            raise UserError(
                f"{file} labels {example.name}, which {error}. Correct the line: a relative path starts at the "
                "folder of that file."
            ) from None
        digest = hashlib.sha256(example.read()).digest()
        first_name = first_names.setdefault(digest, example.name)
        if found.by_digest.setdefault(digest, label) != label:
            raise UserError(f"{file} gives one image two labels, as {first_name} and {example.name}. Keep one.")
        found.files.append(example.image)
    counts = Counter(found.by_digest.values())
    for number, name in enumerate(found.classes[len(known) :], len(known)):
        note = f"'{name}' is a new class, with {counts[number]:,} labelled image(s)."
        for alike in get_close_matches(name, known, n=1):
            note += f" If you meant '{alike}', correct {file.name} and repeat the command."
        found.notes.append(note)
        warn(note)
    return found


def _new_classes(counts: Counter[str], known: list[str], entry: OwnDataset) -> list[str]:
    if entry.exact_names:
        return [label for label in counts if label not in known]
    number_of = class_finder(known)
    unknown = {label: count for label, count in counts.items() if number_of(label) is None}
    refuse_joined_labels(unknown, known, LABELS_SECTION)
    refuse_near_misses(unknown, known, LABELS_SECTION)
    rarer = usual_names(unknown)
    return [label for label in unknown if label not in rarer]
