import csv
import sys
from pathlib import Path
from typing import Annotated

import typer

from mdsdi.util.errors import UserError


def predict(
    model: Annotated[Path, typer.Argument(metavar="DIR", help="A trained run's folder.")],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.")],
    method_file: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="The code of your own method, if it used one.")
    ] = None,
) -> None:
    """Print each image's class and the probability of every class, as CSV."""
    from mdsdi.data.folder import is_image, visible_files
    from mdsdi.evaluation.prediction import load_classifier
    from mdsdi.reporting.escaping import csv_text

    files = []
    for path in images:
        found = [path / name for name in visible_files(path) if is_image(name)] if path.is_dir() else [path]
        if not found or not path.exists():
            raise UserError(f"There is no image at {path}. Check the path.")
        files += found
    classifier = load_classifier(model, method_file)
    probabilities = classifier.predict(files)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "probability", *(f"p({name})" for name in classifier.classes)])
    for file, row in zip(files, probabilities.tolist(), strict=True):
        label = classifier.classes[row.index(max(row))]
        writer.writerow([csv_text(str(file)), csv_text(label), *(f"{value:.6f}" for value in (max(row), *row))])
