"""Images to label: as a sheet to fill in, and as a page that fills it in by keys or clicks."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from mdsdi.new_site.inspection_page import table_text
from mdsdi.pages.escaping import csv_text
from mdsdi.pages.html import data_uri, render
from mdsdi.util.files import digest

SIDE = 448
KEYS = "1234567890abcdefghijklmnopqrstuvwxyz"


def labelling_files(
    stem: str, chosen: str, names: Sequence[str], classes: list[str], pictures: Iterable[Image.Image]
) -> dict[str, str]:
    """By file name. `chosen` says how the images were. The model's guess is left out, for a labeller would follow it.

    Whole paths hold wherever the sheet is saved.
    """
    paths = [str(Path(name).absolute()) for name in names]
    rows = ({"number": number, "path": path, "chosen": chosen} for number, path in enumerate(paths, 1))
    task = {
        "id": digest([stem, paths, classes]),
        "sheet": f"{stem}.csv",
        "chosen": chosen,
        "classes": [
            {"name": name, "cell": csv_text(name), "key": KEYS[number : number + 1]}
            for number, name in enumerate(classes)
        ],
        "images": [
            {"name": Path(path).name, "cell": csv_text(path), "source": data_uri(picture, SIDE)}
            for path, picture in zip(paths, pictures, strict=True)
        ],
    }
    return {
        f"{stem}.csv": table_text(rows, ["number", "path", "chosen", "label"]),
        f"{stem}.html": render("new_site/labelling", task=task, side=SIDE),
    }
