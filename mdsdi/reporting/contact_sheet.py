"""A few images of each site and class as the network sees them, which shows what no rule foresaw."""

from collections import defaultdict

from PIL import Image

from mdsdi.data.digits import as_picture
from mdsdi.data.example import Example
from mdsdi.data.images import decode
from mdsdi.data.survey import Survey
from mdsdi.reporting.picture_sheet import SIDE, Section, Tile, page
from mdsdi.util.progress import track
from mdsdi.util.seeds import derive

PER_CLASS = 8
# Many sites and classes get fewer each, down to one.
MOST_TILES = 2000


class Sample:
    """Keeps a random few of each domain and label, the same ones whatever the order in which they are offered."""

    def __init__(self) -> None:
        self.cells: dict[tuple[str, str], list[Example]] = defaultdict(list)

    @property
    def per_cell(self) -> int:
        return max(1, min(PER_CLASS, MOST_TILES // max(1, len(self.cells))))

    def offer(self, example: Example) -> None:
        cell = self.cells[example.domain, example.label]
        cell.append(example)
        cell.sort(key=lambda kept: derive(kept.name))
        del cell[self.per_cell :]


def contact_sheet(survey: Survey, sample: Sample, image_size: int | None) -> str:
    """The page, once the survey has ended."""
    rows: dict[str, list[tuple[str, list[Tile]]]] = defaultdict(list)
    cells = sorted(cell for cell in sample.cells if survey.renaming.site(cell[0]) in survey.counts)
    for domain, label in track(cells, "Drawing", len(cells)):
        examples = sample.cells[domain, label][: sample.per_cell]
        name = survey.renaming.label(label)
        site = survey.renaming.site(domain)
        tiles = [Tile(_as_seen(example, survey, image_size), example.name) for example in examples]
        rows[site].append((f"{name} ({survey.counts[site][name]:,})", tiles))
    size = f"{image_size} × {image_size} pixels" if image_size else "a square"
    paragraphs = [
        f"Up to {sample.per_cell} random images of each site and class, resized to {size} as for the network.",
        *(f"Error: {error}" for error in survey.errors()[:PER_CLASS]),
        *(f"Warning: {note}" for note in survey.notes()),
    ]
    sections = [Section(f"{domain} ({survey.counts[domain].total():,})", its) for domain, its in rows.items()]
    return page("Data check", paragraphs, sections)


def _as_seen(example: Example, survey: Survey, image_size: int | None) -> Image.Image:
    content = example.read()
    if survey.recipe.digits:
        picture = as_picture(content)
    else:
        picture = decode(content, intensity=survey.intensity, as_published=bool(survey.benchmark))
    side = min(image_size or SIDE, SIDE)
    return picture.resize((side, side), Image.Resampling.BILINEAR).resize((SIDE, SIDE), Image.Resampling.NEAREST)
