"""An inspection as text, as a page and as a table of images."""

import csv
import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mdsdi.data.stored import StoredDataset
from mdsdi.errors import listed
from mdsdi.linear.stats import COVERAGE
from mdsdi.new_site.inspection import Inspection
from mdsdi.pages.escaping import csv_text
from mdsdi.pages.html import Section, Tile, page

SIDE = 160
MOST_SHOWN = 48
MOST_CLASSES_SHOWN = 12
MOST_SOURCES_SHOWN = 6
PICTURES_IN_A_ROW = 6
SHIFTS = {
    "none": "No shift: these images look like those of a source, or a mixture of sources.",
    "usual": "A shift, but no more than is usual for sites like the sources.",
    "large": "ALARM: these images differ from the sources by far more than the sources differ from each other.",
    "unmeasured": "ALARM: these images differ from the source. With one source there is no other to compare with.",
    "too few": "There are too few images to tell a shift from chance.",
}


def tile(picture: Image.Image, caption: str) -> Tile:
    """Shrunk at once, so that a page never holds many whole pictures."""
    picture.thumbnail((SIDE, SIDE))
    return Tile(picture, caption)


def table_text(rows: Iterable[dict[str, Any]], columns: list[str]) -> str:
    """As CSV, in which no text is a formula."""
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({key: csv_text(value) if isinstance(value, str) else value for key, value in row.items()})
    return text.getvalue()


def findings(found: Inspection) -> list[str]:
    shift = found.shift
    distances = f"Their mean distance to the sources is {shift.distance:.2f}"
    if shift.between_sources is not None:
        distances += f", and that between the sources {shift.between_sources:.2f}"
    mix = sorted(found.class_mix.items(), key=lambda item: -item[1])
    vanished = ""
    if found.vanished:
        vanished = (
            f" CAUTION: the model never answers {listed(found.vanished)} here. Either the site has none, or it misses "
            "all."
        )
    unfamiliar = "Every image resembles some in training."
    if found.unfamiliar:
        strangest = listed((found.names[row] for row in found.unfamiliar), 3)
        unfamiliar = f"{len(found.unfamiliar):,} image(s) resemble nothing in training: {strangest}."
    return [
        f"{len(found.names):,} images. {SHIFTS[shift.verdict]} {distances}.",
        _accuracy(found),
        f"Predicted classes: {listed(f'{name} {share:.0f}%' for name, share in mix)}.{vanished}",
        unfamiliar,
        found.rehearsal,
    ]


def _accuracy(found: Inspection) -> str:
    if measured := found.measured:
        return f"Measured accuracy on your random labels, with its {COVERAGE:.0%} interval: {measured}."
    if expected := found.expectation:
        text = (
            f"Expected accuracy: {expected.accuracy:.1f}% ({COVERAGE:.0%} interval {expected.low:.1f} to "
            f"{expected.high:.1f}), from the model's confidence."
        )
        return text if expected.covers_shift else f"{text} The interval allows for no shift."
    cause = "this model was not tried on enough other sites"
    if found.shift.is_beyond_the_sources:
        cause = "this site lies further off than any that was tried"
    return f"No accuracy is forecast, for {cause}. To measure it, add `--random 30`, and label those images."


def image_rows(found: Inspection) -> list[dict[str, Any]]:
    picks = set(found.picks)
    return [
        {
            "path": name,
            "predicted": predicted,
            "probability": round(float(found.probabilities[row].max()), 6),
            "distance": round(float(found.distances[row]), 6),
            "unfamiliar": bool(found.is_unfamiliar[row]),
            "picked": row in picks,
        }
        for row, (name, predicted) in enumerate(zip(found.names, found.predicted, strict=True))
    ]


def as_csv(found: Inspection) -> str:
    rows = image_rows(found)
    return table_text(rows, list(rows[0]))


def _beside_the_sources(found: Inspection, picture: Callable[[int], Image.Image], data: StoredDataset) -> list[Section]:
    """For each class, the site's images that are taken for it, above each source's own."""

    def some(rows: np.ndarray) -> list[int]:
        return list(rows[:: max(1, len(rows) // PICTURES_IN_A_ROW)][:PICTURES_IN_A_ROW].tolist())

    sections = []
    for label, name in enumerate(data.info.classes[:MOST_CLASSES_SHOWN]):
        taken = some(np.flatnonzero(np.array(found.predicted) == name))
        title = "The new site, as the model answers" if taken else "No image of the new site is taken for it"
        rows = [(title, [tile(picture(row), Path(found.names[row]).name) for row in taken])]
        for site, title in enumerate(list(data.info.domains.values())[:MOST_SOURCES_SHOWN]):
            own = some(np.flatnonzero((data.labels == label) & (data.domains == site)))
            rows.append((title, [tile(data.picture(row), "") for row in own]))
        sections.append(Section(name, rows))
    return sections


def as_page(found: Inspection, picture: Callable[[int], Image.Image], data: StoredDataset | None = None) -> str:
    sections = []
    if found.picks:
        tiles = [tile(picture(row), f"{n}. {Path(found.names[row]).name}") for n, row in enumerate(found.picks, 1)]
        hint = f"Label them in to_label.html, or write each one's class in to_label.csv: {listed(found.classes, 40)}."
        sections.append(Section("Worth labelling", [(hint, tiles)]))
    if shown := found.unfamiliar[:MOST_SHOWN]:
        predicted = found.predicted
        tiles = [tile(picture(row), f"{Path(found.names[row]).name}, taken for {predicted[row]}") for row in shown]
        sections.append(Section("Like nothing in training", [("The strangest first", tiles)]))
    if data:
        sections += _beside_the_sources(found, picture, data)
    return page("Inspection of a new site", findings(found) + found.notes, sections, SIDE)
