"""The labels that a person gave to some images of a new site."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from mdsdi.data.images import UnreadableImageError
from mdsdi.data.manifest import MissingColumnsError, read_manifest
from mdsdi.spec.data_config import OwnDataset
from mdsdi.util.errors import UserError, listed, warn


@dataclass(frozen=True)
class SiteLabels:
    """`classes` are the model's, and then any new ones. `by_digest` gives the class of each file's content."""

    classes: list[str]
    files: list[Path] = field(default_factory=list)
    by_digest: dict[bytes, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _spelling(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").replace("-", " ").split())


def read_labels(file: Path, known: list[str], open_image: Callable[[Path], object]) -> SiteLabels:
    """From a table with the columns path and label. A label matches a `known` class in any letter case."""
    if not file.is_file():
        raise UserError(f"--labels {file} is no file. Give a CSV with the columns path and label.")
    try:
        examples = read_manifest(file, OwnDataset(str(file))).examples
    except MissingColumnsError as error:
        raise UserError(
            f"{file} lacks the column(s) {listed(error.missing)}. Name its columns path and label."
        ) from None
    found = SiteLabels(list(known))
    numbers = {_spelling(name): number for number, name in enumerate(known)}
    first_names: dict[bytes, str] = {}
    for example in examples:
        if _spelling(example.label) not in numbers:
            numbers[_spelling(example.label)] = len(found.classes)
            found.classes.append(example.label)
        label = known.index(example.label) if example.label in known else numbers[_spelling(example.label)]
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
