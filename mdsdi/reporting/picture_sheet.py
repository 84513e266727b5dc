"""Thumbnails embedded in HTML: a gallery to place in any page, and a whole page of galleries."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup
from PIL import Image

SIDE = 112


class Tile(NamedTuple):
    picture: Image.Image
    caption: str


class Section(NamedTuple):
    """A heading over rows of tiles, each under its own title."""

    title: str
    rows: Sequence[tuple[str, Sequence[Tile]]]


def data_uri(picture: Image.Image, side: int = SIDE) -> str:
    """The picture, shrunk to fit `side`, as the `src` of an <img>."""
    small = picture.convert("RGB")
    small.thumbnail((side, side))
    small.save(file := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def gallery(tiles: Iterable[tuple[Image.Image, str]], side: int = SIDE) -> Markup:
    """HTML that needs no style sheet. Captions stay text."""
    return Markup(_macros().gallery([(data_uri(picture, side), caption) for picture, caption in tiles], side))


def page(title: str, paragraphs: Sequence[str], sections: Iterable[Section], side: int = SIDE) -> str:
    """One self-contained HTML file."""
    drawn = [(section.title, [(name, gallery(tiles, side)) for name, tiles in section.rows]) for section in sections]
    return str(_macros().page(title, paragraphs, drawn))


def _macros() -> Any:
    return _ENVIRONMENT.get_template("picture_sheet.html.jinja").module


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
