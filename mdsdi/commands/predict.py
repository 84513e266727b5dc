"""A saved model's predictions for image files, as CSV."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from mdsdi.data.folder import is_image, visible_files
from mdsdi.evaluation.prediction import load_classifier
from mdsdi.reporting.escaping import csv_text
from mdsdi.util.errors import UserError, listed


def image_files(paths: Sequence[Path]) -> list[Path]:
    """These files, and the images at any depth of these folders."""
    files = []
    for path in paths:
        found = [path / name for name in visible_files(path) if is_image(name)] if path.is_dir() else [path]
        if not found or not path.exists():
            raise UserError(f"There is no image at {path}. Check the path.")
        files += found
    return files


def predict(model: Path, images: Sequence[Path], output: TextIO, method_file: Path | None = None) -> None:
    """Every image gets a row. If any is unreadable there is a last column, `error`, and that is raised at the end."""
    files, classifier = image_files(images), load_classifier(model, method_file)
    logits, problems = classifier.logits(files)
    writer, classes = csv.writer(output, lineterminator="\n"), classifier.classes
    writer.writerow(["path", "label", "probability", *(f"p({name})" for name in classes), *["error"] * bool(problems)])
    for position, (file, probabilities) in enumerate(zip(files, logits.softmax(1), strict=True)):
        row = probabilities.tolist()
        if position in problems:
            cells = [""] * (2 + len(classes)) + [f"unreadable: it {problems[position]}"]
        else:
            cells = [csv_text(classes[row.index(max(row))]), *(f"{value:.6f}" for value in (max(row), *row))]
        writer.writerow([csv_text(str(file)), *cells, *[""] * bool(problems and position not in problems)])
    if problems:
        named = listed((f"{files[position]} {why}" for position, why in sorted(problems.items())), 3)
        raise UserError(f"{named}. Replace or leave out {len(problems):,} image(s); every other row was written.")
