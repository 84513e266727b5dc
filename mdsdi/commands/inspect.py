"""How a new site's unlabelled images look to a saved model."""

import json
from collections.abc import Sequence
from pathlib import Path

from mdsdi.commands.configuration import Changes
from mdsdi.commands.reading import Reading
from mdsdi.commands.site_model import SiteModel, SourceData
from mdsdi.data.archives import is_archive
from mdsdi.reporting import inspection_report
from mdsdi.sites.inspection import Inspection, inspect_site
from mdsdi.util.errors import UserError
from mdsdi.util.outputs import Outputs

DEFAULT_OUT = Path("inspection")
REPORT_FILE = "report.html"
IMAGES_FILE = "images.csv"
SUMMARY_FILE = "inspection.json"
PICKS_FILE = "to_label.csv"


def out_folder(out: Path | None, pick: int) -> Path | None:
    """Picks are of no use unless they are written."""
    if out is None and pick:
        return DEFAULT_OUT
    return out


def inspect(
    model: Path,
    images: Sequence[Path],
    out: Path | None = None,
    pick: int = 0,
    sources: str | None = None,
    method_file: Path | None = None,
    changes: Changes = None,
    params: Path | None = None,
) -> Inspection:
    """`mdsdi inspect`. `out` gets a page, a row for each image, the summary, and the `pick` images to label."""
    if pick < 0:
        raise UserError(f"--pick is {pick}. Give the number of images that you will label, such as 20.")
    if pick and (archives := list(filter(is_archive, images))):
        raise UserError(
            f"The sheet of --pick names files, and {archives[0]} is an archive. Unpack it, and give its folder."
        )
    if out:
        names = [REPORT_FILE, IMAGES_FILE, SUMMARY_FILE]
        Outputs(out, "inspect", images).check([*names, PICKS_FILE] if pick else names)
    reading = Reading.of(changes, params, only_reading=sources is None)
    with reading.find(images) as given:
        site_model = SiteModel(model, reading, method_file)
        study = site_model.study(None if sources is None else SourceData(sources, changes, params))
        pictures = site_model.pictures(given)
        if pick > len(pictures.files):
            raise UserError(f"--pick is {pick:,}, and there are {len(pictures.files):,} distinct images. Pick fewer.")
        features, logits = site_model.see(pictures.files, study.statistics.findings.scale)
        found = inspect_site(study, site_model.card.classes, pictures.names, features, logits, pick, pictures.notes)
        if out:
            contents = {
                REPORT_FILE: inspection_report.as_page(
                    found, lambda row: site_model.classifier.open(pictures.files[row])
                ),
                IMAGES_FILE: inspection_report.as_csv(found),
                SUMMARY_FILE: json.dumps(found.as_json(), indent=1) + "\n",
            }
            if pick:
                contents[PICKS_FILE] = inspection_report.labelling_sheet(found)
            Outputs(out, "inspect", images).write(contents)
    return found
