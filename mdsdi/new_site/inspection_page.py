"""An inspection as text, as a page, as a table of images and as a sheet to fill in."""

import csv
import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from mdsdi.errors import listed
from mdsdi.new_site.expectation import COVERAGE
from mdsdi.new_site.inspection import Inspection
from mdsdi.pages.escaping import csv_text
from mdsdi.pages.html import Section, Tile, page

SIDE = 160
MOST_SHOWN = 48
SHIFTS = {
    "none": "No shift: these images look like those of a source, or a mixture of sources.",
    "usual": "A shift, but no more than the sources differ from each other.",
    "large": "ALARM: these images differ from the sources by more than the sources differ from each other.",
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
    expected = found.expectation
    distances = f"Their mean distance to the sources is {shift.distance:.2f}"
    if shift.between_sources is not None:
        distances += f", and that between the sources {shift.between_sources:.2f}"
    accuracy = (
        f"Expected accuracy: {expected.accuracy:.1f}% ({COVERAGE:.0%} interval {expected.low:.1f} to "
        f"{expected.high:.1f}), from the model's confidence."
    )
    if not expected.covers_shift:
        accuracy += " The interval allows for no shift, since the model has no other site to learn that from."
    elif shift.is_alarm:
        accuracy += " It was calibrated on smaller shifts, so check it with labels."
    mix = sorted(found.class_mix.items(), key=lambda item: -item[1])
    unfamiliar = "Every image resembles some in training."
    if found.unfamiliar:
        strangest = listed((found.names[row] for row in found.unfamiliar), 3)
        unfamiliar = f"{len(found.unfamiliar):,} image(s) resemble nothing in training: {strangest}."
    return [
        f"{len(found.names):,} images. {SHIFTS[shift.verdict]} {distances}.",
        accuracy,
        f"Predicted classes: {listed(f'{name} {share:.0f}%' for name, share in mix)}.",
        unfamiliar,
        found.rehearsal,
    ]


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


def labelling_sheet(found: Inspection) -> str:
    """The model's guess is left out, for a labeller would follow it. Whole paths hold wherever the sheet is saved."""
    rows = (
        {"number": number, "path": str(Path(found.names[row]).absolute())} for number, row in enumerate(found.picks, 1)
    )
    return table_text(rows, ["number", "path", "label"])


def as_page(found: Inspection, picture: Callable[[int], Image.Image]) -> str:
    sections = []
    if found.picks:
        tiles = [tile(picture(row), f"{n}. {Path(found.names[row]).name}") for n, row in enumerate(found.picks, 1)]
        hint = f"Write each one's class in to_label.csv: {listed(found.classes, 40)}, or a new one."
        sections.append(Section("Worth labelling", [(hint, tiles)]))
    if shown := found.unfamiliar[:MOST_SHOWN]:
        predicted = found.predicted
        tiles = [tile(picture(row), f"{Path(found.names[row]).name}, taken for {predicted[row]}") for row in shown]
        sections.append(Section("Like nothing in training", [("The strangest first", tiles)]))
    return page("Inspection of a new site", findings(found) + found.notes, sections, SIDE)
